// The small kernels of sparse scores: operands for the tensor cores, and the offsets of top_k.
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/split_float.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "scores/gpu/features.cuh"
#include "scores/gpu/launches.hpp"

namespace attentile::cuda::scores_kernels {
namespace {

using scores::Problem;

constexpr int kThreads = 128;

ATTENTILE_DEVICE float finite_size(float x) { return fabsf(x) == kInfinity ? 1 : fabsf(x); }

// As split_pair, but the high half is finite, and zero only if the number is. An infinity then lies
// in the low half alone, which meets only high halves, and so makes NaN only where it should.
ATTENTILE_DEVICE void split_keeping_signs(float first, float second, float gain, uint32_t& high,
                                          uint32_t& low) {
  const auto limited = [&](float x) {
    return x == 0 ? x : copysignf(fminf(fmaxf(fabsf(x * gain), 0x1p-24F), 0x1p15F), x);
  };
  high = pack_pair<Float16>(limited(first), limited(second));
  const float2 rounded = __half22float2(reinterpret_cast<const __half2&>(high));
  low = pack_pair<Float16>(first * gain - rounded.x, second * gain - rounded.y);
}

// Eight lanes take a row. A split one is read twice, the second time from the L1 cache.
template <typename Element, bool kSplits>
__global__ void __launch_bounds__(kThreads)
    sparse_scores_map(const __grid_constant__ Mapping mapping) {
  constexpr int kRowLanes = 8;
  constexpr int kBlockRows = kThreads / kRowLanes;
  const int64_t blocks = ceil_div<int64_t>(mapping.rows, kBlockRows);
  for (int64_t work = blockIdx.x; work < mapping.items.count() * blocks; work += gridDim.x) {
    const int64_t item = work / blocks;
    const int64_t row = work % blocks * kBlockRows + threadIdx.x / kRowLanes;
    const auto source = mapping.source.item<Element>(mapping.items, item);
    const auto mapped = [&](int feature) {
      if (feature >= mapping.features) return 0.0F;
      return mapped_feature(mapping.map, static_cast<float>(source(row, feature)));
    };
    const int first = threadIdx.x % kRowLanes * 2;
    const int end = row < mapping.rows ? mapping.padded_features : 0;
    [[maybe_unused]] float gain = 1;
    if constexpr (kSplits) {
      float largest = 0;
      float smallest = kInfinity;  // of those that are not zero
      for (int feature = first; feature < end; feature += 2 * kRowLanes) {
        for (const float each : {finite_size(mapped(feature)), finite_size(mapped(feature + 1))}) {
          largest = fmaxf(largest, each);
          if (each > 0) smallest = fminf(smallest, each);
        }
      }
      const float size = split_magnitude(warp_maximum(largest, kRowLanes));
      const bool loses_bits = -warp_maximum(-smallest, kRowLanes) / kFaintestFeature < size;
      gain = split_gain(size);
      if (first == 0 && end > 0) {
        mapping.target.magnitudes.item<float>(mapping.items, item)(0, row) =
            loses_bits ? -size : size;
      }
    }
    const auto halves = mapping.target.rows.item<uint16_t>(mapping.items, item);
    for (int feature = first; feature < end; feature += 2 * kRowLanes) {
      auto* const word = reinterpret_cast<uint32_t*>(&halves(row, feature));
      if constexpr (kSplits) {
        split_keeping_signs(mapped(feature), mapped(feature + 1), gain, word[0], word[end / 2]);
      } else {
        *word = pack_pair<Element>(mapped(feature), mapped(feature + 1));
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    sparse_scores_top_k_offsets(const __grid_constant__ Problem problem) {
  for_each_thread_task(problem.rows() + 1, [&](int64_t row) {
    problem.row_offsets.at<int64_t>(row) = problem.top_k_offset(row);
  });
}

}  // namespace

void launch_mapping(const Mapping& mapping, void* stream) {
  const int64_t blocks = mapping.items.count() * ceil_div<int64_t>(mapping.rows, kThreads / 8);
  with_any_element(mapping.source.layout.type, [&]<typename Element>() {
    with_flag(mapping.target.magnitudes.layout.present(), [&]<bool kSplits>() {
      launch_for<sparse_scores_map<Element, kSplits || kIsSplit<Element>>, 1, kThreads>(
          blocks, stream, mapping);
    });
  });
}

void launch_top_k_offsets(const Problem& problem, void* stream) {
  launch_for<sparse_scores_top_k_offsets, kThreads, kThreads>(problem.rows() + 1, stream, problem);
}

}  // namespace attentile::cuda::scores_kernels
