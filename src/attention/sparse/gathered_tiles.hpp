// The tiles of Hopper's kernels whose threads gather their own rows: the key-major ones and the
// query-major ones.
#pragma once

#include <array>

#include "attention/capabilities.hpp"
#include "attention/sparse/quick_cap.hpp"

namespace attentile::gathered_tiles {

inline constexpr int kRows = 64;   // of queries in a tile, and the keys in a narrow one
inline constexpr int kGroups = 2;  // in a block, but for the query-major forward kernel's one
inline constexpr int kMostFeatures = 256;

// The first two have 64 keys, and only the key-major kernel has the third.
struct BackwardTiles {
  int keys;
  int features;
};
inline constexpr std::array<BackwardTiles, 3> kBackwardTiles = {
    {{kRows, 128}, {kRows, kMostFeatures}, {2 * kRows, 128}}};

// The index of the tiles that have 64 keys.
inline int narrow_backward_tiles(const AttentionProblem& problem) {
  return problem.most_features() > kBackwardTiles[0].features ? 1 : 0;
}

inline Objection objection(const AttentionProblem& problem) {
  if (problem.type() == ElementType::float32) return Objection("q is float32");
  if (problem.most_features() > kMostFeatures || problem.key_features == 0 ||
      problem.value_features == 0) {
    return Objection("expected 1 to ", int64_t{kMostFeatures}, " features");
  }
  if (problem.softcap > 0 && !is_quick_cap(static_cast<float>(problem.softcap)))
    return Objection("softcap is ", problem.softcap, "; expected 1 to 256");
  if (problem.pass == Pass::backward && problem.deterministic)
    return Objection("the call is deterministic");
  return {};
}

}  // namespace attentile::gathered_tiles
