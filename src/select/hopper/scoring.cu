// Scores a slab with wgmma. A block keeps one tile of heads in shared memory. Its two consumers
// take alternate tiles of keys, so that one applies the ReLU and the weights while the other
// multiplies.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/runtime/tensor_map.hpp"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "select/gpu/score_tile.cuh"

namespace attentile::cuda::select_kernels {
namespace {

constexpr int kKeys = selection::kHopperKeys;
constexpr int kColumns = selection::kHopperColumns;
constexpr int kMostPanels = selection::kHopperFeatures / kPanelColumns;
constexpr int kGroups = 2;
constexpr int kStages = 6;  // panels of keys, for each consumer
static_assert(kStages >= kMostPanels);

using Roles = WarpRoles<kGroups>;

struct Parameters {
  CUtensorMap heads;
  CUtensorMap keys;
  Scoring scoring;
  int panels;
};

struct Shared {
  SharedTile<kColumns, kPanelColumns> heads[kMostPanels];
  SharedTile<kKeys, kPanelColumns> keys[kGroups][kStages];
  Ring<1> head_ring;
  Ring<kStages> key_rings[kGroups];

  ATTENTILE_DEVICE void init() {
    head_ring.init(1, 1);
    for (auto& ring : key_rings) ring.init(1, kGroupWarps);
  }
};

ATTENTILE_DEVICE void load_heads(const Parameters& parameters, const BlockWork& work,
                                 Shared& shared) {
  Barrier& done = shared.head_ring.expect(0, parameters.panels * sizeof shared.heads[0]);
#pragma unroll 1
  for (int panel = 0; panel < parameters.panels; ++panel) {
    copy_box(&shared.heads[panel], parameters.heads, {panel * kPanelColumns, 0, 0, work.matrix},
             done);
  }
}

ATTENTILE_DEVICE void load_keys(const Parameters& parameters, const BlockWork& work, int group,
                                Shared& shared) {
  Ring<kStages>& ring = shared.key_rings[group];
  uint32_t loaded = 0;
#pragma unroll 1
  for (int tile = work.key_tiles.begin + group; tile < work.key_tiles.end; tile += kGroups) {
#pragma unroll 1
    for (int panel = 0; panel < parameters.panels; ++panel, ++loaded) {
      auto& stage = shared.keys[group][ring.acquire(loaded)];
      copy_box(&stage, parameters.keys, {panel * kPanelColumns, tile * kKeys, 0, work.item},
               ring.expect(loaded, sizeof stage));
    }
  }
}

template <typename Element>
ATTENTILE_DEVICE void consume(const Parameters& parameters, const BlockWork& work, int group,
                              Shared& shared) {
  const ScoreWriter<kColumns> writer(parameters.scoring, work, thread_row(0));
  const Turns<kGroups> turns(group);
  Ring<kStages>& ring = shared.key_rings[group];
  const int panels = parameters.panels;
  shared.head_ring.wait(0);
  uint32_t taken = 0;
#pragma unroll 1
  for (int tile = work.key_tiles.begin + group; tile < work.key_tiles.end; tile += kGroups) {
    Accumulator<kColumns> products;
    const auto multiply = [&](int panel, Into into) {
      start_product<Element>(products, into,
                             shared.keys[group][ring.slot(taken + panel)].over_columns(),
                             shared.heads[panel].over_columns());
    };
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) ring.wait(taken + panel);
    turns.wait();
    multiply(0, Into::overwrite);
#pragma unroll 1
    for (int panel = 1; panel < panels; ++panel) multiply(panel, Into::add);
    turns.pass();
    products.finish();
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) ring.release(taken++);
    writer.write(products, tile * kKeys);
  }
}

template <typename Element>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    select_hopper_scoring(const __grid_constant__ Parameters parameters) {
  const BlockWork work(parameters.scoring, kKeys);
  if (work.key_tiles.empty()) return;
  auto& shared = dynamic_shared_memory<Shared>();
  Roles::run(
      shared,
      [&](int warp) {
        if (warp > kGroups || !elect_one()) return;
        warp == kGroups ? load_heads(parameters, work, shared)
                        : load_keys(parameters, work, warp, shared);
      },
      [&](int warp) { consume<Element>(parameters, work, warp / kGroupWarps, shared); });
}

}  // namespace

void launch_hopper_scoring(const Scoring& scoring, void* stream) {
  const int features = scoring.padded_features;
  const RowMap heads(scoring.tiles() * scoring.slots.groups(), 1, kColumns, features,
                     {.batch = kColumns * features, .row = features}, 2, kColumns);
  const RowMap keys(scoring.slab.items, 1, scoring.slab.keys, features,
                    {.batch = scoring.key_item_stride, .row = scoring.key_stride}, 2, kKeys);
  const Parameters parameters{encode_tensor_map(scoring.heads, heads),
                              encode_tensor_map(scoring.keys, keys), scoring,
                              ceil_div(features, kPanelColumns)};
  with_element(scoring.problem.type(), [&]<typename Element>() {
    launch_kernel<select_hopper_scoring<Element>, sizeof(Shared)>(
        scoring.tiles() * scoring.splits, Roles::kThreads, stream, parameters);
  });
}

}  // namespace attentile::cuda::select_kernels
