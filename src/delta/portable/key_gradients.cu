// Sums the gradients of q and k over the value heads of a group, and takes them through the L2
// norm. gradients.cu has left their parts in place of the records' reads.
#include "base/cuda/runtime/launch.cuh"
#include "delta/portable/decays.cuh"

namespace attentile::cuda::delta_kernels::portable {
namespace {

// The first four warps take q, and the others k.
constexpr int kThreads = 2 * kGroupThreads;

template <typename Element>
__global__ void __launch_bounds__(kThreads, 2)
    key_gradient_kernel(const __grid_constant__ Launch launch) {
  using Plain = typename Format<Element>::Plain;
  constexpr int kSteps =
      2 * Format<Element>::kStepsTogether;  // whose loads are on their way at once
  const Call& call = launch.call;
  const ChunkTask task(call, launch.first_head / call.group, launch.heads / call.group);
  const int warp = warp_index();
  const bool of_queries = warp < kChunkTiles;
  const Rows& gradient = of_queries ? call.grad_q : call.grad_k;
  if (task.chunk.count == 0 || !gradient.present()) return;
  const int first_row = warp % kChunkTiles * kTileSize;
  const ChunkRows<Element> inputs(of_queries ? call.q : call.k, task.chunk, task.head,
                                  call.l2_norm ? call.key_features : 0, first_row);
  const ChunkRows<Element> results(gradient, task.chunk, task.head, call.key_features, first_row);

  // The first pass finds how much of the gradient lies along the row, which the norm takes away.
  float along[2] = {};
  float squares[2] = {};
  Watch watch;
#pragma unroll 1
  for (int pass = call.l2_norm ? 0 : 1; pass < 2; ++pass) {
    float shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shares[half] = -warp_total(along[half], 4) / (warp_total(squares[half], 4) +
                                                    static_cast<float>(DeltaProblem::kNormEpsilon));
    }
#pragma unroll 1
    for (int first = 0; first < launch.plan.key_steps; first += kSteps) {
      StoredTile<Element> stored[kSteps];
#pragma unroll
      for (int s = 0; s < kSteps; ++s) stored[s] = inputs.load(first + s);
      Tile sums[kSteps] = {};
#pragma unroll 1
      for (int member = 0; member < call.group; ++member) {
        const std::byte* const parts = launch.record(task.head * call.group + member, task.number);
#pragma unroll
        for (int s = 0; s < kSteps; ++s) {
          const int step = smaller(first + s, launch.plan.key_steps - 1);
          sums[s] =
              sums[s] +
              Plain::template load_lanes<Side::left>(parts, step * 2 * kChunkTiles + warp).sum();
        }
      }
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const Tile row = stored[s].values();
#pragma unroll
        for (int i = 0; i < kTileValues; ++i) {
          along[half_of(i)] += row[i] * sums[s][i];
          squares[half_of(i)] += row[i] * row[i];
          sums[s][i] += row[i] * shares[half_of(i)];
        }
        if (pass == 1) results.store(first + s, 0, sums[s], watch);
      }
    }
  }
  watch.report(call, task.chunk.sequence, task.head * call.group);
}

}  // namespace

void launch_key_gradients(const Launch& launch, void* stream) {
  const Call& call = launch.call;
  with_any_element(call.q.type, [&]<typename Element>() {
    launch_kernel<key_gradient_kernel<Element>>(call.most_chunks * (launch.heads / call.group),
                                                kThreads, stream, launch);
  });
}

}  // namespace attentile::cuda::delta_kernels::portable
