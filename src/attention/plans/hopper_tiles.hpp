// Every Hopper attention kernel that is compiled. The plan takes the first entry of a list that
// fits the problem.
#pragma once

#include <array>

namespace attentile::hopper_tiles {

// One warpgroup's share of the rows that stay in place while others stream past.
inline constexpr int kGroupRows = 64;
inline constexpr int kMostGroups = 4;
inline constexpr int kBiasStages = 2;
inline constexpr int kBiasGradientSide = 128;  // queries and keys
inline constexpr int kHopperSharedBytes = 227 * 1024;

// What a kernel can do to its scores. Every kernel takes sinks and every kind of mask. kScales
// stands for ALiBi and any scale. A kernel that has softcap or dropout alone always applies it.
enum ScoreFeatures {
  kPlain = 0,
  kScales = 1,
  kAddsBias = 2,
  kSoftcap = 4,
  kDropout = 8,
  kSoftcapAndDropout = kSoftcap | kDropout,
  kBiased = kScales | kAddsBias,
  kUnbiased = kScales | kSoftcapAndDropout,
  kGeneral = kBiased | kUnbiased,
};

// For the kernels in which a block keeps a tile of queries and streams keys and values.
struct QueryMajorTiles {
  ScoreFeatures score_features;
  int key_features;
  int value_features;
  int groups;  // consumer warpgroups
  int keys;
  int key_stages;
  int value_stages;
  int work_stages;
  int row_stages = 1;     // with 2, results go out through shared memory
  bool overlaps = false;  // a warpgroup's softmax runs under its own product, with more registers

  constexpr int queries() const { return groups * kGroupRows; }
};

inline constexpr auto kForwardTiles = std::to_array<QueryMajorTiles>({
    {kPlain, 32, 32, 4, 64, 8, 8, 4, 2},  // these two only for calls that fill them
    {kPlain, 64, 64, 4, 64, 8, 8, 4, 2},
    {kPlain, 64, 64, 3, 128, 4, 4, 4, 2},
    {kPlain, 80, 80, 3, 96, 3, 2, 4, 2},
    {kPlain, 96, 96, 3, 96, 3, 2, 4, 2},
    {kPlain, 128, 128, 3, 64, 3, 3, 4, 2},  // only where it should beat the next
    {kPlain, 128, 128, 2, 128, 2, 2, 4, 2, true},
    {kPlain, 192, 128, 2, 96, 2, 2, 4, 2, true},
    {kPlain, 192, 192, 2, 96, 2, 2, 4, 1, true},
    {kPlain, 256, 256, 2, 80, 2, 2, 2},
    {kSoftcap, 64, 64, 4, 64, 8, 8, 4, 2},
    {kSoftcap, 128, 128, 3, 64, 3, 3, 4, 2},
    {kSoftcap, 256, 256, 2, 80, 2, 2, 2},
    {kDropout, 64, 64, 4, 64, 8, 8, 4, 2},
    {kDropout, 128, 128, 3, 64, 3, 3, 4, 2},
    {kGeneral, 64, 64, 3, 64, 4, 4, 4, 2},
    {kGeneral, 128, 128, 3, 64, 2, 2, 4},
    {kUnbiased, 256, 256, 2, 64, 2, 2, 3, 1, true},
});

inline constexpr auto kQueryGradientTiles = std::to_array<QueryMajorTiles>({
    {kPlain, 64, 64, 2, 128, 4, 4, 3},
    {kPlain, 96, 96, 2, 128, 2, 2, 3},
    {kPlain, 128, 128, 2, 128, 3, 2, 2},
    {kPlain, 192, 128, 2, 96, 2, 2, 3},
    {kPlain, 192, 192, 2, 64, 3, 2, 3},
    {kPlain, 256, 256, 2, 64, 2, 1, 2},
    {kGeneral, 64, 64, 2, 64, 4, 4, 3},
    {kGeneral, 128, 128, 2, 64, 3, 2, 3},
    {kUnbiased, 192, 192, 2, 64, 3, 2, 3},
    {kUnbiased, 256, 256, 2, 64, 2, 1, 2},
});

enum Gradients { kDQ = 1, kDK = 2, kDV = 4, kDKV = kDK | kDV, kDQKV = kDQ | kDKV };

// For the backward kernels in which a block keeps a tile of keys and streams queries.
struct KeyMajorTiles {
  ScoreFeatures score_features;
  int features;
  Gradients results;
  int queries;
  int key_stages;
  int query_stages;
  int gradient_stages;
  int value_features = features;
  bool halves_keys = features > 128;  // which only a kernel for dK and dV alone can

  static constexpr int kGroups = 2;

  // Whether the loaders can zero and round dQ's sums. Beside softcap and dropout on 128 queries,
  // that code makes ptxas spill the consumers' registers, which halves their speed.
  constexpr bool has_upkeep() const {
    return results == kDQKV &&
           ((score_features & kSoftcapAndDropout) == 0 || queries <= kGroupRows);
  }

  // One warpgroup has dV and the other dK, of the same keys.
  constexpr bool splits_roles() const { return results == kDKV && halves_keys; }
  constexpr int keys() const { return splits_roles() ? kGroupRows : kGroups * kGroupRows; }
};

inline constexpr auto kKeyMajorTiles = std::to_array<KeyMajorTiles>({
    {kPlain, 64, kDQKV, 128, 2, 2, 2},
    {kPlain, 64, kDKV, 128, 2, 4, 4},
    {kPlain, 80, kDQKV, 64, 2, 2, 2},
    {kPlain, 96, kDQKV, 64, 2, 2, 2},
    {kPlain, 96, kDKV, 64, 2, 4, 3},
    {kPlain, 128, kDQKV, 64, 2, 2, 2},
    {kPlain, 128, kDKV, 64, 2, 4, 3},
    {kPlain, 192, kDKV, 64, 1, 4, 3, 128},
    {kPlain, 192, kDKV, 64, 1, 3, 2},
    {kPlain, 256, kDKV, 64, 1, 2, 2},
    {kUnbiased, 64, kDQKV, 128, 2, 2, 2},
    {kUnbiased, 96, kDQKV, 64, 2, 2, 2},
    {kUnbiased, 128, kDQKV, 64, 2, 2, 2},
    {kGeneral, 64, kDKV, 64, 2, 4, 4},
    {kBiased, 128, kDKV, 64, 1, 3, 2},
    {kGeneral, 128, kDKV, 64, 1, 3, 2},
    {kUnbiased, 192, kDKV, 64, 1, 3, 2},
    {kUnbiased, 256, kDKV, 64, 1, 2, 2},
});

// The panel kernels take what no entry above does. They size their own rings.
inline constexpr int kMostPanelFeatures = 512;
inline constexpr QueryMajorTiles kPanelQueryTiles = {
    kGeneral, kMostPanelFeatures, kMostPanelFeatures, 1, kGroupRows, 1, 1, 1};
inline constexpr KeyMajorTiles kPanelKeyTiles = {
    kGeneral, kMostPanelFeatures, kDKV, kGroupRows, 1, 1, 1};

}  // namespace attentile::hopper_tiles
