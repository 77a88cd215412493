// A valid call of sparse scores, as every back end sees it.
#pragma once

#include <cstdint>

#include "base/feature_map.hpp"
#include "base/matrix_batch.hpp"

namespace attentile::scores {

inline constexpr int64_t kMostKept = 256;

// One of the result's three tensors.
struct ResultArray {
  void* data = nullptr;
  int64_t stride = 0;

  template <typename T>
  ATTENTILE_HOST_DEVICE T& at(int64_t index) const {
    return static_cast<T*>(data)[index * stride];
  }
};

// Any size may be 0. Planning never looks at the pointers.
struct Problem {
  bool counts = false;  // writes the offsets, and not the entries
  MatrixItems items;    // of the queries
  MatrixItems key_items;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t features = 0;

  bool causal = false;
  FeatureMap feature_map = FeatureMap::none;
  // Their product is the scale. The second is 1 unless the sums' type cannot hold that.
  double scale = 1;
  double second_scale = 1;
  double threshold = 0;  // rounded down to the sums' type
  int64_t top_k = 0;

  MatrixBatch q;
  MatrixBatch k;
  ResultArray row_offsets;
  ResultArray columns;
  ResultArray values;
  int64_t capacity = 0;

  ATTENTILE_HOST_DEVICE ElementType type() const { return q.layout.type; }
  ATTENTILE_HOST_DEVICE int64_t rows() const { return items.count() * queries; }
  ATTENTILE_HOST_DEVICE int64_t key_item(int64_t item) const {
    return item / (items.heads / key_items.heads);
  }

  // What a GPU multiplies. The values of elu + 1 are float32 numbers, whatever its input is.
  ElementType operand_type() const {
    return feature_map == FeatureMap::elu_plus_one ? ElementType::float32 : type();
  }

  // Whether the call needs the scores at all.
  ATTENTILE_HOST_DEVICE bool multiplies() const { return rows() > 0 && (!counts || top_k == 0); }

  // How many keys, from the first on, a query sees.
  ATTENTILE_HOST_DEVICE int64_t visible(int64_t query) const {
    return causal ? clamped<int64_t>(query + 1 + keys - queries, 0, keys) : keys;
  }

  // With top_k, where a row starts. Rows are numbered across the items, up to rows().
  ATTENTILE_HOST_DEVICE int64_t top_k_offset(int64_t row) const {
    if (row == 0 || !causal) return row * smaller(top_k, keys);
    // The entries of rows that see 1, 2, ..., `last` keys.
    const auto staircase = [&](int64_t last) {
      const int64_t rising = clamped<int64_t>(last, 0, top_k);
      return rising * (rising + 1) / 2 + larger<int64_t>(last - top_k, 0) * top_k;
    };
    const int64_t before = staircase(keys - queries);
    return row / queries * (staircase(keys) - before) +
           (staircase(keys - queries + row % queries) - before);
  }
};

// A row collects candidates. When another tile's might not fit, it keeps only its top_k, or with a
// threshold writes them all.
ATTENTILE_HOST_DEVICE constexpr int64_t candidate_capacity(int64_t top_k, int64_t tile_keys) {
  return (top_k > 0 ? 2 * top_k : tile_keys) + tile_keys;
}

// ---- CPU ---------------------------------------------------------------------------------------

inline constexpr int64_t kCpuTileQueries = 96;
inline constexpr int64_t kCpuTileBytes = 128;  // the scores of one query in one tile

// ---- GPU ---------------------------------------------------------------------------------------

inline constexpr int kGpuTileKeys = 64;

// On a multiprocessor, at most. Without wgmma the operands take registers too.
constexpr int gpu_resident_blocks(bool wgmma) { return wgmma ? 4 : 3; }

constexpr int gpu_tile_queries(ElementType type) { return type == ElementType::float32 ? 64 : 128; }

}  // namespace attentile::scores
