// Brings a caller's query offset and window, which may be any 64-bit numbers, into Band's range.
#pragma once

#include <cstdint>
#include <optional>

#include "base/key_range.hpp"

namespace attentile {

// The sides of a window, as the caller gave them. One that is missing is unbounded.
struct WindowOptions {
  bool causal = false;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

struct PlacedBand {
  int64_t query_offset = 0;
  Band band;
};

// A band and an offset within Band::kMaxPosition that keep the same keys as the given ones. The
// offset changes only if it is out of that range. Fails if a side is negative.
PlacedBand place_band(const WindowOptions& window, int64_t query_offset);

// The same band without the sides that hide no key from any query, so that kernels see, for
// example, a causal call with one query as the plain call that it is.
Band without_idle_sides(const PlacedBand& placed, int64_t queries, int64_t keys);

}  // namespace attentile
