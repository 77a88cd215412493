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
  if (!(kStep == Step::records ? is_raised(call.alarm) : answer(call.alarm))) return;
  if (call.sequences.present()) count_good_sequences(call.sequences);
  if constexpr (kStep == Step::records) {
    write_records(call);
  } else {
    kStep == Step::outputs ? redo_outputs(call) : redo_gradients(call);
  }
}

void launch(const Call& call, int blocks, bool early, void* stream) {
  const LaunchConfig config{.blocks = blocks, .threads = kThreads, .early = early};
  if (call.problem.pass == Pass::forward)
    return launch_kernel<attention_exact<Step::outputs>>(config, stream, call);
  launch_kernel<attention_exact<Step::records>>(config, stream, call);
  launch_kernel<attention_exact<Step::gradients>>(config, stream, call);
}

}  // namespace
}  // namespace attentile::cuda::exact
