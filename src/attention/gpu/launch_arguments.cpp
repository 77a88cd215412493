#include "attention/gpu/launch_arguments.hpp"

#include <cmath>
#include <limits>

#include "attention/capabilities.hpp"

namespace attentile::cuda {
namespace {

// A packed [items, heads, rows, columns] array that broadcasts wherever the scanned tensor does.
template <typename T>
Strided<const T> scan_result(const LaunchArguments& args, const ScanPlan& scan, int64_t offset,
                             int64_t rows, int64_t columns) {
  return {args.scratch<const T>(offset),
          {scan.items > 1 ? scan.heads * rows * columns : 0, scan.heads > 1 ? rows * columns : 0,
           scan.rows > 1 ? columns : 0},
          scan.columns > 1 ? 1 : 0};
}

Scan scan_of(const LaunchArguments& args, const std::optional<ScanPlan>& scan) {
  if (!scan) return {};
  return {scan_result<uint8_t>(args, *scan, scan->cells_offset, scan->cell_rows(),
                               scan->cell_columns()),
          scan_result<Range<int>>(args, *scan, scan->bounding_ranges_offset, scan->rows, 1)};
}

float nearest_finite(double value) {
  return static_cast<float>(smaller<double>(value, std::numeric_limits<float>::max()));
}

}  // namespace

Geometry LaunchArguments::geometry() const {
  Geometry result;
  result.band = problem.band;
  result.query_offset = problem.query_offset;
  result.query_offsets = view<const int32_t>(data.query_offsets, problem.layouts.query_offsets);
  result.key_ranges = view<const int32_t>(data.key_ranges, problem.layouts.key_ranges);
  result.mask = scan_of(*this, plan.mask_scan);
  result.bias = scan_of(*this, plan.bias_scan);
  if (const auto& scan = plan.mask_scan; scan && scan->bits_offset) {
    result.mask_bits =
        scan_result<uint32_t>(*this, *scan, *scan->bits_offset, scan->rows, scan->words());
  }
  result.queries = static_cast<int>(problem.queries);
  result.keys = static_cast<int>(problem.keys);
  result.pages = pages;
  if (tile_map != nullptr) result.sequences = tile_map->sequences;
  return result;
}

ScoreModifiers LaunchArguments::modifiers() const {
  Layout numbering;
  int64_t step = 1;
  for (int axis = problem.batch.axes - 1; axis >= 0; --axis) {
    numbering.batch[axis] = step;
    step *= problem.batch.sizes[axis];
  }
  // A cap too small for float32 still caps.
  const double cap =
      problem.softcap > 0 ? larger<double>(problem.softcap, std::numeric_limits<float>::min()) : 0;
  // A product that overflows is capped rightly only if tanh has reached 1 by then.
  const double widest_cap = std::abs(problem.scale) * std::numeric_limits<float>::max() / 16;
  const bool extreme = is_extreme_scale(problem.scale) || (widest_cap != 0 && cap > widest_cap);
  return {.scale =
              extreme ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(problem.scale),
          .softcap = {nearest_finite(cap), cap > 0 ? 1 / nearest_finite(cap) : 0},
          .bias = numbers(data.bias, problem.layouts.bias),
          .alibi_slopes = numbers(data.alibi_slopes, problem.layouts.alibi_slopes),
          .sinks = numbers(data.sinks, problem.layouts.sinks),
          .dropout_seed =
              problem.dropout_p > 0 ? static_cast<const int64_t*>(data.dropout_seed) : nullptr,
          .dropout = Dropout::with_probability(problem.dropout_p),
          .first_item = numbering.batch_offset(outer, index),
          .item_step = numbering.batch[plan.batch_axis],
          .exact_scale = problem.scale,
          .weights_sum_to_one = !problem.layouts.sinks.present() && !problem.partial_rows};
}

}  // namespace attentile::cuda
