// Scores a slab with wgmma. A block keeps one tile of heads in shared memory. Its two consumers
// take alternate tiles of keys, so that one applies the ReLU and the weights while the other
// multiplies.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/runtime/tensor_map.hpp"
#include "base/cuda/tile/warp_roles.cuh"
#include "select/hopper/head_tile.cuh"

namespace attentile::cuda::select_kernels {
namespace {

constexpr int kKeys = selection::kHopperKeys;
constexpr int kGroups = 2;
constexpr int kMostStages = 12;
constexpr int kPoolBytes = 224 << 10;
constexpr int kKeyPanelBytes = kKeys * kPanelRowBytes;

using Roles = WarpRoles<kGroups>;

struct Parameters {
  CUtensorMap keys;
  Scoring scoring;
  int panels;
  int stages;
  bool keys_read_once;
};

// The heads come first in the pool, and stages of whole tiles of keys fill the rest. Their number
// depends on the features, so they are no Ring.
template <typename Element, int kColumns>
struct Shared {
  static constexpr int kHeadPanelBytes = kColumns * kPanelRowBytes;

  alignas(1024) unsigned char pool[kPoolBytes];
  HeadTile<Element, kColumns> heads;
  BlockWork work;
  Barrier full[kMostStages];
  Barrier empty[kMostStages];

  ATTENTILE_DEVICE void init() {
    for (Barrier& barrier : full) barrier.init(1);
    for (Barrier& barrier : empty) barrier.init(kGroupWarps);
  }

  ATTENTILE_DEVICE unsigned char* keys(int stage, int panels) {
    return pool + (kHeadPanelBytes + stage * kKeyPanelBytes) * panels;
  }
};

struct Stage {
  int index;
  uint32_t parity = 0;

  ATTENTILE_DEVICE void advance(int steps, int stages) {
    index += steps;
    if (index >= stages) index -= stages, parity ^= 1;
  }
};

template <typename Shared>
ATTENTILE_DEVICE void load_keys(const Parameters& parameters, Shared& shared) {
  const CachePolicy policy(parameters.keys_read_once);
  Stage stage{0};
#pragma unroll 1
  for (int index = 0; index < shared.work.count(); ++index) {
    const Segment segment = shared.work[index];
    const int item = TileQueries(parameters.scoring, segment.tile).item;
#pragma unroll 1
    for (int tile = segment.key_tiles.begin; tile < segment.key_tiles.end; ++tile) {
      shared.empty[stage.index].wait(stage.parity ^ 1);
      Barrier& done = shared.full[stage.index];
      done.arrive_expecting(parameters.panels * kKeyPanelBytes);
#pragma unroll 1
      for (int panel = 0; panel < parameters.panels; ++panel) {
        copy_box(shared.keys(stage.index, parameters.panels) + panel * kKeyPanelBytes,
                 parameters.keys, {panel * kPanelColumns, tile * kKeys, 0, item}, done, policy);
      }
      stage.advance(1, parameters.stages);
    }
  }
}

template <typename Element, int kColumns>
ATTENTILE_DEVICE void multiply(Accumulator<kColumns>& products, Shared<Element, kColumns>& shared,
                               int stage, int panels, const Turns<kGroups>& turns) {
  SharedOperand<kKeys, kPanelColumns, false> keys{shared_address(shared.keys(stage, panels))};
  SharedOperand<kColumns, kPanelColumns, false> heads{shared_address(shared.pool)};
  turns.wait();
  start_product<Element>(products, Into::overwrite, keys, heads);
#pragma unroll 1
  for (int panel = 1; panel < panels; ++panel) {
    keys.address += keys.kPanelBytes;
    heads.address += heads.kPanelBytes;
    start_product<Element>(products, Into::add, keys, heads);
  }
  turns.pass();
  products.finish();
}

template <typename Element, int kColumns>
ATTENTILE_DEVICE void consume(const Parameters& parameters, int warp,
                              Shared<Element, kColumns>& shared) {
  const int group = warp / kGroupWarps;
  const Turns<kGroups> turns(group);
  Stage stage{group};
  int skipped = group;  // the other consumer takes this many of the segment's tiles first
#pragma unroll 1
  for (int index = 0; index < shared.work.count(); ++index) {
    const Segment segment = shared.work[index];
    const TileQueries queries(parameters.scoring, segment.tile);
    shared.heads.template load<kGroups * kGroupThreads>(parameters.scoring, queries,
                                                        fresh_thread_index() - kGroupThreads,
                                                        shared.pool, parameters.panels);
    const ScoreWriter<kColumns, false> writer(parameters.scoring, queries, shared.heads.weights(),
                                              thread_row(0));
    const int end = warp_uniform(segment.key_tiles.end);
    int tile = warp_uniform(segment.key_tiles.begin) + skipped;
    writer.with_query_slots([&]<int kQuerySlots>() {
#pragma unroll 1
      for (; tile < end; tile += kGroups) {
        shared.full[stage.index].wait(stage.parity);
        Accumulator<kColumns> products;
        multiply(products, shared, stage.index, parameters.panels, turns);
        if (lane_index() == 0) shared.empty[stage.index].arrive();
        stage.advance(kGroups, parameters.stages);
        writer.template write<kQuerySlots>(products, tile * kKeys);
      }
    });
    skipped = tile - end;
  }
}

template <typename Element, int kColumns>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    select_hopper_scoring(const __grid_constant__ Parameters parameters) {
  auto& shared = dynamic_shared_memory<Shared<Element, kColumns>>();
  if (threadIdx.x == 0) prefetch_tensor_map(parameters.keys);
  shared.work.find(parameters.scoring, kKeys);
  if (shared.work.count() == 0) return;
  Roles::run(
      shared,
      [&](int warp) {
        if (warp == 0 && elect_one()) load_keys(parameters, shared);
      },
      [&](int warp) { consume(parameters, warp, shared); });
}

}  // namespace

void launch_hopper_scoring(const Scoring& scoring, void* stream) {
  const int columns = scoring.slots.tile_columns;
  const int panels = ceil_div(scoring.padded_features, kPanelColumns);
  const int stages = (kPoolBytes / panels - columns * kPanelRowBytes) / kKeyPanelBytes;
  const RowMap keys(scoring.slab.items, 1, scoring.slab.keys, scoring.padded_features,
                    {.batch = scoring.key_item_stride, .row = scoring.key_stride}, 2, kKeys);
  const Parameters parameters{encode_tensor_map(scoring.keys, keys), scoring, panels,
                              smaller(stages, kMostStages),
                              scoring.slab.tiles(scoring.slots) == 1 &&
                                  (scoring.slab.items == 1 || scoring.key_item_stride != 0)};
  with_kernel<2>(
      scoring.problem.type(), columns == selection::kHopperColumns ? 0 : 1,
      [&]<typename Element, int kHalved>() {
        constexpr int kColumns = selection::kHopperColumns >> kHalved;
        launch_kernel<select_hopper_scoring<Element, kColumns>, sizeof(Shared<Element, kColumns>)>(
            scoring.blocks(), Roles::kThreads, stream, parameters);
      });
}

}  // namespace attentile::cuda::select_kernels
