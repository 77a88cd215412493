#include "attention/sparse/blocks_plan.hpp"

#include <algorithm>

#include "attention/sparse/blocks_tiles.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

using namespace blocks_tiles;

constexpr int kTileQueries = kGroups * kGroupRows;

// The only block may as well reach past the last token.
int64_t padded_block(int64_t block, int64_t tokens) {
  return block < tokens ? block : round_up<int64_t>(block, kTileQueries);
}

class Planner {
 public:
  Planner(const SparseAttentionProblem& problem, const GpuInfo& gpu, SparseCommonPlan& common,
          WorkspaceLayout& workspace)
      : sparse_(problem),
        problem_(problem.dense),
        multiprocessors_(gpu.multiprocessors),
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
    // As in the dense plan: for short rows, dQ's sums cost more than two more products.
    const bool sums_pay = listed_keys() > 4 * problem_.most_features();
    if (wants_dq && wants_dkv && !problem_.deterministic && sums_pay) plan_key_major(kDQKV);
    if (plan_.key_major) return plan_;
    if (wants_dq) plan_query_major(kQueryGradientTiles);
    if (wants_dkv) plan_key_major(kDKV);
    if (plan_.key_major) plan_.key_major->dense.overlaps_query_gradient = wants_dq;
    return plan_;
  }

 private:
  // If no entry is void.
  int64_t listed_keys() const { return sparse_.lists.entries * sparse_.lists.block_keys; }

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
    const auto found = std::ranges::find_if(list, [&](const QueryMajorTiles& tiles) {
      return problem_.key_features <= tiles.key_features &&
             problem_.value_features <= tiles.value_features;
    });
    const int64_t items = common_.dense.items;
    // A small call spreads out, with one warpgroup at work in each block.
    const bool spreads = items * problem_.query_heads * query_tiles(kGroupRows) <= multiprocessors_;
    ChunkListsPlan& lists = plan_.chunk_lists;
    lists.pairs_heads = !spreads && ceil_div(plan_.block_queries, kGroupRows) % kGroups != 0 &&
                        sparse_.group_heads() % kGroups == 0 && !hides_keys_by_head();
    const int tile_queries =
        spreads || lists.pairs_heads ? kGroupRows : smaller(plan_.block_queries, kTileQueries);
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
                               problem_.group_heads() / heads_per_work);
    plan_.query_major->dense.tile_queries = tile_queries;
  }

  // Some kernel for dK and dV alone always fits.
  void plan_key_major(hopper_tiles::Gradients results) {
    const auto* const found = std::ranges::find_if(kKeyMajorTiles, [&](const KeyMajorTiles& tiles) {
      return tiles.results == results && problem_.key_features <= tiles.features &&
             problem_.value_features <= tiles.value_features &&
             plan_.block_queries % tiles.queries == 0 && plan_.block_keys % tiles.keys() == 0;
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
    plan_.key_major = launch(found - kKeyMajorTiles.begin(), common_.dense.head_groups,
                             ceil_div<int64_t>(problem_.keys, found->keys()), 1);
  }

  // Often all queries list the first keys. Even their work should be no more than a
  // multiprocessor's share, unless the others would become too short to pay for their parts of dK
  // and dV.
  void split_head_groups(const KeyMajorTiles& tiles) {
    constexpr double kFewestSteps = 32;
    const int64_t listed = smaller(listed_keys(), problem_.keys);
    const auto fills_card = [&](int64_t groups, int64_t keys) {
      return common_.dense.items * groups * ceil_div<int64_t>(keys, tiles.keys()) >=
             multiprocessors_;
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
                      int64_t heads_per_stream) {
    BlocksLaunch result;
    HopperLaunch& dense = result.dense;
    dense.tiles = static_cast<int>(tiles);
    dense.schedule = {static_cast<int>(common_.dense.items), static_cast<int>(heads),
                      static_cast<int>(tiles_per_head), static_cast<int>(heads_per_stream)};
    dense.blocks = smaller(dense.schedule.size(), multiprocessors_);
    if (dense.schedule.size() > dense.blocks) {
      result.ordered_works = smaller(dense.schedule.size(), BlocksLaunch::kMostOrderedWorks);
      result.order_offset = workspace_.reserve({result.ordered_works, sizeof(int32_t)});
      result.counter_offset = workspace_.reserve({sizeof(int32_t)});
    }
    return result;
  }

  const SparseAttentionProblem& sparse_;
  const AttentionProblem& problem_;
  int multiprocessors_;
  SparseCommonPlan& common_;
  WorkspaceLayout& workspace_;
  BlocksPlan plan_;
};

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
  const KeyLists& lists = problem.lists;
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
  if (const int64_t most = kForwardTiles.back().key_features; dense.most_features() > most)
    return Objection("there are ", dense.most_features(), " features; the limit is ", most);
  if (dense.softcap > 0) return Objection("the call has a softcap");
  if (!backward && !scale_folds(dense.scale))
    return Objection("scale is ", dense.scale, "; expected 1e-20 to 1e20");
  // A work counts its steps in 32 bits, and every entry may name its keys.
  const double most_steps = static_cast<double>(problem.group_heads() * lists.entries) *
                            static_cast<double>(round_up(dense.queries, lists.block_queries)) /
                            kGroupRows;
  if (backward && most_steps > 0x1p30)
    return Objection("a block of keys may be listed for more than 2^30 tiles of queries");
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
    const KeyMajorTiles& tiles = kKeyMajorTiles.at(static_cast<size_t>(launch->dense.tiles));
    text += tiles.results == kDQKV ? "dQ (atomic sums), dK, dV: " : "dK, dV: ";
    text += describe(*launch, tiles.queries, "", tiles.keys(), tiles.features);
  }
  return text;
}

}  // namespace attentile
