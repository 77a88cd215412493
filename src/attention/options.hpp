// The checks that every C struct of softmax attention shares. `Args` is any of those structs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/band.hpp"
#include "attention/problem.hpp"
#include "base/failure.hpp"
#include "base/validation/argument.hpp"

namespace attentile {

// The head count of the keys or the values, which `kind` names.
inline int64_t shared_heads(const Argument& shared, const char* kind, int64_t query_heads) {
  const int64_t heads = shared.size_from_end(2);
  if (query_heads == 0 || (heads > 0 && query_heads % heads == 0)) return heads;
  fail(Fault::invalid_argument, "q has ", query_heads, " heads and ", shared.name(), " has ", heads,
       "; the query heads must be a multiple of the ", kind, " heads");
}

// `axis` counts from the last, and `what` is what it counts.
inline void require_same_size(const Argument& a, const Argument& b, int axis, const char* what) {
  if (a.size_from_end(axis) == b.size_from_end(axis)) return;
  fail(Fault::invalid_argument, a.name(), " has ", a.size_from_end(axis), " ", what, " and ",
       b.name(), " has ", b.size_from_end(axis), "; they must have the same number");
}

// `rows` is [..., Hq, L].
inline void require_key_ranges(const Argument& key_ranges, const Shape& rows) {
  if (key_ranges.present() && key_ranges.size_from_end(0) != 2) {
    fail(Fault::invalid_argument, "key_ranges has shape ", key_ranges.shape(),
         "; expected a last axis of 2, for each query's first key and its end");
  }
  require_broadcasts_to(key_ranges, rows.followed_by({2}));
}

template <typename Args>
void read_scale_and_softcap(const Args& args, AttentionProblem& problem) {
  if (args.has_scale != 0 && !std::isfinite(args.scale)) {
    fail(Fault::invalid_argument, "scale is ", args.scale, "; expected a finite number");
  }
  if (!std::isfinite(args.softcap) || args.softcap < 0) {
    fail(Fault::invalid_argument, "softcap is ", args.softcap,
         "; expected a finite number above 0");
  }
  // With no feature every product is 0, whatever finite number scales it.
  const auto features = static_cast<double>(std::max<int64_t>(problem.key_features, 1));
  problem.scale = args.has_scale != 0 ? args.scale : 1 / std::sqrt(features);
  problem.softcap = args.softcap;
}

// Checks causal, window and the query offset. Where there are query_offsets, the offset is 0.
template <typename Args>
PlacedBand place_attention_band(const Args& args, int64_t default_offset) {
  WindowOptions window{.causal = args.causal != 0, .left = {}, .right = {}};
  if (args.has_window_left != 0) window.left = args.window_left;
  if (args.has_window_right != 0) window.right = args.window_right;

  if (args.query_offsets.dtype != ATTENTILE_ABSENT) {
    if (args.has_query_offset != 0) {
      fail(Fault::invalid_argument, "query_offset is ", args.query_offset,
           " and query_offsets is given too; expected at most one of them");
    }
    return place_band(window, 0);
  }
  const int64_t offset = args.has_query_offset != 0 ? args.query_offset : default_offset;
  const PlacedBand placed = place_band(window, offset);
  if (placed.query_offset != offset && args.alibi_slopes.dtype != ATTENTILE_ABSENT) {
    fail(Fault::invalid_argument, "query_offset is ", offset,
         "; with alibi_slopes, expected -2^58 to 2^58");
  }
  return placed;
}

}  // namespace attentile
