#include "base/validation/batch.hpp"

#include <algorithm>
#include <bit>

#include "base/failure.hpp"

namespace attentile {
namespace {

constexpr int kInnerAxes = 3;
static_assert(kMaxBatchAxes + kInnerAxes == ATTENTILE_MAX_RANK);

// Whether one step along `outer` is `inner_size` steps along `inner`.
bool continues(const Layout& layout, int outer, int inner, int64_t inner_size) {
  return layout.batch[outer] == layout.batch[inner] * inner_size;
}

}  // namespace

Shape broadcast_batch(std::initializer_list<Argument> arguments) {
  int rank = 0;
  for (const Argument& argument : arguments) rank = std::max(rank, argument.rank());

  Shape batch;
  for (int axis = rank - 1; axis >= kInnerAxes; --axis) {
    const Argument* widest = arguments.begin();
    for (const Argument& argument : arguments) {
      const int64_t size = argument.size_from_end(axis);
      if (widest->size_from_end(axis) == 1) widest = &argument;
      if (size == 1 || size == widest->size_from_end(axis)) continue;
      fail(Fault::invalid_argument, widest->name(), " has batch shape ",
           widest->shape().without_last(kInnerAxes), " and ", argument.name(), " has ",
           argument.shape().without_last(kInnerAxes), "; each batch axis must match or be 1");
    }
    batch.append(widest->size_from_end(axis));
  }
  return batch;
}

Layout layout_of(const Argument& argument, const Shape& batch, int inner_axes) {
  constexpr uintptr_t kWidestLoad = 16;
  Layout layout;
  layout.type = argument.type();
  layout.alignment = 1 << std::countr_zero(argument.address() | kWidestLoad);
  for (int axis = 0; axis < batch.rank(); ++axis) {
    layout.batch[axis] = argument.stride_from_end(inner_axes + batch.rank() - 1 - axis);
  }
  if (inner_axes >= 1) layout.head = argument.stride_from_end(inner_axes - 1);
  if (inner_axes >= 2) layout.row = argument.stride_from_end(inner_axes - 2);
  if (inner_axes >= 3) layout.column = argument.stride_from_end(inner_axes - 3);
  return layout;
}

BatchShape merge_batch_axes(const Shape& batch, std::span<Layout* const> layouts) {
  BatchShape merged;
  int kept = 0;
  for (int axis = 0; axis < batch.rank(); ++axis) {
    const int64_t size = batch.begin()[axis];
    if (size == 1) continue;
    const bool joins = kept > 0 && std::ranges::all_of(layouts, [&](const Layout* layout) {
                         return continues(*layout, kept - 1, axis, size);
                       });
    if (!joins) ++kept;
    merged.sizes[kept - 1] *= size;
    for (Layout* layout : layouts) layout->batch[kept - 1] = layout->batch[axis];
  }
  for (Layout* layout : layouts) std::fill(layout->batch + kept, std::end(layout->batch), 0);
  merged.axes = std::max(kept, 1);
  return merged;
}

}  // namespace attentile
