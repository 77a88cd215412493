#include "attention/plans/prefill_plan.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/capabilities.hpp"
#include "attention/plans/prefill_tiles.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"
#include "base/strided_copy.hpp"

namespace attentile {
namespace {

using namespace cuda::prefill;

// The unit is the strides' greatest common divisor, so any tensor of up to 64 GiB has one, and with
// rows of 256 bytes any of up to 1 TiB. It is 0 if there is none.
RowUnits row_units(const Layout& layout, int64_t outer, int64_t heads, int64_t rows) {
  const auto bytes = [&](int64_t stride, int64_t size) {
    return size > 1 ? stride * size_of(layout.type) : 0;
  };
  const RowStrides strides{bytes(layout.batch[0], outer), bytes(layout.head, heads),
                           bytes(layout.row, rows)};
  int64_t unit = larger<int64_t>(std::gcd(std::gcd(strides.batch, strides.head), strides.row), 1);
  if (unit > UINT32_MAX) unit = std::gcd(unit, int64_t{1} << 31);
  const int64_t last =
      strides.batch * (outer - 1) + strides.head * (heads - 1) + strides.row * (rows - 1);
  if ((strides.batch | strides.head | strides.row) < 0 || last / unit > UINT32_MAX) return {};
  const auto in_units = [&](int64_t stride) { return static_cast<uint32_t>(stride / unit); };
  return {static_cast<uint32_t>(unit), in_units(strides.batch), in_units(strides.head),
          in_units(strides.row)};
}

// Those of q, k and v.
std::array<RowUnits, 3> row_units(const AttentionProblem& problem) {
  const bool paged = problem.key_source == KeySource::pages;
  const int64_t items = problem.batch.count();
  const int64_t outer = paged ? problem.pages : items;
  const int64_t rows = paged ? problem.page_size : problem.keys;
  return {row_units(problem.layouts.q, items, problem.query_heads, problem.queries),
          row_units(problem.layouts.k, outer, problem.key_heads, rows),
          row_units(problem.layouts.v, outer, problem.value_heads, rows)};
}

// Returns the features of a tile.
int choose_tiles(const AttentionProblem& problem, const GpuInfo& gpu, PrefillPlan& plan) {
  const auto first_fit = [&](const auto& list, auto features) -> const auto& {
    const auto found = std::ranges::find_if(
        list, [&](const auto& tiles) { return problem.most_features() <= tiles.*features; });
    plan.tiles = static_cast<int>(found - list.begin());
    return *found;
  };
  Tiling& tiling = plan.tiling;
  if (plan.hopper) {
    const auto& tiles =
        first_fit(prefill_tiles::kHopper, &hopper_tiles::QueryMajorTiles::key_features);
    tiling.tile_rows = Divisor(tiles.queries());
    tiling.tile_keys = Divisor(tiles.keys);
    tiling.blocks = gpu.multiprocessors;
    return tiles.key_features;
  }
  const auto& tiles = first_fit(prefill_tiles::kPortable, &PortableTiles::features);
  tiling.tile_rows = Divisor(tiles.kept);
  tiling.tile_keys = Divisor(tiles.passing);
  tiling.blocks = gpu.multiprocessors * (2 * tiles.tile_bytes() < gpu.shared_memory_bytes ? 2 : 1);
  return tiles.features;
}

// The numbers are picoseconds on one of an H200's multiprocessors, for each feature of a key and
// its value. They err towards more room for decoding, whose blocks cannot take up a shortfall.
float decoded_key_cost(const AttentionProblem& problem, const Tiling& tiling, int tile_features) {
  const bool float8 = problem.layouts.k.type == ElementType::float8;
  const double decoding = float8 ? 30 : 48;
  const double row = float8 ? 0.48 : 0.37;
  const double step = row * tiling.tile_rows.value() * tiling.tile_keys.value() * 2 * tile_features;
  return static_cast<float>(
      decoding * static_cast<double>(problem.key_features + problem.value_features) / step);
}

}  // namespace

bool prefill_takes(const AttentionProblem& problem, const GpuTarget& target) {
  const AttentionLayouts& layouts = problem.layouts;
  const auto in_vectors = [](const Layout& layout, int64_t features) {
    const int64_t steps = features | layout.batch[0] | layout.head | layout.row;
    return layout.column == 1 && layout.alignment >= kVectorBytes && features > 0 &&
           steps * size_of(layout.type) % kVectorBytes == 0;
  };
  return problem.has_rows() && problem.keys > 0 &&
         2 * problem.batch.count() < 1 << Tiling::kEntryBits &&
         (problem.key_source == KeySource::cache ||
          (problem.pages > 0 && problem.pages <= INT32_MAX)) &&
         !objection(Kernel::prefill, problem, target) &&
         in_vectors(layouts.q, problem.key_features) &&
         in_vectors(layouts.k, problem.key_features) &&
         in_vectors(layouts.v, problem.value_features) &&
         in_vectors(layouts.out, problem.value_features) &&
         std::ranges::all_of(row_units(problem), &RowUnits::unit);
}

PrefillPlan plan_prefill(const AttentionProblem& problem, const GpuTarget& target, int most_decoded,
                         WorkspaceLayout& workspace) {
  const GpuInfo& gpu = target.gpu;
  PrefillPlan plan;
  plan.hopper = hopper_ruled_out(target) == nullptr;
  const auto [q, k, v] = row_units(problem);
  plan.q = q;
  plan.k = k;
  plan.v = v;
  Tiling& tiling = plan.tiling;
  const int tile_features = choose_tiles(problem, gpu, plan);
  tiling.group_heads = static_cast<int>(problem.group_heads());
  tiling.groups = static_cast<int>(problem.query_heads) / tiling.group_heads;
  tiling.most_decoded = most_decoded;
  // Each half of the L2 cache keeps its own copy of what is streamed, and results pass through.
  tiling.keys_in_cache = static_cast<int>(gpu.l2_bytes / 4 / problem.key_bytes());
  if (plan.hopper && most_decoded > 0)
    tiling.decoded_key_cost = decoded_key_cost(problem, tiling, tile_features);

  const int64_t items = problem.batch.count();
  const int64_t tokens =
      problem.queries * (problem.query_layout == QueryLayout::packed ? 1 : items);
  const int64_t sequences = smaller(items, tokens / (most_decoded + 1));
  const int64_t tiles =
      tiling.groups * ((tokens * tiling.group_heads + sequences * (tiling.tile_rows.value() - 1)) /
                       tiling.tile_rows.value());
  const int64_t most_parts = smaller<int64_t>(
      (problem.keys / tiling.tile_keys.value() + 1) / Tiling::kLeastPartSteps, Tiling::kMostParts);
  // Whether a tile is split depends on the rest of the batch.
  tiling.splits = !problem.batch_invariant && most_parts > 1 &&
                  Tiling::kSlotsPerBlock * tiling.blocks < 1 << Tiling::kSlotBits;
  const int64_t split_works =
      tiling.splits ? smaller(tiles * most_parts, int64_t{Tiling::kSlotsPerBlock} * tiling.blocks)
                    : 0;
  const int64_t works = tiles + split_works;
  plan.blocks = plan.hopper ? smaller<int64_t>(works, tiling.blocks) : works;
  plan.finishing_blocks =
      smaller(works, int64_t{PrefillPlan::kFinishingBlocksPerMultiprocessor} * gpu.multiprocessors);

  plan.totals_offset = workspace.reserve({sizeof(ListTotals)});
  plan.entries_offset = workspace.reserve({2 * sequences, sizeof(ListedTiles)});
  plan.part_results_offset = workspace.reserve(
      {split_works, tiling.tile_rows.value(), problem.value_features, size_of(problem.type())});
  plan.part_statistics_offset =
      workspace.reserve({split_works, tiling.tile_rows.value(), 2, sizeof(float)});
  return plan;
}

std::string describe(const PrefillPlan& plan) {
  const Tiling& tiling = plan.tiling;
  return concatenate("kernel: cuda ", plan.hopper ? "sm90" : "sm80",
                     " prefill\ntiles: ", tiling.tile_rows.value(), " rows x ",
                     tiling.tile_keys.value(), " keys, with ", tiling.group_heads,
                     " heads in the rows; keys are ",
                     tiling.splits ? "split where that evens out the work\n" : "never split\n");
}

}  // namespace attentile
