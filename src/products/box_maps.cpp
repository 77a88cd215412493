#include "products/box_maps.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "base/strided_copy.hpp"
#include "products/hopper_schedule.hpp"

namespace attentile::products {
namespace {

using Side = int64_t Operands<int64_t>::*;

struct MapAxis {
  int64_t size = 1;
  int64_t stride = kPanelRowBytes;  // any valid one serves an axis of size 1
};

bool copy_engine_takes(const MapAxis& axis, int64_t element_bytes) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  return axis.stride > 0 && axis.stride < kStrideLimit / element_bytes &&
         axis.size <= std::numeric_limits<int>::max();
}

// Merges the axes along which one tensor moves into a head and an item, and rewrites its strides.
bool merge_axes(Side side, StackAxes& items, StackAxes& summands, std::array<MapAxis, 2>& merged) {
  std::array<StackAxes::Axis*, kMaxStackAxes> storage{};
  size_t count = 0;
  for (StackAxes* const stack : {&items, &summands}) {
    for (StackAxes::Axis& axis : std::span(stack->axes, static_cast<size_t>(stack->rank))) {
      if (axis.strides.*side != 0) storage.at(count++) = &axis;
    }
  }
  const std::span moving(storage.data(), count);
  std::ranges::stable_sort(moving, {}, [&](const auto* axis) { return axis->strides.*side; });
  for (StackAxes::Axis* const axis : moving) {
    int64_t& stride = axis->strides.*side;
    auto* const into = std::ranges::find_if(merged, [&](const MapAxis& each) {
      return each.size == 1 || (stride % each.size == 0 && stride / each.size == each.stride);
    });
    if (into == merged.end()) return false;
    if (into->size == 1) into->stride = stride;
    stride = into->size << 32 * (into - merged.begin());
    into->size *= axis->size;
  }
  return true;
}

// The matrices are `outer` by `inner` before the layout transposes them.
std::optional<RowMap> map_tensor(ElementType type, const MatrixLayout& layout, int64_t outer,
                                 int64_t inner, int box_rows, Side side, StackAxes& items,
                                 StackAxes& summands) {
  MapAxis rows = layout.transposed ? MapAxis{inner, layout.inner} : MapAxis{outer, layout.outer};
  if (rows.size == 1) rows = {};
  std::array<MapAxis, 2> stacked;
  if (!layout.vectors || !merge_axes(side, items, summands, stacked)) return std::nullopt;
  const auto& [heads, batch] = stacked;
  for (const MapAxis& axis : {rows, heads, batch}) {
    if (!copy_engine_takes(axis, size_of(type))) return std::nullopt;
  }
  return RowMap(batch.size, heads.size, rows.size, layout.transposed ? outer : inner,
                {.batch = batch.stride, .head = heads.stride, .row = rows.stride}, size_of(type),
                box_rows);
}

}  // namespace

std::optional<BoxMaps> map_tensors(const Product& product) {
  StackAxes items = product.items;
  StackAxes summands = product.summands;
  const int step_terms = terms_in_step(product.type == ElementType::float32 ? 4 : 2);
  const auto map_factor = [&](const MatrixLayout& layout, int64_t outer, Side side) {
    const int box_rows = layout.transposed ? step_terms : kBandSize;
    return map_tensor(product.type, layout, outer, product.terms, box_rows, side, items, summands);
  };
  const auto left = map_factor(product.layouts.left, product.rows, &Operands<int64_t>::left);
  const auto right = map_factor(product.layouts.right, product.columns, &Operands<int64_t>::right);
  if (!right) return std::nullopt;
  std::optional<RowMap> result;
  // A store ends on a whole vector, even past the end of a row.
  const bool whole_vectors = product.columns * size_of(product.type) % kVectorBytes == 0;
  if (whole_vectors && product.layouts.preimage.map == FeatureMap::none &&
      product.second_scale == 1) {
    result = map_tensor(product.type, product.layouts.result, product.rows, product.columns,
                        kStoredRows, &Operands<int64_t>::result, items, summands);
  }
  return BoxMaps{left, *right, result, items, summands};
}

}  // namespace attentile::products
