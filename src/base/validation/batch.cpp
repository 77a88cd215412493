#include "base/validation/batch.hpp"

#include <algorithm>
#include <bit>

#include "base/failure.hpp"

namespace attentile {
namespace {

static_assert(kMaxBatchAxes + 3 == ATTENTILE_MAX_RANK);

// Whether one step along `outer` is `inner_size` steps along `inner`.
bool continues(const Layout& layout, int outer, int inner, int64_t inner_size) {
  return layout.batch[outer] == layout.batch[inner] * inner_size;
}

[[noreturn]] void refuse_batches(const char* a_name, const Shape& a, const char* b_name,
                                 const Shape& b) {
  fail(Fault::invalid_argument, a_name, " has batch shape ", a, " and ", b_name, " has ", b,
       "; each batch axis must match or be 1");
}

}  // namespace

Shape broadcast_batch(std::initializer_list<Argument> arguments, int inner_axes) {
  int rank = 0;
  for (const Argument& argument : arguments) rank = std::max(rank, argument.rank());

  Shape batch;
  for (int axis = rank - 1; axis >= inner_axes; --axis) {
    const Argument* widest = arguments.begin();
    for (const Argument& argument : arguments) {
      const int64_t size = argument.size_from_end(axis);
      if (widest->size_from_end(axis) == 1) widest = &argument;
      if (size == 1 || size == widest->size_from_end(axis)) continue;
      refuse_batches(widest->name(), widest->shape().without_last(inner_axes), argument.name(),
                     argument.shape().without_last(inner_axes));
    }
    batch.append(widest->size_from_end(axis));
  }
  return batch;
}

Shape broadcast_batch(const char* a_name, const Shape& a, const char* b_name, const Shape& b) {
  Shape batch;
  for (int axis = std::max(a.rank(), b.rank()) - 1; axis >= 0; --axis) {
    const int64_t size = a.from_end(axis) == 1 ? b.from_end(axis) : a.from_end(axis);
    if (b.from_end(axis) != 1 && b.from_end(axis) != size) refuse_batches(a_name, a, b_name, b);
    batch.append(size);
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
