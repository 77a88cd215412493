// The sweep that keeps one chunk in shared memory. Its scoring group also loads, through registers,
// and two barriers cut each chunk in two:
//
//                    scoring group                        state group
//   tiles_ready      the scores                           products with the state
//   scores_ready     maps and splits the next x, u, y     the product with the scores; writes
//
// Each GPU family supplies its `Products`:
//
//   kHopper                      which family it is
//   multiply<Over>(a, b)       a warpgroup's product of SplitFragments and a SplitPanel
//   multiply_shared(a, b, f)   a b^T of two SplitPanels, which calls f while it runs
//   publish()                  between writing a panel and the products that read it
#pragma once

#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/exact_sweep.cuh"
#include "linear/gpu/scoring_group.cuh"
#include "linear/gpu/state_group.cuh"

namespace attentile::cuda::linear_kernels {

inline constexpr int kSynchronousThreads = 2 * kGroupThreads;

ATTENTILE_DEVICE void tiles_ready() { named_barrier_sync(1, kSynchronousThreads); }
ATTENTILE_DEVICE void scores_ready() { named_barrier_sync(2, kSynchronousThreads); }

template <typename Products, typename Element, typename Block>
struct SynchronousShared {
  static constexpr int kPieces = pieces_of(kTypeOf<Element>);
  // Splitting takes long, and these panels' products keep the tensor cores busy meanwhile. A
  // general sweep's would need the weights, which are being overwritten.
  static constexpr int kLatePanels = kPieces == 3 && !Block::kGeneral ? Block::kPanels - 1 : 0;
  using Tiles = ChunkTiles<kPieces, Block::kPanels>;

  Tiles tiles;
  union {
    SplitPanel<kPieces> scores;
    ResultTile result;
  };
  ChunkNumbers<Block::kPanels> numbers;
  ResultPlace<Element> place;
  NonFiniteFlag non_finite;

  ATTENTILE_DEVICE const Tiles& await_tiles() const {
    tiles_ready();
    return tiles;
  }

  static ATTENTILE_DEVICE void await_scores() { scores_ready(); }
  ATTENTILE_DEVICE const auto& published_scores() const {
    Products::publish();  // here, as in the scoring group the fence would wait for its loads
    return scores;
  }

  static ATTENTILE_DEVICE void release_y() { named_barrier_arrive(4, kSynchronousThreads); }
  static ATTENTILE_DEVICE void await_y() {
    if (kLatePanels > 0) named_barrier_sync(4, kSynchronousThreads);
  }
};

template <typename Products, typename Element, typename Block, typename Shared>
ATTENTILE_DEVICE void load_and_score(const Block& block, Shared& shared) {
  constexpr int kPanels = Block::kPanels;
  constexpr int kAll = Shared::Tiles::kCount;
  // Beside a general sweep's scores, the registers do not hold all of the next chunk's panels.
  constexpr int kEarly = !Block::kGeneral ? kAll : Shared::kPieces == 3 ? 0 : kPanels + 1;
  const ChunkSources<Element, Block> sources(block);
  RawPanel<Element> raw[kAll];
  const auto load = [&](int n, int first, int end) {
#pragma unroll
    for (int i = first; i < end; ++i) raw[i].load(sources[i], block.first_row(n), i % kPanels);
  };
  const auto store = [&](int n, int first, int end) {
    if (!sources.is_used(first)) return;
#pragma unroll
    for (int i = first; i < end; ++i) sources.store(raw[i], n, i, shared.tiles);
  };

  load(0, 0, kAll);
  sources.prefetch(1);
  ScoringGroup<Products, Element, Block> scoring(block, shared.non_finite);
  for (int n = 0; n < block.chunks; ++n) {
    constexpr int kFirstLate = 2 * kPanels - Shared::kLatePanels;
    scoring.prepare(shared.numbers);
    store(n, 0, kPanels);
    store(n, kPanels, kFirstLate);
    store(n, 2 * kPanels, kAll);
    if (n > 0) shared.await_y();
    store(n, kFirstLate, 2 * kPanels);
    Products::publish();
    tiles_ready();
    scoring.load_weights(n + 1);
    // Issuing the loads takes as long as the products.
    scoring.take(n, shared.tiles, shared.numbers, shared.scores, [&](int panel) {
      load(n + 1, ceil_div(panel * kEarly, kPanels), ceil_div((panel + 1) * kEarly, kPanels));
      // One chunk in registers does not cover the latency of memory.
      if (panel == kPanels - 1) sources.prefetch(n + 2);
    });
    load(n + 1, kEarly, kAll);
    scores_ready();
  }
  if (block.chunks > 0) shared.await_y();
  scoring.finish();
  fast_route_done<kSynchronousThreads>();
}

template <typename Products, typename Element, typename Block>
__global__ void __launch_bounds__(kSynchronousThreads, 1)
    synchronous_sweep_kernel(const __grid_constant__ Sweep sweep) {
  using Shared = SynchronousShared<Products, Element, Block>;
  auto& shared = dynamic_shared_memory<Shared>();
  if (threadIdx.x == 0) shared.non_finite = {};
  __syncthreads();
  const Block block(sweep);
  if (warp_index() < kGroupWarps) {
    load_and_score<Products, Element>(block, shared);
  } else {
    StateGroup<Products, Element, Block, Shared>(block, shared).run();
    redo_if_flagged<Element, Block, kSynchronousThreads>(sweep, shared);
  }
}

template <typename Products, typename Element>
void launch_synchronous_sweep(const Sweep& sweep, void* stream) {
  // Only where it pays most, as each kernel adds to the time of a build.
  constexpr bool kHasPlain = Products::kHopper || kTypeOf<Element> == ElementType::bfloat16;
  constexpr int kMostPanels = most_sweep_panels(kTypeOf<Element>, Products::kHopper);
  with_block<kMostPanels, kHasPlain>(sweep, [&]<typename Block>() {
    constexpr size_t kBytes = sizeof(SynchronousShared<Products, Element, Block>);
    static_assert(Products::kHopper || kBytes <= 99 * 1024);
    launch_kernel<synchronous_sweep_kernel<Products, Element, Block>, kBytes>(
        sweep.tasks(), kSynchronousThreads, stream, sweep);
  });
}

}  // namespace attentile::cuda::linear_kernels
