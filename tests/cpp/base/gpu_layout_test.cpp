// The index arithmetic that GPU kernels rely on, checked without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <vector>

#include "attention/geometry.hpp"
#include "base/staging.hpp"
#include "base/swizzle.hpp"
#include "base/tile_schedule.hpp"

namespace attentile {
namespace {

void expect_each_tile_once(const TileSchedule& schedule, int blocks) {
  std::set<std::tuple<int, int, int>> seen;
  for (int block = 0; block < blocks; ++block) {
    for (int round = 0; dealt_tile(round, block, blocks) < schedule.size(); ++round) {
      const auto [item, head, rank] = schedule.tile(dealt_tile(round, block, blocks));
      ASSERT_TRUE(item >= 0 && item < schedule.batch_items);
      ASSERT_TRUE(head >= 0 && head < schedule.heads_per_item);
      ASSERT_TRUE(rank >= 0 && rank < schedule.tiles_per_head);
      ASSERT_TRUE(seen.emplace(item, head, rank).second);
    }
  }
  EXPECT_EQ(static_cast<int>(seen.size()), schedule.size());
}

TEST(TileSchedule, DealsEachTileOnce) {
  for (const int items : {1, 2, 5}) {
    for (const int heads : {1, 3, 8}) {
      for (const int tiles : {1, 4, 33}) {
        for (const int section : {1, 2, 7, 40}) {
          for (const int blocks : {1, 7, 132}) {
            const int fitting = std::min(section, items * heads);
            expect_each_tile_once({items, heads, tiles, fitting, false}, blocks);
            expect_each_tile_once({items, heads, tiles, fitting, true}, blocks);
          }
        }
      }
    }
  }
}

TEST(TileSchedule, EndsOnAFullSectionWhoseTilesGetShorter) {
  const TileSchedule schedule{1, 11, 6, 4, false};
  for (int index = 0; index < 4 * 6; ++index) {
    const TileSchedule::Tile tile = schedule.tile(schedule.size() - 4 * 6 + index);
    EXPECT_EQ(tile.head, 7 + index % 4);
    EXPECT_EQ(tile.rank, index / 4);
  }
}

TEST(TileSchedule, QueryTilesPartitionTheQueries) {
  for (const int queries : {1, 191, 192, 193, 1024}) {
    int end = queries;
    for (int rank = 0; rank < ceil_div(queries, 192); ++rank) {
      const Range<int> tile = query_tile(rank, 192, queries);
      ASSERT_EQ(tile.end, end);
      ASSERT_TRUE(!tile.empty() && tile.size() <= 192);
      end = tile.begin;
    }
    EXPECT_EQ(end, 0);
  }
}

TEST(Swizzle, IsABijectionThatSpreadsAColumnOverAllBanks) {
  constexpr int kVectors = 32;
  for (const int rows : {64, 80, 128, 192}) {
    std::set<int> offsets;
    for (int vector = 0; vector < kVectors; ++vector) {
      for (int first = 0; first < rows; first += 8) {
        std::set<int> banks;
        for (int row = first; row < first + 8; ++row) {
          offsets.insert(swizzled_offset(rows, row, vector));
          banks.insert(swizzled_offset(rows, row, vector) % 128 / 16);
        }
        ASSERT_EQ(banks.size(), 8U);
      }
    }
    EXPECT_EQ(static_cast<int>(offsets.size()), rows * kVectors);
    EXPECT_EQ(*offsets.begin(), 0);
    EXPECT_EQ(*offsets.rbegin(), (rows * kVectors - 1) * 16);
  }
}

TEST(Band, FindsExactlyTheQueriesThatSeeATileOfKeys) {
  constexpr int64_t kQueries = 19;
  constexpr int64_t kKeys = 23;
  constexpr int64_t kAll = Band::kUnbounded;
  for (const Band band : {Band{}, Band{kAll, 0}, Band{3, 0}, Band{0, 5}, Band{2, kAll}}) {
    for (const int64_t offset : {-30, -4, 0, 4, 40}) {
      for (int64_t first = 0; first < kKeys; first += 4) {
        const Range<int64_t> keys{first, std::min(first + 4, kKeys)};
        const Range<int64_t> found = band.queries_of(keys, offset, kQueries);
        for (int64_t query = 0; query < kQueries; ++query) {
          ASSERT_EQ(found.covers(query, 1),
                    !band.keys_of(query + offset, kKeys).intersect(keys).empty());
        }
      }
    }
  }
}

TEST(Geometry, ATileIsLiveIfBothScansLeaveACellOfIt) {
  constexpr uint8_t kWhole = Scan::kVisible;
  constexpr uint8_t kPartial = Scan::kVisible | Scan::kMatters;
  constexpr uint8_t kHidden = Scan::kMatters;
  const uint8_t mask[] = {kWhole, kHidden, kHidden, kWhole, kPartial, kHidden};
  const uint8_t bias[] = {kWhole, kPartial, kPartial};  // the same for every query
  Geometry geometry;
  geometry.mask.cells = {mask, {0, 0, 3}, 1};
  geometry.bias.cells = {bias, {}, 1};
  EXPECT_EQ(geometry.tile_flags(0, 0, {0, 128}, {0, 64}), kTileLive);
  EXPECT_EQ(geometry.tile_flags(0, 0, {0, 64}, {64, 192}), 0);
  EXPECT_EQ(geometry.tile_flags(0, 0, {63, 65}, {127, 129}), kTileLive | kTileMasked | kTileBiased);
}

// The offsets that a copy's threads visit: the caller's, then the stand-in's.
std::vector<std::pair<int64_t, int64_t>> vectors_of(const StridedCopy& copy) {
  std::vector<std::pair<int64_t, int64_t>> offsets(static_cast<size_t>(copy.vectors()));
  int64_t next = 0;
  for (auto& [caller, packed] : offsets) {
    int64_t index = next++;
    for (int axis = 0; axis < copy.axis_count; ++axis) {
      caller += index % copy.axes[axis].size * copy.axes[axis].caller_stride;
      packed += index % copy.axes[axis].size * copy.axes[axis].packed_stride;
      index /= copy.axes[axis].size;
    }
  }
  return offsets;
}

TEST(Staging, PacksAColumnMajorTensorAndKeepsItsBroadcast) {
  const Layout caller{ElementType::bfloat16, 16, {0}, 5 * 20, 1, 5};
  Layout packed = caller;
  WorkspaceLayout workspace;
  const Staging staging =
      stage_if_needed(packed, {{1, {7}}, 3, 5, 20}, Staging::Direction::in, workspace);
  ASSERT_TRUE(staging.needed());
  EXPECT_EQ(packed.batch[0], 0);
  std::vector<std::pair<int64_t, int64_t>> expected;
  for (int64_t head = 0; head < 3; ++head) {
    for (int64_t column = 0; column < 20; column += 8) {
      for (int64_t row = 0; row < 5; ++row) {
        expected.emplace_back(head * caller.head + row + column * caller.column,
                              head * packed.head + row * packed.row + column);
      }
    }
  }
  EXPECT_EQ(vectors_of(staging.copy), expected);
  EXPECT_GE(workspace.bytes(), 3 * 5 * 24 * 2);
}

TEST(Staging, SumsAGradientOverItsBroadcastAxesAndItsParts) {
  Layout layout{ElementType::float16, 16, {0}, 5 * 64, 64, 1};
  WorkspaceLayout workspace;
  const Staging staging =
      stage_if_needed(layout, {{1, {7}}, 3, 5, 64, 2}, Staging::Direction::out, workspace);
  EXPECT_EQ(staging.copy.terms(), 7 * 2);
  EXPECT_EQ(staging.copy.vectors(), 3 * 5 * 8);
  EXPECT_EQ(layout.head, 5 * 64);
  EXPECT_EQ(layout.batch[0], 3 * 2 * 5 * 64);
}

}  // namespace
}  // namespace attentile
