// From the batch axes of a call's arguments to the BatchShape and Layouts that back ends see.
#pragma once

#include <initializer_list>
#include <span>

#include "base/layout.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/shape.hpp"

namespace attentile {

// The shape that the arguments' batch axes, all but the last three of each, broadcast to.
Shape broadcast_batch(std::initializer_list<Argument> arguments);

// The layout of an argument whose last `inner_axes` axes are the first so many of head, row and
// column. The axes before those must broadcast to `batch`, and get one stride each.
Layout layout_of(const Argument& argument, const Shape& batch, int inner_axes);

// Drops the axes of size 1 and merges neighbours where all the layouts allow it, in place.
BatchShape merge_batch_axes(const Shape& batch, std::span<Layout* const> layouts);

}  // namespace attentile
