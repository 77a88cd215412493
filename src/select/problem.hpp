// A valid call that selects keys, as every back end sees it.
#pragma once

#include <cstdint>

#include "base/key_range.hpp"
#include "base/layout.hpp"

namespace attentile::selection {

inline constexpr int64_t kMostKept = 4096;

// A tensor keeps the call's axes even if it lacks one: a row is a query, or in k a key.
struct Operand {
  void* data = nullptr;
  Layout layout;
};

// Any size may be 0. Planning never looks at the pointers.
struct Problem {
  BatchShape batch;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t features = 0;
  int64_t top_k = 0;

  double scale = 1;
  int scale_exponent = 0;  // the floor of its magnitude's base-2 logarithm, unless it is 0
  bool causal = false;
  int64_t query_offset = 0;

  Operand q;
  Operand k;
  Operand weights;
  Operand indices;
  Operand query_offsets;
  Operand key_ranges;

  ATTENTILE_HOST_DEVICE ElementType type() const { return q.layout.type; }
  ATTENTILE_HOST_DEVICE int sign() const { return scale > 0 ? 1 : scale < 0 ? -1 : 0; }
  ATTENTILE_HOST_DEVICE bool empty() const { return batch.count() * queries == 0 || top_k == 0; }

  ATTENTILE_HOST_DEVICE int64_t offset(const Operand& of, int64_t item, int64_t row) const {
    return of.layout.batch_offset(batch, item) + row * of.layout.row;
  }

  // How many keys, from the first on, a query may see, as far as the host knows.
  ATTENTILE_HOST_DEVICE int64_t most_visible(int64_t query) const {
    return query_offsets.layout.present() ? keys : causal_end(query, query_offset);
  }

  // Within [0, keys], and {0, 0} if empty.
  ATTENTILE_HOST_DEVICE Range<int> visible(int64_t item, int64_t query) const {
    return visible_at(offset(query_offsets, item, 0), offset(key_ranges, item, query), query);
  }

  // Otherwise a query with so many visible keys keeps the first of them: all fit, or all are tied.
  ATTENTILE_HOST_DEVICE bool needs_scores(int64_t visible_keys) const {
    return visible_keys > top_k && heads > 0 && features > 0;
  }

  // Those of a query's visible keys whose scores it needs.
  ATTENTILE_HOST_DEVICE Range<int> scored(Range<int> visible_keys) const {
    return needs_scores(visible_keys.size()) ? visible_keys : Range<int>{};
  }

  // As visible(), given the query's places in query_offsets and key_ranges.
  ATTENTILE_HOST_DEVICE Range<int> visible_at(int64_t place, int64_t pair, int64_t query) const {
    Range<int64_t> range{0, keys};
    if (key_ranges.layout.present()) {
      range = {integer_at(key_ranges, pair),
               integer_at(key_ranges, pair + key_ranges.layout.column)};
    }
    const int64_t position =
        query_offsets.layout.present() ? integer_at(query_offsets, place) : query_offset;
    range = range.intersect({0, causal_end(query, position)});
    if (range.empty()) return {};
    return {static_cast<int>(range.begin), static_cast<int>(range.end)};
  }

 private:
  ATTENTILE_HOST_DEVICE int64_t causal_end(int64_t query, int64_t first_position) const {
    const int64_t position = clamped(first_position, -Band::kUnbounded, Band::kUnbounded) + query;
    return causal ? clamped<int64_t>(position + 1, 0, keys) : keys;
  }

  static ATTENTILE_HOST_DEVICE int64_t integer_at(const Operand& of, int64_t index) {
    if (of.layout.type == ElementType::int32) return static_cast<const int32_t*>(of.data)[index];
    return static_cast<const int64_t*>(of.data)[index];
  }
};

}  // namespace attentile::selection
