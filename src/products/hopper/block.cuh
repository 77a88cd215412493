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

template <typename ElementOfBlock, int kColumns>
struct Block {
  using Element = ElementOfBlock;
  using Grid = WarpGrid<kTileRows, kColumns, kConsumerWarps, 1>;

  static constexpr bool kFloat32 = std::is_same_v<Element, float>;
  static constexpr int kTerms = products::terms_in_step(sizeof(Element));
  static constexpr int kRightBands = kColumns / kBandSize;
  static constexpr int kStages = products::kHopperStages;
  // Tasks are worked out in batches, one by each lane.
  static constexpr int kBatch = 16;
  static constexpr int kUnits = sizeof(Element) / 2;  // a tensor map counts in 16 bits

  Band left[kStages][kGroups];
  Band right[kStages][kFloat32 ? 2 : kRightBands];  // of float32, the high parts and the low ones
  alignas(1024) unsigned char staging[kConsumerWarps][kSlabRows * kColumns * sizeof(Element)];
  Task tasks[2][kBatch];
  Ring<2> batch_ring;
  // A step is ready when both its factors are. The left ones may outlast it, so their slots are
  // freed through a ring of their own.
  Ring<kStages> step_ring;
  Ring<kStages> left_ring;
  // Where a step's copies report in place of its ring, if it is to be transformed first.
  Barrier landed[kStages];

  static ATTENTILE_DEVICE bool transforms(const HopperParameters& parameters) {
    return kFloat32 || parameters.right.map != FeatureMap::none;
  }

  ATTENTILE_DEVICE void init(const HopperParameters& parameters) {
    batch_ring.init(1, kConsumerWarps + (transforms(parameters) ? kTransformWarps : 0));
    step_ring.init(1, kConsumerWarps);
    left_ring.init(1, kConsumerWarps);
    for (Barrier& each : landed) each.init(1);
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

ATTENTILE_DEVICE bool rarely(bool condition) { return __builtin_expect(condition, false); }

}  // namespace attentile::cuda::products_kernels
