// From the batch axes of a call's arguments to the BatchShape and Layouts that back ends see.
#pragma once

#include <array>
#include <initializer_list>
#include <span>

#include "base/layout.hpp"
#include "base/validation/call_memory.hpp"
#include "base/validation/shape.hpp"

namespace attentile {

// The shape that the arguments' batch axes, all but the last `inner_axes` of each, broadcast to.
Shape broadcast_batch(std::initializer_list<Argument> arguments, int inner_axes = 3);

// The same for the batch shapes of two operands.
Shape broadcast_batch(const char* a_name, const Shape& a, const char* b_name, const Shape& b);

// The layout of an argument whose last `inner_axes` axes are the first so many of head, row and
// column. The axes before those must broadcast to `batch`, and get one stride each.
Layout layout_of(const Argument& argument, const Shape& batch, int inner_axes);

// Drops the axes of size 1 and merges neighbours where all the layouts allow it, in place.
BatchShape merge_batch_axes(const Shape& batch, std::span<Layout* const> layouts);

// Finds the layouts of a call's tensors one by one, and then merges their batch axes.
class BatchLayouts {
 public:
  explicit BatchLayouts(const Shape& batch) : batch_(batch) {}

  // `layout` must stay where it is until merge(). It is left alone if the argument is absent.
  void set(Layout& layout, const Argument& argument, int inner_axes) {
    if (!argument.present()) return;
    layout = layout_of(argument, batch_, inner_axes);
    layouts_.at(count_++) = &layout;
  }

  BatchShape merge() const { return merge_batch_axes(batch_, {layouts_.data(), count_}); }

 private:
  Shape batch_;
  size_t count_ = 0;
  std::array<Layout*, CallMemory::kCapacity> layouts_;
};

}  // namespace attentile
