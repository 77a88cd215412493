#include <algorithm>
#include <bit>
#include <cmath>

#include "base/failure.hpp"
#include "base/staging.hpp"
#include "select/plan.hpp"

namespace attentile::selection {
namespace {

constexpr int64_t kMostKeys = 1'000'000'000;
constexpr int64_t kMostHeads = 1 << 16;
constexpr int64_t kMostFeatures = 4096;

constexpr int64_t kSlabBytes = 192 << 20;  // of all buffers but the next
constexpr int64_t kStagedKeyBytes = 48 << 20;
constexpr int64_t kMostSlabRows = 1 << 20;
// Slabs that are wider hold few queries, and so read the keys more often than need be.
constexpr int64_t kUsualSlabKeys = 128 << 10;
constexpr int64_t kLeastPartKeys = 8192;
constexpr int64_t kLeastCutKeys =
    64 << 10;  // one block searches shorter rows sooner than two steps do
constexpr int kMostChainsAbreast = 4;

// The size of equal pieces of `count`. It is a multiple of `step` if `most` allows that.
int64_t balanced(int64_t count, int64_t most, int64_t step = 1) {
  if (most < step) step = 1;
  const int64_t pieces = ceil_div(count, std::max(most / step * step, int64_t{1}));
  return round_up(ceil_div(count, pieces), step);
}

const char* hopper_objection(const Problem& problem, const GpuTarget& target) {
  if (const char* reason = hopper_ruled_out(target)) return reason;
  const int64_t bytes = size_of(problem.type());
  if (problem.heads <= hopper_columns(bytes) && problem.features * bytes <= kHopperRowBytes)
    return nullptr;
  return bytes == 4 ? "q is float32 and has more than 128 heads or features"
                    : "q has more than 256 heads or features";
}

HeadSlots slots_for(int heads, int tile_columns) {
  const int period = heads > tile_columns
                         ? round_up(heads, tile_columns)
                         : static_cast<int>(std::bit_ceil(static_cast<unsigned>(heads)));
  const int count = std::max(period, kLeastSlots);
  return {tile_columns, count, period,
          std::countr_zero(static_cast<unsigned>(std::max(tile_columns / count, 1)))};
}

void choose_tiles(const Problem& problem, const GpuInfo& gpu, GpuPlan& plan) {
  const bool hopper = plan.hopper_objection == nullptr;
  const int heads = static_cast<int>(problem.heads);
  const int columns = (hopper ? hopper_columns : portable_columns)(size_of(problem.type()));
  plan.slots = slots_for(heads, columns);
  if (hopper && problem.queries <= plan.slots.tile_queries() / 2)
    plan.slots = slots_for(heads, columns / 2);
  plan.tile_keys = hopper ? kHopperKeys : kPortableKeys;
  plan.padded_features = static_cast<int>(padded_columns(problem.features, problem.type()));
  plan.resident_blocks = gpu.multiprocessors * (hopper ? 1 : kPortableResidentBlocks);
  plan.cached_keys = gpu.l2_bytes / 4 / (plan.padded_features * size_of(problem.type()));
  plan.startup_tiles = hopper ? 6 : 1;
}

void choose_slabs(const Problem& problem, const GpuInfo& gpu, int64_t keys, GpuPlan& plan) {
  const int64_t key_bytes = plan.padded_features * size_of(problem.type());
  const int64_t head_bytes =
      plan.hopper_objection == nullptr ? 0 : plan.slots.count * (key_bytes + 4);
  const int64_t run = problem.batch.sizes[problem.batch.axes - 1];
  const bool staged = plan.key_obstacle != nullptr;
  // Rows whose lengths the host does not know need a slab that schedule_for can put in chains.
  const bool chained = problem.key_ranges.layout.present() ||
                       (problem.causal && problem.query_offsets.layout.present());
  const auto fit_rows = [&](int64_t row_bytes) {
    const int64_t step = plan.slots.tile_queries();
    const int64_t cached_items = plan.cached_keys / plan.slab_keys;
    // One chain is faster than many short ones, even at the price of more slabs.
    const int64_t rows = std::min(kSlabBytes / (row_bytes + head_bytes),
                                  cached_items == 0 ? kMostChainTiles * step : kMostSlabRows);
    plan.slab_queries = std::min(balanced(problem.queries, rows, step), problem.queries);
    int64_t items = kSlabBytes / (plan.slab_queries * row_bytes +
                                  round_up(plan.slab_queries, step) * head_bytes);
    if (staged) items = std::min(items, kStagedKeyBytes / key_bytes / plan.slab_keys);
    if (const int64_t tiles = ceil_div(plan.slab_queries, step);
        chained && tiles > kMostChainsAbreast)
      items = std::min(items, std::max(kMostChainTiles / tiles, cached_items));
    plan.slab_items = balanced(run, items);
  };

  int64_t most_keys = std::max(kUsualSlabKeys, kSlabBytes / 5 / run / problem.queries);
  if (staged) most_keys = std::min(most_keys, kStagedKeyBytes / key_bytes);
  plan.slab_keys = balanced(keys, most_keys, plan.tile_keys);
  fit_rows(4 * plan.slab_keys);

  // Few rows are cut into parts to fill the card. One block joins a row's parts, which takes as
  // long as searching one if they are this long.
  const auto even = static_cast<int64_t>(std::sqrt(work_of(keys, problem.top_k)));
  const int64_t wanted =
      kResidentSearches * int64_t{gpu.multiprocessors} / (plan.slab_items * plan.slab_queries);
  const int64_t parts =
      keys <= kLeastCutKeys
          ? 1
          : std::max(std::min(wanted, plan.slab_keys / std::max(kLeastPartKeys, even)), int64_t{1});
  plan.part_keys =
      static_cast<int>(round_up<int64_t>(ceil_div(plan.slab_keys, parts), plan.tile_keys));
  plan.slab_keys = parts * plan.part_keys;
  plan.parts = static_cast<int>(ceil_div<int64_t>(keys, plan.part_keys));
  if (plan.parts > 1)
    plan.candidate_pitch = round_up(static_cast<int>(problem.top_k), kRanksAtOnce);
  fit_rows(4 * plan.slab_keys + int64_t{8} * plan.parts * plan.candidate_pitch);
}

void lay_out_workspace(const Problem& problem, GpuPlan& plan) {
  const int64_t key_bytes = plan.padded_features * size_of(problem.type());
  const int64_t rows = plan.slab_items * plan.slab_queries;
  const int64_t slots = plan.hopper_objection == nullptr
                            ? 0
                            : plan.slab_items * plan.slots.count *
                                  round_up<int64_t>(plan.slab_queries, plan.slots.tile_queries());
  WorkspaceLayout workspace;
  plan.heads_offset = workspace.reserve({slots, key_bytes});
  plan.weights_offset = workspace.reserve({slots, 4});
  plan.ranks_offset = workspace.reserve({rows, plan.slab_keys, 4});
  plan.candidate_ranks_offset = workspace.reserve({rows, plan.parts, plan.candidate_pitch, 4});
  plan.candidate_keys_offset = workspace.reserve({rows, plan.parts, plan.candidate_pitch, 4});
  if (plan.key_obstacle != nullptr)
    plan.keys_offset = workspace.reserve({plan.slab_items, plan.slab_keys, key_bytes});
  plan.workspace_bytes = workspace.bytes();
}

}  // namespace

GpuPlan plan_for(const Problem& problem, const GpuTarget& target) {
  require_gpu_takes(target, "q", problem.type());
  if (problem.keys > kMostKeys || problem.heads > kMostHeads || problem.features > kMostFeatures) {
    fail(Fault::unsupported, "S is ", problem.keys, ", H is ", problem.heads, " and D is ",
         problem.features, "; the limits on a GPU are ", kMostKeys, ", ", kMostHeads, " and ",
         kMostFeatures);
  }
  GpuPlan plan;
  plan.hopper_objection = hopper_objection(problem, target);
  if (problem.empty()) return plan;
  const int64_t keys = problem.most_visible(problem.queries - 1);
  plan.scores = problem.needs_scores(keys);
  if (!plan.scores) {
    plan.slab_queries = std::min(problem.queries, kMostSlabRows);
    plan.slab_items = kMostSlabRows / plan.slab_queries;
    return plan;
  }
  // Only the reason counts here, since each slab's keys are copied on their own.
  Layout layout = problem.k.layout;
  WorkspaceLayout unused;
  plan.key_obstacle =
      stage_if_needed(layout, {{}, 1, 1, problem.features}, Staging::Direction::in, unused).reason;
  choose_tiles(problem, target.gpu, plan);
  choose_slabs(problem, target.gpu, keys, plan);
  lay_out_workspace(problem, plan);
  return plan;
}

Schedule schedule_for(const Problem& problem, const GpuPlan& plan, const Slab& slab) {
  const int item_tiles = slab.tiles(plan.slots);
  const int tiles = slab.items * item_tiles;
  Schedule schedule{.abreast = item_tiles};
  // Long chains even out tiles of different lengths, but their blocks keep in step less well.
  bool alike = true;
  if (item_tiles <= kMostChainsAbreast) {
    schedule.chain_tiles = static_cast<int>(balanced(slab.items, kMostChainTiles));
  } else if (tiles <= kMostChainTiles) {
    schedule = {.abreast = 1, .chain_tiles = tiles, .in_step = true};
  } else if (int64_t{slab.items} * slab.keys <= plan.cached_keys) {
    schedule.abreast = ceil_div(tiles, kMostChainTiles);
    while (schedule.abreast < plan.resident_blocks && plan.resident_blocks % schedule.abreast != 0)
      ++schedule.abreast;
    schedule.chain_tiles = ceil_div(tiles, schedule.abreast);
  } else {
    alike = !problem.causal || slab.queries < slab.keys / 8;
  }

  const int chains = schedule.chains(tiles);
  const int key_tiles = schedule.chain_tiles * ceil_div(slab.keys, plan.tile_keys);
  const int64_t fewest = ceil_div(chains, plan.resident_blocks);
  // A chain may need far fewer keys than it could, so further waves are only for a card that the
  // first would leave partly idle.
  const bool filled = 10 * (plan.resident_blocks % chains) < plan.resident_blocks;
  const int64_t most = schedule.chain_tiles > 1 && filled ? fewest : fewest + 16;
  int64_t least = INT64_MAX;
  for (int64_t waves = fewest; waves <= most; ++waves) {
    const int shares =
        static_cast<int>(std::min<int64_t>(waves * plan.resident_blocks / chains, key_tiles));
    // Where chains differ in length, the last block to start may be one of the longest.
    const int64_t time =
        (waves + (alike ? 0 : 1)) * (ceil_div(key_tiles, shares) + plan.startup_tiles);
    if (time < least) schedule.shares = shares, least = time;
  }
  return schedule;
}

}  // namespace attentile::selection
