// The kernels that follow every dense call. They end at once unless its alarm was raised.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/exact/forward.cuh"
#include "attention/gpu/exact/gradients.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::exact {
namespace {  // each family compiles its own

enum class Step { outputs, records, gradients };

template <Step kStep, typename = MaySpill>
__global__ void __launch_bounds__(kThreads, CommonGpuPlan::kExactBlocksPerMultiprocessor)
    attention_exact(const __grid_constant__ Call call) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if constexpr (kStep == Step::records) {
    if (is_raised(call.alarm)) write_records(call);
  } else if (answer(call.alarm)) {
    kStep == Step::outputs ? redo_outputs(call) : redo_gradients(call);
  }
}

// Calls launch<kernel>() for each kernel of the pass.
template <typename Launch>
void for_each_kernel(Pass pass, Launch launch) {
  if (pass == Pass::forward) return launch.template operator()<attention_exact<Step::outputs>>();
  launch.template operator()<attention_exact<Step::records>>();
  launch.template operator()<attention_exact<Step::gradients>>();
}

}  // namespace
}  // namespace attentile::cuda::exact
