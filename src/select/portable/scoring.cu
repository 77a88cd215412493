// Scores a slab with mma.sync. The keys and the heads both pass through two stages of shared memory
// a panel at a time, so they may have any number of features.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/tile_product.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "select/gpu/score_writer.cuh"
#include "select/gpu/tf32_parts.cuh"

namespace attentile::cuda::select_kernels {
namespace {

constexpr int kKeys = selection::kPortableKeys;
static_assert(kGroupThreads >= selection::kMostChainTiles);
constexpr int kSlabs = kKeys / kGroupWarps / kSlabRows;

template <typename Element>
constexpr int kColumns = selection::portable_columns(sizeof(Element));

// Tiles only move words, so a float32 number passes as two columns of 16 bits.
template <typename Element>
struct Shared {
  struct Stage {
    OperandTile<Float16, kKeys, kPanelColumns> keys;
    OperandTile<Float16, kColumns<Element>, kPanelColumns> heads;
  } stages[2];
  BlockWork work;
};

// The tensor cores truncate their sums, so a panel starts from zero, and ordinary arithmetic adds
// it.
template <int kWidth, typename Left, typename Right>
ATTENTILE_DEVICE void add_float32_panel(WarpMatrix<kSlabs, kWidth>& products, const Left& keys,
                                        const Right& heads) {
  WarpMatrix<kSlabs, kWidth> terms;
  terms.clear();
#pragma unroll
  for (int step = 0; step < kPanelColumns / 16; ++step) {
    Tf32Parts left[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      keys.load_left(left[slab].high, 0, slab, step);
      left[slab].split_high();
    }
#pragma unroll
    for (int block = 0; block < kWidth / 16; ++block) {
      Tf32Parts right;
      heads.load_right(right.high, 0, block, step);
      right.split_high();
#pragma unroll
      for (int i = 0; i < 3 * 2 * kSlabs; ++i) {
        const int term = i / (2 * kSlabs), slab = i / 2 % kSlabs, half = i % 2;
        multiply_add_tf32(terms.slabs[slab].values + 8 * block + 4 * half,
                          term == 0 ? left[slab].low : left[slab].high,
                          (term == 1 ? right.low : right.high) + 2 * half);
      }
    }
  }
  products.for_each([&](float& sum, int slab, int r, int at) { sum += terms.at(slab, r, at); });
}

template <typename Element>
ATTENTILE_DEVICE void score(const Scoring& scoring, const Segment& work) {
  constexpr int kWidth = kColumns<Element>;
  constexpr int kHalves = sizeof(Element) / 2;
  const TileQueries queries(scoring, work.tile);
  const int64_t first_slot = int64_t{work.tile * scoring.slots.groups() + scoring.group} * kWidth;
  auto& stages = dynamic_shared_memory<Shared<Element>>().stages;
  const int columns = scoring.padded_features * kHalves;
  const OperandRows keys{
      static_cast<const uint16_t*>(scoring.keys) + queries.item * scoring.key_item_stride * kHalves,
      scoring.key_stride * kHalves, columns, nullptr};
  const OperandRows heads{static_cast<const uint16_t*>(scoring.heads) + first_slot * columns,
                          columns, columns, nullptr};
  int free_stage = 0;
  const auto start_copies = [&](int tile, int column) {
    auto& stage = stages[free_stage];
    stage.keys.template load<kGroupThreads>({keys, tile * kKeys, {0, scoring.slab.keys}}, column);
    stage.heads.template load<kGroupThreads>({heads, 0, {0, kWidth}}, column);
  };
  start_copies(work.key_tiles.begin, 0);

  const int first_row = threadIdx.x / kWarpThreads * kSlabs * kSlabRows;
  const ScoreWriter<kWidth, true> writer(scoring, queries, scoring.weights + first_slot,
                                         first_row + slab_row(0, 0));
#pragma unroll 1
  for (int tile = work.key_tiles.begin; tile < work.key_tiles.end; ++tile) {
    WarpMatrix<kSlabs, kWidth> products;
    products.clear();
#pragma unroll 1
    for (int column = 0; column < columns; column += kPanelColumns) {
      const auto left = stages[free_stage].keys.over_columns(first_row);
      const auto right = stages[free_stage].heads.over_columns();
      free_stage ^= 1;
      wait_for_block_copies();
      const bool more = column + kPanelColumns < columns;
      if (more || tile + 1 < work.key_tiles.end)
        start_copies(more ? tile : tile + 1, more ? column + kPanelColumns : 0);
      if constexpr (kIsSplit<Element>) {
        add_float32_panel(products, left, right);
      } else {
        add_product<Element, kPanelColumns>(products, left, right);
      }
    }
    writer.with_query_slots([&]<int kQuerySlots>() {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        writer.template write<kQuerySlots>(products.slabs[slab], tile * kKeys + slab * kSlabRows);
      }
    });
  }
}

template <typename Element>
__global__ void __launch_bounds__(kGroupThreads, selection::kPortableResidentBlocks)
    select_portable_scoring(const __grid_constant__ Scoring scoring) {
  BlockWork& work = dynamic_shared_memory<Shared<Element>>().work;
  work.find(scoring, kKeys);
#pragma unroll 1
  for (int index = 0; index < work.count(); ++index) {
    score<Element>(scoring, work[index]);
    __syncthreads();
  }
}

}  // namespace

void launch_portable_scoring(const Scoring& scoring, void* stream) {
  with_any_element(scoring.problem.type(), [&]<typename Element>() {
    launch_kernel<select_portable_scoring<Element>, sizeof(Shared<Element>)>(
        scoring.blocks(), kGroupThreads, stream, scoring);
  });
}

}  // namespace attentile::cuda::select_kernels
