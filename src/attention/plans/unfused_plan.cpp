#include "attention/plans/unfused_plan.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace attentile {
namespace {

int64_t count_tiles(const UnfusedTile& tile, int64_t rows, int64_t columns) {
  return ceil_div<int64_t>(rows, tile.rows) * ceil_div<int64_t>(columns, tile.columns);
}

UnfusedProduct plan_product(int64_t rows, int64_t columns, int64_t depth) {
  // Fetching a number takes about as long as this many multiply-adds.
  constexpr int64_t kFetchCost = 24;
  const auto* const best =
      std::ranges::min_element(kUnfusedTiles, {}, [&](const UnfusedTile& tile) {
        return count_tiles(tile, rows, columns) *
               (int64_t{tile.rows} * tile.columns + kFetchCost * (tile.rows + tile.columns));
      });
  return {static_cast<int>(rows), static_cast<int>(columns), static_cast<int>(depth),
          static_cast<int>(best - kUnfusedTiles.begin())};
}

// Long sums are split to fill the card, and very long ones to stay accurate.
UnfusedProduct split(UnfusedProduct product, int64_t matrices, const GpuInfo& gpu) {
  constexpr int64_t kThreadsPerMultiprocessor = 512;
  constexpr int kLeastDepth = 128;
  constexpr int kMostDepth = 8192;
  constexpr int kMostSplits = 32;
  const UnfusedTile& tile = kUnfusedTiles.at(static_cast<size_t>(product.tile));
  const int64_t threads =
      matrices * count_tiles(tile, product.rows, product.columns) * tile.threads;
  const int64_t wanted = kThreadsPerMultiprocessor * gpu.multiprocessors / threads;
  const int useful = smaller(product.depth / kLeastDepth, kMostSplits);
  product.splits = larger(static_cast<int>(smaller<int64_t>(wanted, useful)),
                          ceil_div(product.depth, kMostDepth));
  return product;
}

std::string describe(const char* name, const UnfusedProduct& product) {
  if (product.rows == 0) return {};
  const UnfusedTile& tile = kUnfusedTiles.at(static_cast<size_t>(product.tile));
  return concatenate(name, ": ", product.rows, " x ", product.columns, " in tiles of ", tile.rows,
                     " x ", tile.columns,
                     product.splits > 1 ? concatenate(", ", product.splits, " partial sums") : "",
                     "\n");
}

}  // namespace

bool has_too_many_scores_to_hold(const AttentionProblem& problem) {
  const double rows = static_cast<double>(problem.batch.count()) *
                      static_cast<double>(problem.query_heads) *
                      static_cast<double>(problem.queries);
  return rows * static_cast<double>(problem.keys + kUnfusedWidth) > 0x1p28;
}

// The tiled kernels spend as long on one score as on a tile of them. The limits were measured on an
// H200.
bool unfused_is_faster(const AttentionProblem& problem, const GpuInfo& gpu) {
  constexpr int64_t kTileRows = 64;
  constexpr int64_t kFewKeys = 256;
  const int64_t queries = problem.queries;
  const int64_t keys = problem.keys;
  const int64_t heads = problem.batch.count() * problem.query_heads;
  if (problem.type() != ElementType::float32) {
    return larger(queries, keys) <= 32 && queries * keys <= 256 &&
           heads >= int64_t{4} * gpu.multiprocessors;
  }
  // Only the tiled kernels skip hidden keys, and a tiny call gains from their fewer launches.
  const bool may_skip_most =
      problem.layouts.key_ranges.present() || 2 * (problem.band.left + queries) < keys;
  if (may_skip_most && keys > kFewKeys) return false;
  const int64_t shorter = smaller(queries, keys);
  const int64_t longer = larger(queries, keys);
  if (longer < 512 && heads * ceil_div(longer, kTileRows) < gpu.multiprocessors) return false;

  const bool wide = problem.most_features() > 128;
  if (problem.pass == Pass::forward && wide && queries > kTileRows) return false;
  const bool tiles_waste_more = longer <= kTileRows || wide || problem.most_features() <= 32;
  if (shorter <= (tiles_waste_more ? 32 : 16)) return true;
  if (problem.pass == Pass::forward) return false;
  if (longer <= kTileRows && problem.most_features() <= 32) return true;
  // The tiled kernels compute the scores once more for the bias's gradient.
  if (longer <= 2 * kTileRows && problem.layouts.grad_bias.present()) return true;
  // A tiled kernel gives each tile of keys a single block, however many queries see it.
  const bool leaves_card_idle = keys <= kFewKeys && queries >= 512 &&
                                6 * heads * ceil_div(keys, kTileRows) <= gpu.multiprocessors;
  return leaves_card_idle || (wide && shorter <= kTileRows);
}

UnfusedPlan plan_unfused_attention(const AttentionProblem& problem, int64_t items,
                                   const GpuInfo& gpu, WorkspaceLayout& workspace) {
  UnfusedPlan plan;
  plan.groups = problem.query_heads / problem.group_heads();
  plan.pitch = round_up<int64_t>(problem.keys, kUnfusedWidth);
  const int64_t rows = problem.group_heads() * problem.queries;
  const auto result = [&](const Layout& layout, int64_t own_rows, int64_t columns, int64_t depth) {
    if (!layout.present()) return UnfusedProduct{};
    const UnfusedProduct whole = plan_product(own_rows, columns, depth);
    // Partial results have the result's type, in which 16 bits would lose too much.
    return layout.type == ElementType::float32 ? split(whole, items * plan.groups, gpu) : whole;
  };
  const auto reserve_scores = [&] {
    return workspace.reserve({items, plan.groups, rows, plan.pitch, sizeof(float)});
  };

  const AttentionLayouts& layouts = problem.layouts;
  plan.scores = plan_product(rows, plan.pitch, problem.key_features);
  plan.scores_offset = reserve_scores();
  if (problem.pass == Pass::forward) {
    plan.out = result(layouts.out, rows, problem.value_features, problem.keys);
    return plan;
  }
  plan.grad_weights = plan_product(rows, plan.pitch, problem.value_features);
  plan.bias_terms_offset = plan.gradients_offset = reserve_scores();
  if (layouts.grad_bias.present() && problem.softcap > 0) plan.bias_terms_offset = reserve_scores();
  plan.grad_q = result(layouts.grad_q, rows, problem.key_features, problem.keys);
  plan.grad_k = result(layouts.grad_k, problem.keys, problem.key_features, rows);
  plan.grad_v = result(layouts.grad_v, problem.keys, problem.value_features, rows);
  return plan;
}

std::string describe(const UnfusedPlan& plan) {
  return "kernel: cuda unfused (the scores pass through the workspace)\n" +
         describe("scores", plan.scores) + describe("out", plan.out) + describe("dQ", plan.grad_q) +
         describe("dK", plan.grad_k) + describe("dV", plan.grad_v);
}

}  // namespace attentile
