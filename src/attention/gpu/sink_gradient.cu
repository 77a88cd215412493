// The sinks' gradient: a sum over the rows, taken in a fixed order.
#include "attention/gpu/alarm.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/passes.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

constexpr int kThreads = 1024;

struct SinkParameters {
  const QueryBlock* blocks;
  Numbers sinks;
  Numbers grad_sinks;
  float* sums;  // for each head
  int items, heads, blocks_per_head;
  bool first_slice;
  Alarm alarm;
};

// A block for each head.
__global__ void __launch_bounds__(kThreads)
    attention_sink_sums(const __grid_constant__ SinkParameters parameters) {
  __shared__ float warp_sums[kThreads / kWarpThreads];
  const int head = blockIdx.x;
  const int entry = threadIdx.x % QueryBlock::kQueries;
  const float sink = read_number(parameters.sinks, parameters.sinks.offset(0, head, 0));
  float sum = 0;
  for (int index = threadIdx.x / QueryBlock::kQueries;
       index < parameters.items * parameters.blocks_per_head;
       index += kThreads / QueryBlock::kQueries) {
    const int item = index / parameters.blocks_per_head;
    const QueryBlock& block =
        parameters.blocks[(item * parameters.heads + head) * parameters.blocks_per_head +
                          index % parameters.blocks_per_head];
    const float weight = exp2f(fmaf(sink - block.reference[entry], kLog2E, block.shift[entry]));
    if (block.delta[entry] != 0) sum += Sink::gradient(weight, block.delta[entry]);
  }
  sum = warp_total(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpThreads] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpThreads) return;
  sum = warp_total(warp_sums[threadIdx.x]);
  if (threadIdx.x == 0)
    parameters.sums[head] = (parameters.first_slice ? 0 : parameters.sums[head]) + sum;
}

// One warp.
__global__ void attention_sink_gradient(const __grid_constant__ SinkParameters parameters) {
  const Numbers& gradient = parameters.grad_sinks;
  const bool shared_by_heads = gradient.strides.head == 0;
  float total = 0;
  for (int head = threadIdx.x; head < parameters.heads; head += kWarpThreads) {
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
  const AttentionOperands<Layout>& layouts = args.problem.layouts;
  const SinkParameters parameters{args.query_blocks(),
                                  args.numbers(args.data.sinks, layouts.sinks),
                                  args.numbers(args.data.grad_sinks, layouts.grad_sinks),
                                  args.scratch<float>(*args.plan.sink_sums_offset),
                                  args.items(),
                                  args.query_heads(),
                                  static_cast<int>(args.plan.blocks_per_head),
                                  args.index == 0,
                                  args.alarm()};
  launch_kernel<attention_sink_sums>(parameters.heads, kThreads, args.stream, parameters);
  if (args.index + 1 == args.outer.count()) {
    launch_kernel<attention_sink_gradient>(1, kWarpThreads, args.stream, parameters);
  }
}

}  // namespace attentile::cuda
