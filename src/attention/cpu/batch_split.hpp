// The batch as two nested loops: over the axes that work is shared out by, and over those that a
// gradient is summed along.
#pragma once

#include <cstdint>

#include "base/cpu/simd/vector.hpp"
#include "base/layout.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

class BatchSplit {
 public:
  template <typename IsInner>
  BatchSplit(const BatchShape& shape, const IsInner& is_inner) : shape_(shape) {
    for (int axis = 0; axis < shape.axes; ++axis) {
      inner_[axis] = is_inner(axis);
      (inner_[axis] ? inner_count_ : outer_count_) *= shape.sizes[axis];
    }
  }

  int64_t outer_count() const { return outer_count_; }
  int64_t inner_count() const { return inner_count_; }

  // The batch item, in row-major order.
  int64_t item(int64_t outer, int64_t inner) const {
    int64_t item = 0;
    int64_t step = 1;
    for (int axis = shape_.axes - 1; axis >= 0; --axis) {
      int64_t& rest = inner_[axis] ? inner : outer;
      item += rest % shape_.sizes[axis] * step;
      rest /= shape_.sizes[axis];
      step *= shape_.sizes[axis];
    }
    return item;
  }

  // Which of a tensor's own items an inner index falls on, and whether it is the first to do so.
  struct Slot {
    int64_t index = 0;
    bool first = true;
  };

  Slot slot(const Layout& tensor, int64_t inner) const {
    Slot slot;
    int64_t step = 1;
    for (int axis = shape_.axes - 1; axis >= 0; --axis) {
      if (!inner_[axis]) continue;
      const int64_t index = inner % shape_.sizes[axis];
      inner /= shape_.sizes[axis];
      if (tensor.batch[axis] == 0) {
        slot.first = slot.first && index == 0;
      } else {
        slot.index += index * step;
        step *= shape_.sizes[axis];
      }
    }
    return slot;
  }

 private:
  const BatchShape& shape_;
  bool inner_[kMaxBatchAxes] = {};
  int64_t outer_count_ = 1;
  int64_t inner_count_ = 1;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
