// A list of axis sizes, held without allocation.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "attentile/attentile.h"

namespace attentile {

class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), std::ssize(sizes)) {}
  // `rank` is at most ATTENTILE_MAX_RANK.
  Shape(const int64_t* sizes, int64_t rank) {
    for (int64_t axis = 0; axis < rank; ++axis) append(sizes[axis]);
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return begin() + rank_; }

  // The size of the last axis for 0, of the one before for 1, and so on. A missing axis has size 1.
  int64_t from_end(int axis) const { return axis < rank_ ? *(end() - 1 - axis) : 1; }

  void append(int64_t size) { sizes_.at(static_cast<size_t>(rank_++)) = size; }

  Shape followed_by(std::initializer_list<int64_t> sizes) const {
    Shape longer = *this;
    for (const int64_t size : sizes) longer.append(size);
    return longer;
  }

  Shape without_last(int axes) const { return {begin(), std::max(rank_ - axes, 0)}; }

  friend bool operator==(const Shape& a, const Shape& b) { return std::ranges::equal(a, b); }

  friend std::ostream& operator<<(std::ostream& text, const Shape& shape) {
    text << '[';
    for (const int64_t& size : shape) text << (&size == shape.begin() ? "" : ", ") << size;
    return text << ']';
  }

 private:
  int rank_ = 0;
  std::array<int64_t, ATTENTILE_MAX_RANK> sizes_{};
};

}  // namespace attentile
