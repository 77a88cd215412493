// What the warps of a block share: its tasks, and the steps of both factors.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "base/cuda/tile/ring.cuh"
#include "base/tile_schedule.hpp"
#include "products/gpu/result_writer.cuh"
#include "products/hopper_schedule.hpp"

namespace attentile::cuda::products_kernels {

using products::kBandSize;
using products::kTileRows;
using products::TileRun;

inline constexpr int kGroups = kTileRows / kBandSize;
inline constexpr int kConsumerWarps = kGroups * kGroupWarps;
inline constexpr int kLoadingWarp = kConsumerWarps;
inline constexpr int kTransformWarps = 3;  // the last ones
inline constexpr int kBlockThreads = (kLoadingWarp + 1 + kTransformWarps) * kWarpThreads;

struct Factor {
  FeatureMap map;
  bool transposed;
};

// What the usual paths read comes first and lies together, since it starts in no cache.
struct HopperParameters {
  CUtensorMap left_map;
  CUtensorMap right_map;
  CUtensorMap result_map;
  products::HopperSchedule schedule;
  Factor left;
  Factor right;
  bool streams_left;  // as in HopperKernel
  bool streams_result;
  bool stores_boxes;  // whether the result has a map
  float scale;
  float fill;
  std::byte* result;
  int64_t left_stride;             // between the rows that it has in memory
  RowStrides result_strides;       // along the axes of its map
  products::StackAxes item_boxes;  // as in BoxMaps
  products::StackAxes summand_boxes;
  products::ProductData data;
  products::Product product;

  // The place in the schedule that this block takes in a round, which may be past the last.
  ATTENTILE_DEVICE int place_in(int round) const {
    return dealt_tile(round, blockIdx.x, gridDim.x);
  }
  ATTENTILE_DEVICE bool works_in(int round) const { return place_in(round) < schedule.places; }
};

// A matrix's coordinates in a tensor map.
struct MatrixBox {
  int head;
  int item;

  static ATTENTILE_DEVICE MatrixBox of(int64_t packed) {
    return {static_cast<int>(packed), static_cast<int>(packed >> 32)};
  }

  ATTENTILE_DEVICE MatrixBox uniform() const { return {warp_uniform(head), warp_uniform(item)}; }
};

struct alignas(16) Task {
  TileRun run;
  MatrixBox left;
  MatrixBox right;
  MatrixBox result;

  // The loader's loops then count in uniform registers, from which copies take their operands.
  ATTENTILE_DEVICE TileRun uniform_run() const {
    return {run.item,
            warp_uniform(run.first_row),
            warp_uniform(run.first_column),
            warp_uniform(run.live_columns),
            warp_uniform(run.end_column),
            warp_uniform(run.first_term),
            warp_uniform(run.end_term),
            warp_uniform(run.steps)};
  }
};

// One step of 64 of a factor's rows or columns, in the order of global memory. If that is
// transposed, its rows are the terms, and float32 takes two panels.
struct alignas(1024) Band {
  static constexpr int kBytes = kBandSize * kPanelRowBytes;
  unsigned char bytes[kBytes];
};

// The same of a factor that the copy engine cannot fetch, without a swizzle. Each row starts at the
// multiple of 16 bytes before its first element. Its shift is the number of elements between them.
struct alignas(1024) UnalignedBand {
  static constexpr int kRowBytes = kPanelRowBytes + int{sizeof(uint4)};
  static constexpr int kRowVectors = kRowBytes / int{sizeof(uint4)};
  unsigned char bytes[kBandSize * kRowBytes];
};

template <typename ElementOfBlock, int kColumns, bool kUnaligned = false>
struct Block {
  using Element = ElementOfBlock;
  using Grid = WarpGrid<kTileRows, kColumns, kConsumerWarps, 1>;

  static constexpr bool kFloat32 = std::is_same_v<Element, float>;
  static constexpr int kTerms = products::terms_in_step(sizeof(Element));
  static constexpr int kRightBands = kColumns / kBandSize;
  static constexpr int kStages = products::hopper_stages(kUnaligned);
  static constexpr bool kUnalignedLeft = kUnaligned;
  // Tasks are worked out in batches, one by each lane.
  static constexpr int kBatch = 16;
  static constexpr int kUnits = sizeof(Element) / 2;  // a tensor map counts in 16 bits

  std::conditional_t<kUnalignedLeft, UnalignedBand, Band> left[kStages][kGroups];
  Band right[kStages][kFloat32 ? 2 : kRightBands];  // of float32, the high parts and the low ones
  alignas(1024) unsigned char staging[kConsumerWarps][kSlabRows * kColumns * sizeof(Element)];
  Task tasks[2][kBatch];
  Ring<2> batch_ring;
  // A step is ready when both its factors are. The left ones may outlast it, so their slots are
  // freed through a ring of their own.
  Ring<kStages> step_ring;
  Ring<kStages> left_ring;
  // Where a step's copies report in place of its ring, if it is to be transformed first. If the
  // left factor is unaligned, no step is, and that factor's copies report here.
  Barrier landed[kStages];
  int left_shifts[kStages];  // of the first row of an unaligned band

  static ATTENTILE_DEVICE bool transforms(const HopperParameters& parameters) {
    return kFloat32 || (!kUnalignedLeft && parameters.right.map != FeatureMap::none);
  }

  ATTENTILE_DEVICE void init(const HopperParameters& parameters) {
    const bool all_work = kUnalignedLeft || transforms(parameters);
    batch_ring.init(1, kConsumerWarps + (all_work ? kTransformWarps : 0));
    step_ring.init(1, kConsumerWarps);
    left_ring.init(1, kConsumerWarps);
    for (Barrier& each : landed) each.init(kUnalignedLeft ? kTransformWarps * kWarpThreads + 1 : 1);
  }

  // For any warp but the loader.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_task(const HopperParameters& parameters, Visit visit) {
#pragma unroll 1
    for (uint32_t round = 0; parameters.works_in(round); ++round) {
      visit(tasks[batch_ring.wait(round / kBatch)][round % kBatch]);
      __syncwarp();
      if (round % kBatch == kBatch - 1) batch_ring.release(round / kBatch);
    }
  }
};

// Whether a step has any of the terms. A warpgroup's band of the left factor is loaded only then.
ATTENTILE_DEVICE bool meets_step(Range<int> terms, int first_term, int step_terms) {
  return first_term < terms.end && first_term + step_terms > terms.begin;
}

// The warp's first row has `computed` of the tile's columns, and each further row one more.
template <int kColumns>
ATTENTILE_DEVICE void fill_above(Accumulator<kColumns>& sums, int computed, float fill) {
  const int own = computed + lane_index() / 4 - thread_first_column();
  sums.for_each([&](float& value, int r, int column) {
    if (column - r * 8 >= own) value = fill;
  });
}

ATTENTILE_DEVICE bool rarely(bool condition) { return __builtin_expect(condition, false); }

}  // namespace attentile::cuda::products_kernels
