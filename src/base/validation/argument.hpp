// One tensor of a call under the name that errors give it, and the checks that concern it alone.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "attentile/attentile.h"
#include "base/element_type.hpp"
#include "base/key_range.hpp"
#include "base/validation/shape.hpp"

namespace attentile {

// No tensor has more elements than this or spans more bytes, so sums of a few offsets, and
// positions as Band takes them, fit in 64 bits.
inline constexpr int64_t kMaxExtent = Band::kMaxPosition;

struct DeviceId {
  bool is_gpu = false;
  int index = 0;  // 0 on the CPU

  bool operator==(const DeviceId&) const = default;
};

std::ostream& operator<<(std::ostream& text, DeviceId device);

// A default one is absent. All accessors but name() and present() need check_view() to have passed.
class Argument {
 public:
  Argument() = default;
  Argument(const char* name, const attentile_tensor* view)
      : name_(name), view_(view != nullptr ? view : &kAbsent) {}

  const char* name() const { return name_; }
  bool present() const { return view_->dtype != ATTENTILE_ABSENT; }
  const attentile_tensor& view() const { return *view_; }

  ElementType type() const { return static_cast<ElementType>(view_->dtype); }
  // Nothing checks the other fields of an absent tensor, so they must not count.
  int rank() const { return present() ? view_->rank : 0; }
  Shape shape() const { return {view_->shape, rank()}; }
  Shape strides() const { return {view_->strides, rank()}; }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(view_->data); }

  DeviceId device() const {
    if (view_->device_type == ATTENTILE_CPU) return {};
    return {.is_gpu = true, .index = view_->device_index};
  }

  bool empty() const {
    return std::find(view_->shape, view_->shape + rank(), 0) != view_->shape + rank();
  }

  // Axes count from the last, which is 0. One that is missing has size 1, and one of size 1 has
  // stride 0, so that both broadcast.
  int64_t size_from_end(int axis) const {
    return axis < rank() ? view_->shape[rank() - 1 - axis] : 1;
  }
  int64_t stride_from_end(int axis) const {
    return size_from_end(axis) == 1 ? 0 : view_->strides[rank() - 1 - axis];
  }

 private:
  static constexpr attentile_tensor kAbsent{};

  const char* name_ = "";
  const attentile_tensor* view_ = &kAbsent;
};

// Whether the sizes that are not 0 multiply to at most kMaxExtent. None may be negative.
bool within_extent(const Shape& sizes);

// Checks that a present argument describes a tensor at all: its type and device codes, rank, sizes,
// strides and alignment. Whether its pointer is null is left to CallMemory.
void check_view(const Argument& argument);

void require_present(const Argument& argument);

// Each of these passes an absent argument.
void require_rank(const Argument& argument, int lowest, const char* axes);
void require_type(const Argument& argument, std::initializer_list<ElementType> allowed);
void require_floating(const Argument& argument);
void require_type_of(const Argument& argument, const Argument& model);
void require_device_of(const Argument& argument, const Argument& model);
void require_shape(const Argument& argument, const Shape& expected);
void require_broadcasts_to(const Argument& argument, const Shape& full);

// A gradient has the type and shape of its tensor, which must be there.
void require_gradient_of(const Argument& gradient, const Argument& tensor);

// The size that both have along an axis, counted from the last, of which `what` is the plural.
int64_t common_size(const Argument& a, const Argument& b, int axis, const char* what,
                    const char* condition = "");

// Each head of `by_key` must serve the same number of `by_query`'s.
void require_grouped_heads(const Argument& by_query, const Argument& by_key);

// A matrix product a b needs these two sizes to be equal.
void require_inner_sizes(int64_t columns_of_a, int64_t rows_of_b);

}  // namespace attentile
