// Kernels see one batch axis, so each index of the others gets launches of its own.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/operands.hpp"

namespace attentile::cuda {

// Makes `args`, a copy of `whole`, that of one slice of its batch.
inline void move_to_slice(LaunchArguments& args, const LaunchArguments& whole, int64_t index) {
  args.outer = whole.problem.batch;
  args.outer.sizes[whole.plan.batch_axis] = 1;
  args.index = index;
  if (index == 0) return;
  for (const Operand* each : operand::kOfKernels) {
    auto* const first = static_cast<std::byte*>(whole.data.*each->data);
    if (first == nullptr) continue;
    const Layout& layout = whole.problem.layouts.*each->layout;
    args.data.*each->data = first + layout.batch_offset(args.outer, index) * size_of(layout.type);
  }
}

// Calls launch(arguments) for each slice of the batch that `whole` has.
template <typename Launch>
void for_each_slice(const LaunchArguments& whole, Launch launch) {
  LaunchArguments args = whole;
  const int64_t slices = whole.problem.batch.count() / whole.plan.items;
  for (int64_t index = 0; index < slices; ++index) {
    move_to_slice(args, whole, index);
    launch(args);
  }
}

}  // namespace attentile::cuda
