// The sinks' gradient: a sum over the rows, taken in a fixed order.
#include "attention/gpu/alarm.cuh"
#include "attention/gpu/kernel_inputs.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/passes.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

constexpr int kThreads = 1024;

struct SinkParameters : KernelInputs {
  Numbers grad_sinks;
  float* sums;  // for each head
  int items;
  bool first_slice;
};

// A block for each head.
__global__ void __launch_bounds__(kThreads)
    attention_sink_sums(const __grid_constant__ SinkParameters parameters) {
  const int head = blockIdx.x;
  const int entry = threadIdx.x % QueryBlock::kQueries;
  const float sink = sink_of(parameters.modifiers, 0, head);
  float sum = 0;
  for (int index = threadIdx.x / QueryBlock::kQueries;
       index < parameters.items * parameters.blocks_per_head;
       index += kThreads / QueryBlock::kQueries) {
    const int item = index / parameters.blocks_per_head;
    const QueryBlock& block =
        parameters.blocks[parameters.first_block(item, head) + index % parameters.blocks_per_head];
    const float weight = exp2f(fmaf(sink - block.reference[entry], kLog2E, block.shift[entry]));
    if (block.delta[entry] != 0) sum += Sink::gradient(weight, block.delta[entry]);
  }
  sum = block_prefix<kThreads / kWarpThreads>(sum).total;
  if (threadIdx.x == 0)
    parameters.sums[head] = (parameters.first_slice ? 0 : parameters.sums[head]) + sum;
}

// One warp.
__global__ void attention_sink_gradient(const __grid_constant__ SinkParameters parameters) {
  const Numbers& gradient = parameters.grad_sinks;
  const bool shared_by_heads = gradient.strides.head == 0;
  float total = 0;
  for (int head = threadIdx.x; head < parameters.query_heads; head += kWarpThreads) {
    total += parameters.sums[head];
    if (!shared_by_heads)
      write_number(gradient, gradient.offset(0, head, 0), parameters.sums[head]);
  }
  total = warp_total(total);
  check_finite(parameters.alarm, total);
  if (shared_by_heads && threadIdx.x == 0) write_number(gradient, 0, total);
}

}  // namespace

void launch_sink_gradient(const LaunchArguments& args) {
  const SinkParameters parameters{
      KernelInputs(args), args.numbers(args.data.grad_sinks, args.problem.layouts.grad_sinks),
      args.scratch<float>(*args.plan.sink_sums_offset), static_cast<int>(args.plan.items),
      args.index == 0};
  launch_kernel<attention_sink_sums>(parameters.query_heads, kThreads, args.stream, parameters);
  if (args.index + 1 == args.outer.count()) {
    launch_kernel<attention_sink_gradient>(1, kWarpThreads, args.stream, parameters);
  }
}

}  // namespace attentile::cuda
