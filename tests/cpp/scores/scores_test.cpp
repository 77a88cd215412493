// Sparse scores from C and C++.
#include <gtest/gtest.h>

#include <cstddef>
#include <vector>

#include "attentile/attentile.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

static_assert(offsetof(attentile_sparse_scores_args, entries) == 840);
static_assert(offsetof(attentile_sparse_scores_args, top_k) == 864);
static_assert(offsetof(attentile_sparse_scores_args, feature_map) == 880);

TEST(SparseScores, CountsAndThenWrites) {
  const Floats q = {1, -1};
  const Floats k = {2, -3, 2, 5};
  const TensorView queries(q.data(), {2, 1});
  const TensorView keys(k.data(), {4, 1});
  std::vector<int64_t> offsets(3);
  Ints columns(4);
  Floats values(4);
  const MutableCsrView out({2, 4}, {offsets.data(), {3}}, {columns.data(), {4}},
                           {values.data(), {4}});

  EXPECT_EQ(SparseScoresCount(queries, keys, out, {.scale = 2}).count(), 4);
  SparseScores(queries, keys, out, {.scale = 2}).run();
  EXPECT_EQ(offsets, (std::vector<int64_t>{0, 3, 4}));
  EXPECT_EQ(columns, (Ints{0, 2, 3, 1}));
  EXPECT_EQ(values, (Floats{4, 4, 10, 6}));

  const SparseScores best(queries, keys, out, {.top_k = 2});
  EXPECT_TRUE(failed_with(attentile_sparse_scores(&best.c_args(), nullptr),
                          ATTENTILE_INVALID_ARGUMENT, "gives a row the wrong length"));
  EXPECT_EQ(SparseScoresCount(queries, keys, out, {.top_k = 2}).count(), 4);
  best.run();
  EXPECT_EQ(columns, (Ints{0, 3, 0, 1}));
  EXPECT_EQ(values, (Floats{2, 5, -2, 3}));

  offsets[2] = 5;
  EXPECT_TRUE(failed_with(attentile_sparse_scores(&best.c_args(), nullptr),
                          ATTENTILE_INVALID_ARGUMENT, "row_offsets[2] is 5; expected 2 to 4"));
}

}  // namespace
}  // namespace attentile::test
