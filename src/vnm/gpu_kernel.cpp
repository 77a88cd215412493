#include "vnm/gpu_kernel.hpp"

#include <algorithm>
#include <limits>

#include "base/failure.hpp"
#include "base/planning.hpp"
#include "base/strided_copy.hpp"

namespace attentile::vnm {
namespace {

constexpr int64_t kLongestMapStride = int64_t{1} << 39;
// Sharing the dense operand saves power, and so time, once a whole card has several waves of tiles.
constexpr int kFewestSharingMultiprocessors = 32;
// An odd column of more tiles than this is worth an idle one, so that they can work in pairs.
constexpr int64_t kMostLoneTiles = 8;

// The most of a tile's rows that have one list of columns.
int rows_with_one_list(const Product& product, int index) {
  const Format& format = product.listed().format;
  int rows = kGpuTiles[index].rows;
  while (format.gathers() && format.v % rows != 0) rows /= 2;
  return rows;
}

int64_t tiles_down(const Product& product, int index) {
  return ceil_div<int64_t>(product.first.format.rows, rows_with_one_list(product, index));
}

int64_t tiles(const Product& product, int index) {
  return product.items.count() * tiles_down(product, index) *
         ceil_div<int64_t>(product.columns, kGpuTiles[index].columns);
}

void take_tile(Product& product, int index) {
  if (tiles(product, index) > std::numeric_limits<int32_t>::max()) {
    fail(Fault::unsupported, "the product has ", tiles(product, index),
         " tiles; the limit is 2^31 - 1");
  }
  product.tile = index;
  product.tile_rows = rows_with_one_list(product, index);
}

Writes choose_writes(const Product& product) {
  if (has_rows_of(kVectorBytes, product.other.layout, product.columns)) return Writes::along;
  const Layout across = product.other.transposed().layout;
  const bool down = has_rows_of(kVectorBytes, across, product.first.format.rows);
  return down ? Writes::down : Writes::elements;
}

}  // namespace

bool has_rows_of(int64_t bytes, const Layout& layout, int64_t columns) {
  const auto whole = [&](int64_t elements) { return elements * size_of(layout.type) % bytes == 0; };
  return layout.column == 1 && layout.alignment >= bytes && whole(columns) && whole(layout.row) &&
         whole(layout.head) && std::ranges::all_of(layout.batch, whole);
}

bool has_map(const Layout& layout, int64_t rows, int64_t columns) {
  const auto fits = [](int64_t stride) { return stride >= 0 && stride < kLongestMapStride; };
  return rows > 0 && columns > 0 && fits(layout.row) && fits(layout.head) &&
         std::ranges::all_of(layout.batch, fits);
}

const char* hopper_objection(const GpuTarget& target, ElementType type) {
  if (const char* const objection = hopper_ruled_out(target)) return objection;
  if (type == ElementType::float32) return "sparse tensor cores lack float32's accuracy";
  return nullptr;
}

// Takes the tile whose waves end soonest.
void fit_to_hopper(Product& product, const GpuInfo& gpu) {
  const Operand& first = product.first;
  const Format& format = first.format;
  product.values_by_words |= !has_map(first.values.layout, format.rows, format.kept());
  product.positions_by_words =
      first.sparse() && !has_rows_of(kVectorBytes, first.positions.layout, format.words());
  product.writes = choose_writes(product);
  product.multiprocessors = gpu.multiprocessors;

  const auto time = [&](int index) {
    return ceil_div<int64_t>(tiles(product, index), gpu.multiprocessors) * kGpuTiles[index].cost;
  };
  int best = product.values_by_words || product.positions_by_words ? kFirstTileForWords : 0;
  for (int index = best + 1; index < kFirstPortableTile; ++index) {
    if (time(index) < time(best)) best = index;
  }
  take_tile(product, best);

  product.read_once = tiles(product, best) <= gpu.multiprocessors;
  const int64_t down = tiles_down(product, best);
  if (!gathers(product.dense_load) && gpu.multiprocessors >= kFewestSharingMultiprocessors &&
      tiles(product, best) > gpu.multiprocessors && (down % 2 == 0 || down > kMostLoneTiles)) {
    product.sharers = 2;
  }
}

// Takes the largest tile that has one list of columns, is half full, and leaves half the card busy.
void fit_to_portable(Product& product, const GpuInfo& gpu) {
  if (product.dense.layout.type == ElementType::float32) return take_tile(product, kFloat32Tile);
  const auto suits = [&](int index) {
    const int rows = kGpuTiles[index].rows;
    return rows_with_one_list(product, index) == rows && 2 * product.first.format.rows > rows &&
           2 * tiles(product, index) >= gpu.multiprocessors;
  };
  int index = kFirstPortableTile;
  while (index < kFloat32Tile - 1 && !suits(index)) ++index;
  take_tile(product, index);
}

}  // namespace attentile::vnm
