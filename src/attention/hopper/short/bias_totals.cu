// Turns the BiasSums of all runs into the bias's gradient.
#include "attention/gpu/alarm.cuh"
#include "attention/hopper/short/bias_sums.cuh"
#include "attention/hopper/short/launches.hpp"

namespace attentile::cuda::hopper::short_rows {
namespace {

constexpr int kWarps = 8;

struct TotalsParameters {
  BiasSums sums;
  Numbers gradient;
  Alarm alarm;
  int own_heads;  // 1 if the heads share the bias too
  int terms;
  int queries;
  int keys;
};

// A block takes 32 vectors, and its warps share the terms out.
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    attention_short_bias_totals(const __grid_constant__ TotalsParameters parameters) {
  __shared__ float parts[kWarps][4][kWarpThreads];
  const int warp = threadIdx.x / kWarpThreads;
  const int64_t head_vectors = parameters.sums.head_vectors();
  const int64_t vector = int64_t{blockIdx.x} * kWarpThreads + lane_index();
  const auto [query, key] = parameters.sums.corner_of(static_cast<int>(vector % head_vectors));

  float sums[4] = {};
  if (query < parameters.queries && key < parameters.keys) {
#pragma unroll 4
    for (int term = warp; term < parameters.terms; term += kWarps) {
      const float4 four = parameters.sums.data[term * head_vectors * parameters.own_heads + vector];
      sums[0] += four.x;
      sums[1] += four.y;
      sums[2] += four.z;
      sums[3] += four.w;
    }
  }
  for (int i = 0; i < 4; ++i) parts[warp][i][lane_index()] = sums[i];
  __syncthreads();

  const int own_query = query + warp / 2 * 8;
  const int own_key = key + warp % 2;
  if (warp >= 4 || own_query >= parameters.queries || own_key >= parameters.keys) return;
  float total = 0;
  for (const auto& part : parts) total += part[warp][lane_index()];
  const Numbers& gradient = parameters.gradient;
  write_number(gradient,
               gradient.offset(0, static_cast<int>(vector / head_vectors), own_query, own_key),
               total);
  check_finite(parameters.alarm, total);
}

}  // namespace

void launch_bias_totals(const LaunchArguments& args, const ShortPlan& plan) {
  const Layout& layout = args.problem.layouts.grad_bias;
  const int own_heads = layout.head != 0 ? args.query_heads() : 1;
  const TotalsParameters parameters{{args, plan},
                                    args.numbers(args.data.grad_bias, layout),
                                    args.alarm(),
                                    own_heads,
                                    plan.runs * (args.query_heads() / own_heads),
                                    static_cast<int>(args.problem.queries),
                                    static_cast<int>(args.problem.keys)};
  launch_kernel<attention_short_bias_totals>(
      own_heads * parameters.sums.head_vectors() / kWarpThreads, kWarps * kWarpThreads, args.stream,
      parameters);
}

}  // namespace attentile::cuda::hopper::short_rows
