// Mask geometry: causal, window and key ranges all leave a query one run of keys.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

// The indices begin <= i < end. It is empty if end <= begin.
template <typename Index>
struct Range {
  Index begin = 0;
  Index end = 0;

  ATTENTILE_HOST_DEVICE bool empty() const { return end <= begin; }
  ATTENTILE_HOST_DEVICE Index size() const { return empty() ? 0 : end - begin; }

  ATTENTILE_HOST_DEVICE bool covers(Index first, Index count) const {
    return begin <= first && first + count <= end;
  }

  ATTENTILE_HOST_DEVICE Range intersect(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }

  // The shortest range that holds both.
  ATTENTILE_HOST_DEVICE Range bounding_range(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {smaller(begin, other.begin), larger(end, other.end)};
  }
};

// A query at position p keeps the keys p - left <= j <= p + right. Causal is right = 0.
struct Band {
  // Validation keeps lengths and offsets within kMaxPosition, so no sum below overflows.
  static constexpr int64_t kMaxPosition = int64_t{1} << 58;
  static constexpr int64_t kUnbounded = int64_t{1} << 61;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;

  ATTENTILE_HOST_DEVICE bool bounded() const { return left < kUnbounded || right < kUnbounded; }

  // Both ends lie in [0, keys], and never fall as the position grows.
  ATTENTILE_HOST_DEVICE Range<int64_t> keys_of(int64_t position, int64_t keys) const {
    return {clamped<int64_t>(position - left, 0, keys),
            clamped<int64_t>(position + right + 1, 0, keys)};
  }

  // The queries that see any of `keys`, which must not be empty.
  ATTENTILE_HOST_DEVICE Range<int64_t> queries_of(Range<int64_t> keys, int64_t query_offset,
                                                  int64_t queries) const {
    return {clamped<int64_t>(keys.begin - right - query_offset, 0, queries),
            clamped<int64_t>(keys.end + left - query_offset, 0, queries)};
  }
};

}  // namespace attentile
