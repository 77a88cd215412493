// Kernels see one batch axis, so each index of the others gets launches of its own.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/operands.hpp"

namespace attentile::cuda {

// Calls launch(arguments) for each slice of the batch that `whole` has.
template <typename Launch>
void for_each_slice(const LaunchArguments& whole, Launch launch) {
  LaunchArguments args = whole;
  args.outer = whole.problem.batch;
  args.outer.sizes[whole.plan.batch_axis] = 1;
  for (args.index = 0; args.index < args.outer.count(); ++args.index) {
    for (const Operand* each : operand::kOfKernels) {
      auto* const first = static_cast<std::byte*>(whole.data.*each->data);
      if (first == nullptr || args.index == 0) continue;
      const Layout& layout = whole.problem.layouts.*each->layout;
      args.data.*each->data =
          first + layout.batch_offset(args.outer, args.index) * size_of(layout.type);
    }
    launch(args);
  }
}

}  // namespace attentile::cuda
