#include "products/hopper_plan.hpp"

#include <algorithm>
#include <span>

#include "base/planning.hpp"
#include "products/parts.hpp"

namespace attentile::products {
namespace {

int tile_columns_of(const Product& product) {
  const bool wide = product.type != ElementType::float32 && product.columns > kTileColumns;
  return wide ? kWideTileColumns : kTileColumns;
}

const char* objection_to(const Product& product, const GpuTarget& target) {
  constexpr int64_t kMostTiles = 1 << 29;
  if (const char* const objection = hopper_ruled_out(target)) return objection;
  if (target.gpu.shared_memory_bytes < kHopperSharedBytes) return "too little shared memory";
  if (product.terms == 0) return "the sums are empty";
  const int64_t tiles = product.items.count * ceil_div<int64_t>(product.rows, kTileRows) *
                        ceil_div<int64_t>(product.columns, tile_columns_of(product));
  if (tiles > kMostTiles) return "too many tiles";
  const bool in_parts = count_parts(product, tiles, target.gpu.multiprocessors) > 1;
  return in_parts ? "the sums are taken in parts" : nullptr;
}

Extent extent_of(const Product& product) {
  Extent extent{static_cast<int>(product.rows), static_cast<int>(product.columns),
                static_cast<int>(product.terms)};
  const auto diagonal = static_cast<int>(product.diagonal);
  if (product.triangle == Triangle::left_upper) extent.lowest_term = diagonal;
  if (product.triangle == Triangle::left_lower) extent.highest_term = diagonal;
  if (product.triangle == Triangle::result_lower) extent.highest_column = diagonal;
  return extent;
}

// Blocks take places back and forth. If two rounds hold whole items, each block gets a long row and
// a short one with no sorting, and an item's rows run together, which is faster. Returns how many
// blocks that takes, or nothing if it would leave too much of the card idle.
std::optional<int> blocks_for_whole_items(const HopperSchedule& schedule, int multiprocessors) {
  constexpr int kPlacesForOneIdle = 16;
  const int item_places = schedule.row_tiles * schedule.runs;
  const int fewest_blocks = item_places % 2 == 0 ? item_places / 2 : item_places;
  const int blocks = multiprocessors - multiprocessors % fewest_blocks;
  if (blocks == 0) return std::nullopt;
  const int64_t places = int64_t{schedule.items} * item_places;
  const int64_t idle =
      ceil_div<int64_t>(places, int64_t{2} * blocks) * 2 * multiprocessors - places;
  return idle * kPlacesForOneIdle <= places ? std::optional(blocks) : std::nullopt;
}

// Uneven rows are sorted within a section, which is the fewest pairs of rounds that whole items
// nearly fill. That is few enough for their right factors to stay in the L2 cache.
void cut_sections(HopperSchedule& schedule, bool sorted, int blocks) {
  constexpr int kPlacesForOneEmpty = 24;
  const int item_places = schedule.row_tiles * schedule.runs;
  schedule.section_places = item_places;
  if (sorted) {
    schedule.section_places = round_up(item_places, 2 * blocks);
    while (schedule.section_places % item_places > schedule.section_places / kPlacesForOneEmpty) {
      schedule.section_places += 2 * blocks;
    }
  }
  schedule.section_items = schedule.section_places / item_places;
  schedule.sections = std::max(schedule.items / schedule.section_items, 1);
  const int before_last = schedule.sections - 1;
  schedule.places = before_last * schedule.section_places +
                    (schedule.items - before_last * schedule.section_items) * item_places;
}

// Such a result pushes the right factor out of the L2 cache unless it is evicted first, and is
// written faster in whole rows. A triangle gains from neither.
bool streams_result(const Product& product, const GpuInfo& gpu) {
  const int64_t elements = product.items.count * product.rows * product.columns;
  return product.triangle == Triangle::none && elements * size_of(product.type) > 6 * gpu.l2_bytes;
}

// A run of a streamed result is short, so that blocks write near each other, but less so where it
// begins with more steps of the left factor.
int count_runs(const HopperSchedule& schedule, int64_t steps, bool streamed, int blocks) {
  constexpr int kFewestRounds = 4;
  constexpr int kStreamedColumns = 512;
  const int column_tiles = ceil_div(schedule.extent.columns, schedule.tile_columns);
  if (!schedule.keeps_left) return column_tiles;
  const int for_balance = ceil_div(kFewestRounds * blocks, schedule.items * schedule.row_tiles);
  const bool longer = steps > 1 && schedule.tile_columns == kWideTileColumns;
  const int run_columns = longer ? 2 * kStreamedColumns : kStreamedColumns;
  const int fewest = streamed ? ceil_div(schedule.extent.columns, run_columns) : 1;
  return std::clamp(for_balance, fewest, column_tiles);
}

// The kernel is compiled for the products that have a score matrix on the left. Its transform
// warps make the copies, so they can do nothing else.
bool threads_copy_left(const Product& product) {
  const Operands<MatrixLayout>& layouts = product.layouts;
  const int64_t step = layouts.left.transposed ? layouts.left.outer : layouts.left.inner;
  return product.type != ElementType::float32 && step == 1 && layouts.right.transposed &&
         layouts.left.map == FeatureMap::none && layouts.right.map == FeatureMap::none;
}

bool writes_unaligned_rows(const Product& product, const BoxMaps& maps) {
  const bool two_panels = tile_columns_of(product) * size_of(product.type) == 2 * kPanelRowBytes;
  return !maps.result && maps.left && two_panels && product.layouts.result.inner == 1 &&
         product.layouts.preimage.map == FeatureMap::none && product.second_scale == 1;
}

HopperSchedule schedule_of(const Product& product, const BoxMaps& maps, bool streamed, int blocks) {
  HopperSchedule schedule;
  schedule.extent = extent_of(product);
  schedule.items = static_cast<int>(product.items.count);
  schedule.summands = static_cast<int>(product.summands.count);
  schedule.tile_columns = tile_columns_of(product);
  schedule.row_tiles = ceil_div(schedule.extent.rows, kTileRows);
  schedule.fills = product.fills;
  schedule.keeps_left = count_steps(product) <= hopper_stages(!maps.left);
  schedule.adjacent_tiles = writes_unaligned_rows(product, maps);
  schedule.runs =
      count_runs(schedule, count_steps(product), streamed && !schedule.adjacent_tiles, blocks);
  return schedule;
}

bool reads_left_once(const Product& product, const HopperSchedule& schedule) {
  const std::span axes(product.items.axes, static_cast<size_t>(product.items.rank));
  return schedule.runs == 1 &&
         std::ranges::none_of(axes, [](const auto& axis) { return axis.strides.left == 0; });
}

}  // namespace

std::optional<HopperKernel> plan_hopper_kernel(const Product& product, const GpuTarget& target,
                                               const char*& objection) {
  objection = objection_to(product, target);
  if (objection != nullptr) return std::nullopt;
  const std::optional<BoxMaps> maps = map_tensors(product);
  if (!maps || !(maps->left || threads_copy_left(product))) {
    objection = "the copy engine cannot follow a factor's strides";
    return std::nullopt;
  }
  const int multiprocessors = target.gpu.multiprocessors;
  const bool streamed = streams_result(product, target.gpu);
  HopperSchedule schedule = schedule_of(product, *maps, streamed, multiprocessors);
  const bool uneven = product.triangle != Triangle::none;
  const auto in_order = uneven ? blocks_for_whole_items(schedule, multiprocessors) : std::nullopt;
  const int blocks = in_order.value_or(multiprocessors);
  cut_sections(schedule, uneven && !in_order, blocks);
  return HopperKernel{schedule, *maps, std::min(schedule.places, blocks),
                      reads_left_once(product, schedule), streamed};
}

}  // namespace attentile::products
