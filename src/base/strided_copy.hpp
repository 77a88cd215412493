// A copy between a caller's tensor and a packed stand-in for it in the workspace.
#pragma once

#include <cstdint>

#include "base/layout.hpp"

namespace attentile {

// The stand-in's rows are contiguous, and padded with zeros to whole vectors.
inline constexpr int kVectorBytes = 16;

struct StridedCopy {
  struct Axis {
    int64_t size = 1;
    int64_t caller_stride = 0;
    int64_t packed_stride = 0;
  };
  static constexpr int kMaxAxes = kMaxBatchAxes + 3;

  ElementType type = ElementType::absent;
  int64_t columns = 0;
  int64_t column_stride = 0;  // the caller's

  // One thread moves one vector. The axes, of which the vectors of a row are one, are in the order
  // of the caller's strides, so that neighbouring threads touch neighbouring memory there.
  int axis_count = 0;
  int vector_axis = 0;
  Axis axes[kMaxAxes];

  // The stand-in of a gradient has axes that the caller's tensor lacks. Copying out sums over them.
  int summed_axis_count = 0;
  Axis summed_axes[kMaxAxes];

  ATTENTILE_HOST_DEVICE static int64_t count(const Axis* some, int how_many) {
    int64_t product = 1;
    for (int axis = 0; axis < how_many; ++axis) product *= some[axis].size;
    return product;
  }
  ATTENTILE_HOST_DEVICE int64_t vectors() const { return count(axes, axis_count); }
  ATTENTILE_HOST_DEVICE int64_t terms() const { return count(summed_axes, summed_axis_count); }
};

}  // namespace attentile
