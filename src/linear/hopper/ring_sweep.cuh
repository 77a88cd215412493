// The sweep for bfloat16, whose chunks are small enough for several to be in shared memory. One
// warpgroup copies and maps them, the next scores them, and the last holds the state. Each works on
// a chunk of its own, so that none waits for another's latencies.
#pragma once

#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/exact_sweep.cuh"
#include "linear/gpu/scoring_group.cuh"
#include "linear/gpu/state_group.cuh"

namespace attentile::cuda::linear_kernels {

inline constexpr int kRingThreads = 3 * kGroupThreads;

template <int kPanels>
struct RingShared {
  static constexpr int kStages = kPanels == 1 ? 5 : 4;
  static constexpr int kLatePanels = 0;
  static constexpr bool kScoresComeFirst = true;
  using Tiles = ChunkTiles<1, kPanels>;

  Tiles tiles[kStages];
  SplitPanel<1> scores[kStages];
  union {
    ResultTile result;
    SplitPanel<1> rounded[2];
  };
  ChunkNumbers<kPanels> numbers[kStages];
  ResultPlace<BFloat16> place;
  NonFiniteFlag non_finite;
  Ring<kStages> loaded;  // the state group releases its slots
  Ring<kStages> scored;

  ATTENTILE_DEVICE const Tiles& await_tiles(int n) { return tiles[scored.wait(n)]; }
  ATTENTILE_DEVICE const auto& numbers_of(int n) const { return numbers[loaded.slot(n)]; }
  static ATTENTILE_DEVICE void await_scores() {}
  ATTENTILE_DEVICE const auto& scores_of(int n) const { return scores[loaded.slot(n)]; }

  ATTENTILE_DEVICE void release(int n) {
    __syncwarp();
    loaded.release(n);
  }
};

template <typename Block, typename Shared>
ATTENTILE_DEVICE void load_chunks(const Block& block, Shared& shared) {
  constexpr int kAhead = 2;  // chunks in flight; the other slots are being worked on
  const ChunkSources<BFloat16, Block> sources(block);
  for (int n = -kAhead; n < block.chunks; ++n) {
    if (n >= 0) {
      wait_for_copies<kAhead - 1>();
      auto& tiles = shared.tiles[shared.loaded.slot(n)];
#pragma unroll 1
      for (int i = sources.first_mapped(); i < sources.end_of_mapped(); ++i) {
        if (!sources.is_used(i)) continue;
        RawPanel<BFloat16> raw;
        raw.load(tiles.panels[i]);
        sources.store(raw, n, i, tiles);
      }
      shared.loaded.publish(n);
    }
    if (const int next = n + kAhead; next < block.chunks) {
      auto& tiles = shared.tiles[shared.loaded.acquire(next)];
#pragma unroll
      for (int i = 0; i < Shared::Tiles::kCount; ++i) {
        if (!sources.is_used(i)) continue;
        RawPanel<BFloat16>::start_copy(tiles.panels[i], sources[i], block.first_row(next),
                                       i % Block::kPanels);
      }
    }
    commit_copies();
  }
}

template <typename Products, typename Block, typename Shared>
ATTENTILE_DEVICE void score_chunks(const Block& block, Shared& shared) {
  ScoringGroup<Products, BFloat16, Block> scoring(block, shared.non_finite);
  for (int n = 0; n < block.chunks; ++n) {
    const int slot = shared.loaded.wait(n);
    Products::publish();  // here, as in the loading group the fence would wait for its copies
    if constexpr (Block::kGeneral) {
      scoring.prepare(shared.numbers[slot]);
      scoring.load_weights(n + 1);
      named_barrier_sync(1, kGroupThreads);
    }
    scoring.take(n, shared.tiles[slot], shared.numbers[slot], shared.scores[slot], [](int) {});
    Products::publish();
    shared.scored.publish(n);
  }
  scoring.finish();
  fast_route_done();
}

template <typename Products, typename Block>
__global__ void __launch_bounds__(kRingThreads, 1)
    ring_sweep_kernel(const __grid_constant__ Sweep sweep) {
  using Shared = RingShared<Block::kPanels>;
  auto& shared = dynamic_shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.non_finite = {};
    shared.loaded.init(kGroupWarps, kGroupWarps);
    shared.scored.init(kGroupWarps, kGroupWarps);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int group = warp_index() / kGroupWarps;
  if (group == 0) {
    shrink_registers<104>();
    load_chunks(Block(sweep), shared);
  } else if (group == 1) {
    shrink_registers<160>();
    score_chunks<Products>(Block(sweep), shared);
  } else {
    grow_registers<240>();
    StateGroup<Products, BFloat16, Block, Shared>(Block(sweep), shared).run();
    redo_if_flagged<BFloat16, Block>(sweep, shared);
  }
}

template <typename Products>
void launch_ring_sweep(const Sweep& sweep, void* stream) {
  with_block<most_sweep_panels(ElementType::bfloat16, true), true>(sweep, [&]<typename Block>() {
    launch_kernel<ring_sweep_kernel<Products, Block>, sizeof(RingShared<Block::kPanels>)>(
        {.blocks = sweep.tasks(), .threads = kRingThreads, .early = true}, stream, sweep);
  });
}

}  // namespace attentile::cuda::linear_kernels
