// Sparse and dense matrices as the CSR kernels see them, on the host and on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/element_type.hpp"
#include "base/host_device.hpp"

namespace attentile::csr {

inline constexpr int kMaxItemAxes = 6;

// Evenly spaced elements, of a type that is known only at run time.
struct Array {
  void* data = nullptr;
  int64_t stride = 1;
  ElementType type = ElementType::absent;

  ATTENTILE_HOST_DEVICE bool present() const { return type != ElementType::absent; }

  template <typename Element>
  ATTENTILE_HOST_DEVICE Element& at(int64_t index) const {
    return static_cast<Element*>(data)[index * stride];
  }

  ATTENTILE_HOST_DEVICE int64_t integer(int64_t index) const {
    return type == ElementType::int32 ? at<int32_t>(index) : at<int64_t>(index);
  }
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  ATTENTILE_HOST_DEVICE int64_t size() const { return end - begin; }
};

ATTENTILE_HOST_DEVICE bool is_below(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// A batch of CSR matrices, whose rows are numbered across the items. Its indices may hold anything.
struct Sparse {
  Array row_offsets;
  Array columns;
  Array values;
  int64_t items = 0;
  int64_t height = 0;
  int64_t width = 0;
  int64_t capacity = 0;

  ATTENTILE_HOST_DEVICE int64_t rows() const { return items * height; }
  ATTENTILE_HOST_DEVICE int64_t entries() const { return row_offsets.integer(rows()); }

  ATTENTILE_HOST_DEVICE Range row(int64_t index) const {
    return {row_offsets.integer(index), row_offsets.integer(index + 1)};
  }

  ATTENTILE_HOST_DEVICE bool holds(Range range) const {
    return range.begin >= 0 && range.begin <= range.end && range.end <= capacity;
  }

  // The last row that starts at or before an entry. There must be a row.
  ATTENTILE_HOST_DEVICE int64_t row_of(int64_t entry) const {
    int64_t low = 0;
    for (int64_t count = rows(); count > 1; count -= count / 2) {
      if (row_offsets.integer(low + count / 2) <= entry) low += count / 2;
    }
    return low;
  }

  // The entry that has `column` in a row whose columns increase, or -1.
  ATTENTILE_HOST_DEVICE int64_t find(Range range, int64_t column) const {
    // Only so many columns fit on either side of it, so a nearly full row needs next to no search.
    int64_t low = larger(range.begin, range.end - (width - column));
    int64_t count = smaller(range.end, range.begin + column + 1) - low;
    if (count <= 0) return -1;
    for (; count > 1; count -= count / 2) {
      if (columns.integer(low + count / 2) <= column) low += count / 2;
    }
    return columns.integer(low) == column ? low : -1;
  }
};

// Where one element of a sparse matrix's arrays belongs.
struct Place {
  enum class State { stored, slack, bad };

  State state = State::bad;
  int64_t item = 0;
  int64_t row = 0;  // within the item
  int64_t column = 0;

  ATTENTILE_HOST_DEVICE Place transposed(bool swap) const {
    return swap ? Place{state, item, column, row} : *this;
  }
};

// A CSR matrix, or a COO one, which has `coordinates` in place of its offsets and columns.
struct Entries : Sparse {
  Array coordinates;
  int64_t axis_stride = 0;
  int item_axes = 0;
  int64_t item_sizes[kMaxItemAxes] = {};

  ATTENTILE_HOST_DEVICE int64_t coordinate(int axis, int64_t entry) const {
    return Array{coordinates.data, 1, coordinates.type}.integer(axis * axis_stride +
                                                                entry * coordinates.stride);
  }

  ATTENTILE_HOST_DEVICE Place place_of(int64_t entry) const {
    Place place;
    if (coordinates.present()) {
      for (int axis = 0; axis < item_axes; ++axis) {
        const int64_t index = coordinate(axis, entry);
        if (!is_below(index, item_sizes[axis])) return {};
        place.item = place.item * item_sizes[axis] + index;
      }
      place.row = coordinate(item_axes, entry);
      place.column = coordinate(item_axes + 1, entry);
    } else {
      if (rows() == 0 || (entries() >= 0 && entry >= entries())) return {Place::State::slack};
      const int64_t index = row_of(entry);
      const Range range = row(index);
      if (!holds(range) || entry < range.begin || entry >= range.end) return {};
      place = {place.state, index / height, index % height, columns.integer(entry)};
    }
    if (!is_below(place.row, height) || !is_below(place.column, width)) return {};
    place.state = Place::State::stored;
    return place;
  }
};

// A batch of dense matrices. Items says where each starts.
struct Dense {
  void* data = nullptr;
  ElementType type = ElementType::absent;
  int64_t height = 0;
  int64_t width = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  ATTENTILE_HOST_DEVICE Array row(int64_t item_start, int64_t index) const {
    return {static_cast<std::byte*>(data) + (item_start + index * row_stride) * size_of(type),
            column_stride, type};
  }
};

// Where an item lies in a step's two inputs and its result: in elements if the matrix is dense, and
// as the item's own number if it is sparse.
struct ItemStarts {
  int64_t x = 0;
  int64_t y = 0;
  int64_t out = 0;
};

// Some batch axes, outermost first.
struct Items {
  int axes = 0;
  int64_t count = 1;
  int64_t sizes[kMaxItemAxes] = {};
  ItemStarts strides[kMaxItemAxes] = {};

  ATTENTILE_HOST_DEVICE ItemStarts at(int64_t item, ItemStarts starts = {}) const {
    ATTENTILE_KEEP_ROLLED
    for (int axis = axes - 1; axis >= 0; --axis) {
      const int64_t rest = axis == 0 ? 0 : item / sizes[axis];
      const int64_t index = item - rest * sizes[axis];
      starts.x += index * strides[axis].x;
      starts.y += index * strides[axis].y;
      starts.out += index * strides[axis].out;
      item = rest;
    }
    return starts;
  }
};

}  // namespace attentile::csr
