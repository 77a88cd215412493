#include "attention/sparse/blocks_plan.hpp"

#include <algorithm>

#include "attention/sparse/blocks_tiles.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

using namespace blocks_tiles;

constexpr int kTileQueries = kGroups * kGroupRows;

// The only block may as well reach past the last token.
int64_t padded_block(int64_t block, int64_t tokens) {
  return block < tokens ? block : round_up<int64_t>(block, kTileQueries);
}

template <typename Tiles>
bool fits(const Tiles& tiles, int key_features, const AttentionProblem& problem) {
  return problem.key_features <= key_features && problem.value_features <= tiles.value_features &&
         (tiles.score_features != kPlain) == (problem.softcap > 0);
}

class Planner {
 public:
  Planner(const SparseAttentionProblem& problem, const GpuInfo& gpu, SparseCommonPlan& common,
          WorkspaceLayout& workspace)
      : sparse_(problem),
        problem_(problem.dense),
        multiprocessors_(gpu.multiprocessors),
        l2_bytes_(gpu.l2_bytes),
        common_(common),
        workspace_(workspace) {
    plan_.pass = problem_.pass;
    plan_.block_queries =
        static_cast<int>(padded_block(problem.lists.block_queries, problem_.queries));
    plan_.block_keys = static_cast<int>(padded_block(problem.lists.block_keys, problem_.keys));
  }

  BlocksPlan forward() {
    plan_query_major(kForwardTiles);
    return plan_;
  }

  BlocksPlan backward() {
    const AttentionLayouts& layouts = problem_.layouts;
    const bool wants_dq = layouts.grad_q.present();
    const bool wants_dkv = layouts.grad_k.present() || layouts.grad_v.present();
    if (wants_dq && wants_dkv && !problem_.deterministic && sums_pay()) plan_key_major(kDQKV);
    if (plan_.key_major) return plan_;
    if (wants_dq) plan_query_major(kQueryGradientTiles);
    if (wants_dkv) plan_key_major(kDKV);
    if (plan_.key_major) plan_.key_major->dense.overlaps_query_gradient = wants_dq;
    return plan_;
  }

 private:
  // dQ's sums cost more than two more products do if the rows are short, as in the dense plan, or
  // if most additions would miss the L2 cache.
  bool sums_pay() const {
    constexpr double kFewestSharers = 3;  // of a tile of queries, among the works that run together
    const int64_t listed = list_positions(sparse_);
    const double stream_bytes =
        work_of(sparse_.group_heads(), problem_.queries,
                problem_.key_bytes() + problem_.key_features * size_of(ElementType::float32));
    return listed >= 4 * problem_.most_features() &&
           (stream_bytes <= work_of(l2_bytes_) ||
            work_of(multiprocessors_, listed) >= kFewestSharers * work_of(problem_.keys));
  }

  bool hides_keys_by_head() const {
    return problem_.query_heads > 1 &&
           (problem_.layouts.key_ranges.head != 0 || problem_.layouts.mask.head != 0);
  }

  int64_t query_tiles(int tile_queries) const {
    const int64_t whole_blocks = problem_.queries / plan_.block_queries;
    return whole_blocks * ceil_div(plan_.block_queries, tile_queries) +
           ceil_div<int64_t>(problem_.queries % plan_.block_queries, tile_queries);
  }

  template <typename List>
  void plan_query_major(const List& list) {
    const int64_t items = common_.dense.items;
    // A small call spreads out, with one consumer at work on each multiprocessor.
    const bool spreads = items * problem_.query_heads * query_tiles(kGroupRows) <= multiprocessors_;
    const int strips = ceil_div(plan_.block_queries, kGroupRows);
    const bool odd = !spreads && strips % kGroups != 0;
    const bool can_pair = sparse_.group_heads() % kGroups == 0 && !hides_keys_by_head();
    // Lone consumers load every key twice as often, which is worth saving a quarter of the work.
    const bool alone = odd && !can_pair && strips < 2 * kGroups;
    const auto found = std::ranges::find_if(list, [&](const QueryMajorTiles& tiles) {
      return fits(tiles, tiles.key_features, problem_) &&
             (tiles.groups > 1 || tiles.key_features <= 64 || alone);
    });
    ChunkListsPlan& lists = plan_.chunk_lists;
    lists.pairs_heads = odd && can_pair && found->groups > 1;
    const int tile_queries =
        spreads || lists.pairs_heads ? kGroupRows : smaller(plan_.block_queries, found->queries());
    const int64_t tiles = query_tiles(tile_queries);
    lists.heads =
        static_cast<int>(hides_keys_by_head() ? problem_.query_heads : sparse_.lists.heads);
    lists.tiles_per_block = ceil_div(plan_.block_queries, tile_queries);
    lists.capacity = static_cast<int>(
        round_up<int64_t>(sparse_.lists.entries * (plan_.block_keys / kChunkKeys), 2));
    lists.works_offset = workspace_.reserve({items, lists.heads, tiles, sizeof(ListedWork)});
    lists.chunks_offset =
        workspace_.reserve({items, lists.heads, tiles, lists.capacity, sizeof(int32_t)});

    const int heads_per_work = lists.pairs_heads ? kGroups : 1;
    plan_.query_major = launch(found - list.begin(), problem_.query_heads / heads_per_work, tiles,
                               problem_.group_heads() / heads_per_work, found->groups);
    plan_.query_major->dense.tile_queries = tile_queries;
  }

  // Some kernel for dK and dV alone always fits.
  void plan_key_major(hopper_tiles::Gradients results) {
    const auto* const found = std::ranges::find_if(kKeyMajorTiles, [&](const KeyTiles& tiles) {
      return tiles.results == results && fits(tiles, tiles.features, problem_) &&
             plan_.block_queries % tiles.queries == 0 && plan_.block_keys % tiles.kept_keys() == 0;
    });
    // A kernel for twice the features would lose more than the separate ones do.
    if (found == kKeyMajorTiles.end() ||
        (results == kDQKV && found->features > round_up<int64_t>(problem_.most_features(), 64)))
      return;
    if (results == kDQKV) {
      reserve_query_sums(problem_, problem_.key_features * size_of(ElementType::float32),
                         common_.dense, workspace_);
    }
    common_.reads_inverse_lists = true;
    split_head_groups(*found);
    plan_.key_major =
        launch(found - kKeyMajorTiles.begin(), common_.dense.head_groups,
               ceil_div<int64_t>(problem_.keys, found->kept_keys()), 1, found->groups);
    // Under a causal mask the runs are too unlike each other for that.
    plan_.rotates_runs =
        results == kDQKV && plan_.key_major->ordered_works > 0 &&
        problem_.band.keys_of(problem_.query_offset, problem_.keys).size() == problem_.keys;
  }

  // Often all queries list the first keys. Even their work should be no more than a
  // multiprocessor's share, unless the others would become too short to pay for their parts of dK
  // and dV.
  void split_head_groups(const KeyTiles& tiles) {
    constexpr double kFewestSteps = 32;
    const int64_t listed = smaller(list_positions(sparse_), problem_.keys);
    const auto fills_card = [&](int64_t groups, int64_t keys) {
      return common_.dense.items * groups * ceil_div<int64_t>(keys, tiles.kept_keys()) >=
             residents_for(tiles.groups) * multiprocessors_;
    };
    const double steps_of_head = static_cast<double>(problem_.queries * listed) /
                                 static_cast<double>(problem_.keys * tiles.queries);
    int64_t& groups = common_.dense.head_groups;
    const int64_t fewest = groups;
    for (int64_t more = 2 * fewest; more <= problem_.query_heads && !fills_card(groups, listed);
         more += fewest) {
      if (problem_.query_heads % more != 0) continue;
      const int64_t heads = problem_.query_heads / more;
      if (fills_card(groups, problem_.keys) &&
          static_cast<double>(heads) * steps_of_head < kFewestSteps)
        return;
      groups = more;
    }
  }

  // Heads that stream the same rows run side by side, and the others one after another, since the
  // L2 cache seldom holds more than one head's.
  BlocksLaunch launch(int64_t tiles, int64_t heads, int64_t tiles_per_head,
                      int64_t heads_per_stream, int groups) {
    BlocksLaunch result;
    HopperLaunch& dense = result.dense;
    dense.tiles = static_cast<int>(tiles);
    dense.schedule = {static_cast<int>(common_.dense.items), static_cast<int>(heads),
                      static_cast<int>(tiles_per_head), static_cast<int>(heads_per_stream)};
    dense.blocks = smaller(dense.schedule.size(), residents_for(groups) * multiprocessors_);
    if (dense.schedule.size() > dense.blocks) {
      result.ordered_works = smaller(dense.schedule.size(), BlocksLaunch::kMostOrderedWorks);
      result.order_offset = workspace_.reserve({result.ordered_works, sizeof(int32_t)});
      result.state_offset = workspace_.reserve({sizeof(OrderState)});
    }
    return result;
  }

  const SparseAttentionProblem& sparse_;
  const AttentionProblem& problem_;
  int multiprocessors_;
  int64_t l2_bytes_;
  SparseCommonPlan& common_;
  WorkspaceLayout& workspace_;
  BlocksPlan plan_;
};

// A multiprocessor is about six times as fast here as in the portable kernels, which use them all.
bool has_few_long_lists(const SparseAttentionProblem& problem, const GpuInfo& gpu) {
  constexpr int64_t kLongList = 2048;
  const AttentionProblem& dense = problem.dense;
  return list_positions(problem) >= kLongList &&
         6 * work_of(dense.batch.count(), dense.query_heads,
                     ceil_div<int64_t>(dense.queries, kGroupRows)) <=
             gpu.multiprocessors;
}

std::string describe(const BlocksLaunch& launch, int queries, const char* heads, int keys,
                     int features) {
  return concatenate("tiles of ", queries, " queries", heads, " x ", keys, " keys x ", features,
                     " features; ", launch.dense.schedule.size(), " work items ",
                     launch.ordered_works > 0 ? "ordered by length for " : "dealt to ",
                     launch.dense.blocks, " blocks\n");
}

}  // namespace

Objection blocks_objection(const SparseAttentionProblem& problem, const GpuTarget& target) {
  const AttentionProblem& dense = problem.dense;
  const ListShape& lists = problem.lists;
  const bool backward = dense.pass == Pass::backward;
  // A tile of queries may start anywhere, but the backward pass keeps records of whole strips.
  if (lists.block_queries < kGroupRows ||
      (backward && padded_block(lists.block_queries, dense.queries) % kGroupRows != 0)) {
    return Objection("a block has ", lists.block_queries, " queries; expected ",
                     backward ? "a multiple of " : "at least ", int64_t{kGroupRows});
  }
  if (lists.block_keys < kChunkKeys ||
      padded_block(lists.block_keys, dense.keys) % kChunkKeys != 0) {
    return Objection("a block has ", lists.block_keys, " keys; expected a multiple of ",
                     int64_t{kChunkKeys});
  }
  if (std::ranges::none_of(kForwardTiles, [&](const QueryMajorTiles& tiles) {
        return fits(tiles, tiles.key_features, dense);
      })) {
    return Objection("there are ", dense.most_features(),
                     " features; the limit is 256, or 128 with a softcap");
  }
  if (!backward && !scale_folds(dense.scale))
    return Objection("scale is ", dense.scale, "; expected 1e-20 to 1e20");
  // A work counts its steps in 32 bits, and every entry may name its keys.
  const double most_steps = static_cast<double>(problem.group_heads() * lists.entries) *
                            static_cast<double>(round_up(dense.queries, lists.block_queries)) /
                            kGroupRows;
  if (backward && most_steps > 0x1p30)
    return Objection("a block of keys may be listed for more than 2^30 tiles of queries");
  if (!backward && target.forced_family != "sm90" && has_few_long_lists(problem, target.gpu))
    return Objection("the lists are few and long, and only the portable kernels split them");
  return objection(Kernel::hopper, dense, target);
}

BlocksPlan plan_blocks(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                       SparseCommonPlan& common, WorkspaceLayout& workspace) {
  Planner planner(problem, gpu, common, workspace);
  return problem.dense.pass == Pass::forward ? planner.forward() : planner.backward();
}

std::string describe(const BlocksPlan& plan) {
  std::string text = "kernel: cuda sm90 (listed blocks)\n";
  if (const auto& launch = plan.query_major) {
    const bool forward = plan.pass == Pass::forward;
    const auto index = static_cast<size_t>(launch->dense.tiles);
    const QueryMajorTiles& tiles =
        forward ? kForwardTiles.at(index) : kQueryGradientTiles.at(index);
    text += forward ? "forward: " : "dQ: ";
    text +=
        describe(*launch, launch->dense.tile_queries,
                 plan.chunk_lists.pairs_heads ? " x 2 heads" : "", tiles.keys, tiles.key_features);
  }
  if (const auto& launch = plan.key_major) {
    const KeyTiles& tiles = kKeyMajorTiles.at(static_cast<size_t>(launch->dense.tiles));
    text += tiles.results == kDQKV ? "dQ (atomic sums), dK, dV: " : "dK, dV: ";
    text += describe(*launch, tiles.queries, "", tiles.kept_keys(), tiles.features);
  }
  return text;
}

}  // namespace attentile
