#include "attention/plans/hopper_plan.hpp"

#include <algorithm>
#include <cmath>

#include "attention/capabilities.hpp"
#include "attention/plans/hopper_schedule.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

using namespace hopper_tiles;

int score_features_needed(const AttentionProblem& problem) {
  const bool folds = problem.pass == Pass::backward || scale_folds(problem.scale);
  return (!folds || problem.layouts.alibi_slopes.present() ? kScales : 0) |
         (problem.layouts.bias.present() ? kAddsBias : 0) | (problem.softcap > 0 ? kSoftcap : 0) |
         (problem.dropout_p > 0 ? kDropout : 0);
}

// Whether whole rows would overfill the registers, or with a bias the shared memory.
bool needs_panels(const AttentionProblem& problem) {
  return problem.most_features() > (problem.layouts.bias.present() ? 128 : 256);
}

struct Workload {
  int64_t heads;  // of one batch item
  int64_t tiles_per_head;
  int64_t heads_per_stream;  // neighbouring heads that stream the same data
  int64_t stream_bytes;
  // Even without a mask: one of each head's tiles leaves warpgroups idle, or the groups take no
  // turns, which makes a block's pace less even.
  bool times_vary = false;
};

class Planner {
 public:
  Planner(const AttentionProblem& problem, const GpuInfo& gpu, CommonGpuPlan& common,
          WorkspaceLayout& workspace)
      : problem_(problem),
        gpu_(gpu),
        common_(common),
        workspace_(workspace),
        needed_(score_features_needed(problem)) {}

  HopperAttentionPlan forward() {
    HopperAttentionPlan plan;
    plan.forward = query_major(kForwardTiles);
    return plan;
  }

  HopperAttentionPlan backward() {
    const bool wants_dq = problem_.layouts.grad_q.present();
    const bool wants_dk = problem_.layouts.grad_k.present();
    const bool wants_dv = problem_.layouts.grad_v.present();
    HopperAttentionPlan plan;
    plan.bias_gradient = bias_gradient();
    if (wants_dq && (wants_dk || wants_dv) && !problem_.deterministic && sums_pay()) {
      plan.key_major[0] = key_major(kDQKV);
      if (plan.key_major[0]) {
        plan.key_major[0]->upkeep = sum_upkeep(*plan.key_major[0]);
        return plan;
      }
    }
    if (wants_dq) plan.query_gradient = query_major(kQueryGradientTiles);
    if (wants_dk || wants_dv) plan.key_major[0] = key_major(kDKV);
    return plan;
  }

  HopperAttentionPlan in_panels() {
    const AttentionOperands<Layout>& layouts = problem_.layouts;
    HopperAttentionPlan plan;
    plan.in_panels = true;
    if (problem_.pass == Pass::forward) {
      plan.forward = query_tiles(0, kGroupRows);
      return plan;
    }
    if (layouts.grad_q.present()) plan.query_gradient = query_tiles(0, kGroupRows);
    if (layouts.grad_k.present()) plan.key_major[0] = launch(0, key_workload(kGroupRows, 0));
    if (layouts.grad_v.present()) plan.key_major[1] = launch(0, key_workload(kGroupRows, 0));
    return plan;
  }

  HopperLaunch query_tiles(size_t index, int queries) {
    HopperLaunch result =
        launch(index, {.heads = problem_.query_heads,
                       .tiles_per_head = count_tiles(problem_, problem_.queries, queries),
                       .heads_per_stream = problem_.group_heads(),
                       .stream_bytes = problem_.keys * problem_.key_bytes()});
    result.tile_queries = queries;
    return result;
  }

 private:
  // As far as the band tells.
  int64_t keys_seen_by(int64_t query) const {
    return problem_.band.keys_of(problem_.query_offset + query, problem_.keys).size();
  }

  int64_t typical_keys() const { return keys_seen_by(problem_.queries / 2); }

  // One warp keeps up only if there are many steps for each block of sums, and it has time only in
  // works of several steps. Ranges and masks may leave far fewer than the band does.
  std::optional<SumUpkeepPlan> sum_upkeep(const HopperLaunch& launch) {
    constexpr int kFewestSteps = 8;
    const TileSchedule& schedule = launch.schedule;
    const KeyMajorTiles& tiles = kKeyMajorTiles.at(static_cast<size_t>(launch.tiles));
    if (!tiles.has_upkeep()) return {};
    const int fewest_tokens = kFewestSteps * tiles.queries;
    const int streams = schedule.batch_items * schedule.heads_per_item;
    const int streams_ahead =
        schedule.heads_per_section + ceil_div(gpu_.multiprocessors, schedule.tiles_per_head);
    if (streams <= streams_ahead || smaller(typical_keys(), problem_.queries) < fewest_tokens ||
        problem_.packed_sequences > 0 || problem_.layouts.key_ranges.present() ||
        problem_.layouts.query_offsets.present() || problem_.layouts.mask.present()) {
      return {};
    }
    SumUpkeepPlan plan;
    plan.stream_blocks =
        static_cast<int>(problem_.query_heads / common_.head_groups * common_.blocks_per_head);
    plan.blocks_ahead = streams_ahead * plan.stream_blocks;
    plan.tallies_offset = workspace_.reserve({streams, plan.stream_blocks, sizeof(SumTally)});
    plan.counter_offset = common_.counters_offset + counters_used_++ * int64_t{sizeof(int32_t)};
    return plan;
  }

  // Summing dQ in the key-major kernel saves two products of seven, but zeroing and converting the
  // sums costs as much as that when a query sees only a few hundred keys.
  bool sums_pay() const {
    if (problem_.packed_sequences > 0) return has_room_for_query_sums(problem_);
    return problem_.layouts.query_offsets.present() ||
           typical_keys() > 4 * problem_.most_features();
  }

  // The portable kernel takes sums over queries, or over several launches.
  std::optional<HopperBiasGradientLaunch> bias_gradient() const {
    const Layout& gradient = problem_.layouts.grad_bias;
    if (!gradient.present() || gradient.row == 0 || gradient.column == 0 ||
        problem_.batch.count() != common_.items || problem_.softcap > 0 ||
        problem_.layouts.alibi_slopes.present()) {
      return {};
    }
    HopperBiasGradientLaunch launch;
    (gradient.batch[common_.batch_axis] != 0 ? launch.owned : launch.summed).items =
        static_cast<int>(common_.items);
    (gradient.head != 0 ? launch.owned : launch.summed).heads =
        static_cast<int>(problem_.query_heads);
    launch.owned.queries = ceil_div(static_cast<int>(problem_.queries), kBiasGradientSide);
    launch.owned.keys = ceil_div(static_cast<int>(problem_.keys), kBiasGradientSide);
    constexpr int64_t kLeastTerms = 4;
    launch.parts = static_cast<int>(
        clamped<int64_t>(launch.summed.count() / kLeastTerms, 1,
                         larger<int64_t>(gpu_.multiprocessors / launch.owned.count(), 1)));
    launch.owned.heads *= launch.parts;
    launch.blocks = static_cast<int>(smaller<int64_t>(launch.owned.count(), gpu_.multiprocessors));
    return launch;
  }

  // The list's size if there is none.
  template <typename List, typename Fits>
  size_t first_fit(const List& list, Fits fits) const {
    const auto found = std::ranges::find_if(list, [&](const auto& tiles) {
      return (tiles.score_features & needed_) == needed_ && fits(tiles);
    });
    return static_cast<size_t>(found - list.begin());
  }

  template <typename List>
  HopperLaunch query_major(const List& list) {
    const size_t index = first_fit(list, [&](const QueryMajorTiles& tiles) {
      return problem_.key_features <= tiles.key_features &&
             problem_.value_features <= tiles.value_features &&
             follows_tile_map(problem_, tiles.queries()) && pays(tiles);
    });
    const int queries = tile_queries(list.at(index));
    const bool has_light_tile = problem_.pass == Pass::forward && problem_.queries > queries &&
                                round_up<int64_t>(problem_.queries, kGroupRows) % queries != 0;
    HopperLaunch result =
        launch(index, {.heads = problem_.query_heads,
                       .tiles_per_head = count_tiles(problem_, problem_.queries, queries),
                       .heads_per_stream = problem_.group_heads(),
                       .stream_bytes = problem_.keys * problem_.key_bytes(),
                       .times_vary = has_light_tile || queries == kMostGroups * kGroupRows});
    result.tile_queries = queries;
    return result;
  }

  // Some plain kernels come before another for the same features, which takes what they leave.
  bool pays(const QueryMajorTiles& tiles) const {
    if (tiles.score_features != kPlain) return true;
    // The keys in a tile decide the last bits, so these calls get what suits long sequences.
    if (problem_.batch_invariant && problem_.pass == Pass::forward)
      return tiles.groups != 3 || tiles.key_features != 128;
    if (tiles.groups == kMostGroups) return fills_largest_tiles();
    return tiles.groups != 3 || tiles.key_features != 128 || three_groups_pay();
  }

  // At 128 features, three warpgroups with tiles of 64 keys take as long for a score as two with
  // 128. They lose less at the ends of rows, but their longer work items fill the card less evenly.
  bool three_groups_pay() const {
    // Sparse patterns mostly come in blocks of 128 queries, which tiles of 192 would straddle.
    if (problem_.layouts.mask.row != 0 || problem_.layouts.key_ranges.row != 0) return false;
    constexpr int64_t kLongRow = 2048;
    int64_t keys = typical_keys();
    if (problem_.layouts.query_offsets.present()) keys = problem_.keys;
    if (problem_.packed_sequences > 0) keys = problem_.keys / problem_.packed_sequences;
    const auto rounds = [&](int queries) {
      const auto items = static_cast<double>(common_.items * problem_.query_heads *
                                             count_tiles(problem_, problem_.queries, queries));
      const double each = items / gpu_.multiprocessors;
      return has_uneven_tiles(problem_) ? each : std::ceil(each);
    };
    // Beginning and ending a work item takes as long as `extra_keys` do, as measured on an H200.
    const auto time = [&](int queries, int64_t tile_keys, int64_t extra_keys) {
      return rounds(queries) * queries *
             static_cast<double>(round_up(keys, tile_keys) + extra_keys);
    };
    return keys < kLongRow && rounds(2 * kGroupRows) > (has_uneven_tiles(problem_) ? 2 : 1) &&
           time(3 * kGroupRows, 64, 140) < time(2 * kGroupRows, 128, 300);
  }

  // Four warpgroups have short steps, which pay only if all four are at work and no block is idle.
  bool fills_largest_tiles() const {
    const int64_t smaller_tiles = common_.items * problem_.query_heads *
                                  count_tiles(problem_, problem_.queries, 3 * kGroupRows);
    return problem_.queries > 2 * kGroupRows &&
           smaller_tiles > (has_uneven_tiles(problem_) ? 2 : 1) * gpu_.multiprocessors;
  }

  // Going forward, a warpgroup without queries costs little, so a small call can spread out.
  int tile_queries(const QueryMajorTiles& tiles) const {
    // A tile's size decides which rows share a warp, and where a window's tiles of keys start.
    if (problem_.pass == Pass::backward || problem_.batch_invariant) return tiles.queries();
    const int64_t heads = common_.items * problem_.query_heads;
    // Under a long causal mask, a block can take a long tile and a short one.
    constexpr int64_t kLongRow = 1024;
    const int64_t longest = keys_seen_by(problem_.queries - 1);
    const bool pairs_up =
        problem_.packed_sequences == 0 && longest >= kLongRow && 3 * typical_keys() <= 2 * longest;
    const int64_t most_items = int64_t{pairs_up ? 2 : 1} * gpu_.multiprocessors;
    int queries = kGroupRows;
    while (queries < tiles.queries() &&
           heads * count_tiles(problem_, problem_.queries, queries) > most_items) {
      queries += kGroupRows;
    }
    return queries;
  }

  std::optional<HopperLaunch> key_major(Gradients results) {
    const size_t index = first_fit(kKeyMajorTiles, [&](const KeyMajorTiles& tiles) {
      return problem_.key_features <= tiles.features &&
             problem_.value_features <= tiles.value_features && tiles.results == results &&
             follows_tile_map(problem_, tiles.keys()) && follows_tile_map(problem_, tiles.queries);
    });
    if (index == kKeyMajorTiles.size()) return {};
    int64_t sum_bytes = 0;
    if (results == kDQKV) {
      sum_bytes = problem_.key_features * size_of(ElementType::float32);
      reserve_query_sums(problem_, sum_bytes, common_, workspace_);
    }
    return launch(index, key_workload(kKeyMajorTiles[index].keys(), sum_bytes));
  }

  Workload key_workload(int tile_keys, int64_t sum_bytes) const {
    return {.heads = common_.head_groups,
            .tiles_per_head = count_tiles(problem_, problem_.keys, tile_keys),
            .heads_per_stream = 1,
            .stream_bytes = problem_.query_heads / common_.head_groups * problem_.queries *
                            (problem_.key_bytes() + sum_bytes)};
  }

  HopperLaunch launch(size_t tiles, const Workload& work) {
    const AttentionOperands<Layout>& layouts = problem_.layouts;
    const bool uneven = has_uneven_tiles(problem_);
    const int64_t heads = common_.items * work.heads;
    // Each half of the L2 cache keeps its own copy of what is streamed, and results pass through.
    const int64_t streams_in_cache =
        larger<int64_t>(gpu_.l2_bytes / 4 / larger<int64_t>(work.stream_bytes, 1), 1);
    const bool items_share_bias = layouts.bias.present() && layouts.bias.row != 0 &&
                                  layouts.bias.head != 0 &&
                                  layouts.bias.batch[common_.batch_axis] == 0 && common_.items > 1;
    int64_t section = uneven ? streams_in_cache * work.heads_per_stream : work.heads_per_stream;
    // With only a few tiles for each block, an even end matters more than the cache does.
    const int64_t blocks = gpu_.multiprocessors;
    if (uneven && heads * work.tiles_per_head < 6 * blocks)
      section = larger(section, ceil_div(2 * blocks, work.tiles_per_head));
    // Backward tiles are long, so the last section's longest must start a round before the end.
    if (uneven && problem_.pass == Pass::backward)
      section = larger(section, ceil_div(3 * blocks / 2, work.tiles_per_head));
    if (items_share_bias) section = smaller(common_.items, 2 * streams_in_cache);

    HopperLaunch result;
    result.tiles = static_cast<int>(tiles);
    result.schedule = {static_cast<int>(common_.items), static_cast<int>(work.heads),
                       static_cast<int>(work.tiles_per_head),
                       static_cast<int>(smaller(section, heads)), items_share_bias};
    result.blocks = smaller(result.schedule.size(), gpu_.multiprocessors);
    // Zeroing a counter is one more step in the stream. Equal tiles do as well without one, and so
    // do tiles whose lengths fall steadily from the first to the last.
    const bool falls_steadily = section >= heads && !layouts.key_ranges.present() &&
                                !layouts.query_offsets.present() && !layouts.mask.present() &&
                                !layouts.bias.present() && problem_.packed_sequences == 0;
    if ((uneven || work.times_vary) && !falls_steadily && result.schedule.size() > result.blocks) {
      result.counter_offset =
          problem_.pass == Pass::forward
              ? workspace_.reserve({sizeof(int32_t)})
              : common_.counters_offset + counters_used_++ * int64_t{sizeof(int32_t)};
    }
    return result;
  }

  const AttentionProblem& problem_;
  const GpuInfo& gpu_;
  CommonGpuPlan& common_;
  WorkspaceLayout& workspace_;
  int needed_;
  int counters_used_ = 0;
};

const char* name_of_tier(ScoreFeatures score_features) {
  if (score_features == kPlain) return "plain";
  if (score_features == kSoftcap) return "softcap";
  return score_features == kDropout ? "dropout" : "general (slower)";
}

std::string describe_schedule(const HopperLaunch& launch) {
  return concatenate(launch.schedule.size(), " work items ",
                     launch.counter_offset ? "handed by a counter" : "dealt", " to ", launch.blocks,
                     " blocks");
}

std::string describe(const HopperLaunch& launch, ScoreFeatures score_features, int queries,
                     int keys, int features) {
  return concatenate(name_of_tier(score_features), " tier, tiles of ", queries, " queries x ", keys,
                     " keys x ", features, " features; ", describe_schedule(launch), "\n");
}

std::string describe_panels(const char* result, const std::optional<HopperLaunch>& launch) {
  if (!launch) return {};
  return concatenate(result, ": in panels, tiles of ", kGroupRows, " queries x ", kGroupRows,
                     " keys; ", describe_schedule(*launch), "\n");
}

template <typename List>
std::string describe_query_major(const HopperLaunch& launch, const List& list) {
  const QueryMajorTiles& tiles = list.at(static_cast<size_t>(launch.tiles));
  return describe(launch, tiles.score_features, launch.tile_queries, tiles.keys,
                  tiles.key_features);
}

std::string describe_key_major(const HopperLaunch& launch) {
  const KeyMajorTiles& tiles = kKeyMajorTiles.at(static_cast<size_t>(launch.tiles));
  std::string results;
  if ((tiles.results & kDQ) != 0)
    results +=
        launch.upkeep ? ", dQ (atomic sums, zeroed and rounded on the way)" : ", dQ (atomic sums)";
  if ((tiles.results & kDK) != 0) results += ", dK";
  if ((tiles.results & kDV) != 0) results += ", dV";
  return results.substr(2) + ": " +
         describe(launch, tiles.score_features, tiles.queries, tiles.keys(), tiles.features);
}

}  // namespace

HopperAttentionPlan plan_hopper_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                                          CommonGpuPlan& common, WorkspaceLayout& workspace) {
  Planner planner(problem, gpu, common, workspace);
  HopperAttentionPlan plan = needs_panels(problem)           ? planner.in_panels()
                             : problem.pass == Pass::forward ? planner.forward()
                                                             : planner.backward();
  if (plan.query_gradient && plan.key_major[0]) plan.key_major[0]->overlaps_query_gradient = true;
  return plan;
}

HopperLaunch schedule_query_tiles(const AttentionProblem& problem, const GpuInfo& gpu,
                                  CommonGpuPlan& common, WorkspaceLayout& workspace, size_t index,
                                  int tile_queries) {
  return Planner(problem, gpu, common, workspace).query_tiles(index, tile_queries);
}

std::string describe(const HopperAttentionPlan& plan) {
  std::string text = "kernel: cuda sm90 (TMA and wgmma)\n";
  if (plan.in_panels) {
    return text + describe_panels("forward", plan.forward) +
           describe_panels("dQ", plan.query_gradient) + describe_panels("dK", plan.key_major[0]) +
           describe_panels("dV", plan.key_major[1]);
  }
  if (plan.forward) text += "forward: " + describe_query_major(*plan.forward, kForwardTiles);
  if (plan.query_gradient)
    text += "dQ: " + describe_query_major(*plan.query_gradient, kQueryGradientTiles);
  for (const std::optional<HopperLaunch>& launch : plan.key_major) {
    if (launch) text += describe_key_major(*launch);
  }
  if (const auto& launch = plan.bias_gradient) {
    text += concatenate("dBias: ", launch->owned.count(), " tiles, each a sum of ",
                        ceil_div<int64_t>(launch->summed.count(), launch->parts), " terms\n");
  }
  return text;
}

}  // namespace attentile
