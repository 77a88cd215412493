// Where a tensor's elements lie, once it is broadcast to [batch..., heads, rows, columns].
#pragma once

#include <cstdint>

#include "base/element_type.hpp"
#include "base/host_device.hpp"

namespace attentile {

inline constexpr int kMaxBatchAxes = 5;

// The batch axes of a call, outermost first. Axes of size 1 are dropped and neighbours are merged
// wherever every operand allows it, so most calls have one axis, and none has fewer.
struct BatchShape {
  int axes = 1;
  int64_t sizes[kMaxBatchAxes] = {1, 1, 1, 1, 1};

  ATTENTILE_HOST_DEVICE int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < axes; ++axis) product *= sizes[axis];
    return product;
  }
};

// Strides in elements. The stride is 0 on every axis where the tensor's own size is 1 or that it
// lacks. A result never overlaps itself, so a gradient with a zero stride on a longer axis of the
// call is one to be summed over that axis.
struct Layout {
  ElementType type = ElementType::absent;
  int alignment = 0;  // of the first element, in bytes: a power of two, at most 16
  int64_t batch[kMaxBatchAxes] = {};
  int64_t head = 0;
  int64_t row = 0;
  int64_t column = 0;

  ATTENTILE_HOST_DEVICE bool present() const { return type != ElementType::absent; }

  // The offset of a batch item, numbered in row-major order.
  ATTENTILE_HOST_DEVICE int64_t batch_offset(const BatchShape& shape, int64_t item) const {
    int64_t offset = 0;
    for (int axis = shape.axes - 1; axis > 0; --axis) {
      offset += item % shape.sizes[axis] * batch[axis];
      item /= shape.sizes[axis];
    }
    return offset + item * batch[0];
  }
};

}  // namespace attentile
