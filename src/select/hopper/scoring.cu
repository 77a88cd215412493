// Scores a slab with wgmma. A block keeps one tile of heads in shared memory. Its two consumers
// take alternate tiles of keys, so that one applies the ReLU and the weights while the other
// multiplies.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/runtime/tensor_map.hpp"
#include "base/cuda/tile/operand_tile.cuh"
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
// depends on the features, so they are no Ring. If it is odd, the consumers share the stages, and
// only their turns keep one from mistaking an older phase of a barrier for its own.
template <typename Element, int kColumns>
struct Shared {
  static constexpr int kHeadPanelBytes = kPartsOf<Element> * kColumns * kPanelRowBytes;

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

// Each product is three of TF32 parts, and the keys are split in registers. The tensor cores
// truncate their sums, so a panel starts from zero, and ordinary arithmetic adds it. The consumers
// then alternate from panel to panel by themselves, and the turn only keeps their tiles in order.
template <int kColumns>
ATTENTILE_DEVICE void multiply(Accumulator<kColumns>& products, Shared<float, kColumns>& shared,
                               int stage, int panels, const Turns<kGroups>& turns) {
  constexpr int kSteps = kPanelColumns / 16;
  constexpr int kWidth = 64;  // of one instruction
  OperandView<Float16, kKeys, 0, false> keys{shared_address(shared.keys(stage, panels)),
                                             thread_row(0) & -16, 0};
  SharedOperand<kColumns, kPanelColumns, false> high{shared_address(shared.pool)};
  turns.wait();
  turns.pass();
  products.clear();
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel) {
    const decltype(high) low{high.address + panels * high.kPanelBytes};
    Tf32Parts left[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      keys.load_left(left[step].high, 0, 0, step);
      left[step].split_high();
#pragma unroll
      for (int i = 0; i < 4; ++i) pin(left[step].high[i]), pin(left[step].low[i]);
    }
    Accumulator<kColumns> terms;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 3 * kSteps; ++i) {
      const int term = i / kSteps, step = i % kSteps;
#pragma unroll
      for (int first = 0; first < kColumns; first += kWidth) {
        wgmma_tf32(terms.values + first / 2, term == 0 ? left[step].low : left[step].high,
                   (term == 1 ? low : high).descriptor(step) + first * kPanelRowBytes / 16, i > 0);
      }
    }
    wgmma_commit();
    terms.finish();
    products.for_each([&](float& sum, int r, int column) { sum += terms.at(r, column); });
    keys.address += kKeyPanelBytes;
    high.address += high.kPanelBytes;
  }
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

template <typename Element, int kColumns>
void launch(const Scoring& scoring, void* stream) {
  using Memory = Shared<Element, kColumns>;
  const int panels = ceil_div<int>(scoring.padded_features * sizeof(Element), kPanelRowBytes);
  const int stages = (kPoolBytes / panels - Memory::kHeadPanelBytes) / kKeyPanelBytes;
  const RowMap keys(scoring.slab.items, 1, scoring.slab.keys, scoring.padded_features,
                    {.batch = scoring.key_item_stride, .row = scoring.key_stride}, sizeof(Element),
                    kKeys);
  const bool read_once = scoring.slab.tiles(scoring.slots) == 1 &&
                         (scoring.slab.items == 1 || scoring.key_item_stride != 0);
  launch_kernel<select_hopper_scoring<Element, kColumns>, sizeof(Memory)>(
      scoring.blocks(), Roles::kThreads, stream,
      Parameters{encode_tensor_map(scoring.keys, keys), scoring, panels,
                 smaller(stages, kMostStages), read_once});
}

}  // namespace

void launch_hopper_scoring(const Scoring& scoring, void* stream) {
  with_any_element(scoring.problem.type(), [&]<typename Element>() {
    constexpr int kColumns = selection::hopper_columns(sizeof(Element));
    scoring.slots.tile_columns == kColumns ? launch<Element, kColumns>(scoring, stream)
                                           : launch<Element, kColumns / 2>(scoring, stream);
  });
}

}  // namespace attentile::cuda::select_kernels
