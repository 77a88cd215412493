// The products from C and C++, and their plans for GPUs that this machine need not have.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string_view>
#include <vector>

#include "attentile/attentile.hpp"
#include "base/tile_schedule.hpp"
#include "products/plan.hpp"
#include "products/validate.hpp"
#include "support/failed_with.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;

static_assert(offsetof(attentile_attention_scores_args, out) == 312);
static_assert(offsetof(attentile_attention_scores_args, scale) == 464);
static_assert(offsetof(attentile_attention_scores_args, fill) == 472);
static_assert(offsetof(attentile_attention_scores_args, has_scale) == 480);
static_assert(offsetof(attentile_attention_scores_args, causal) == 484);
static_assert(offsetof(attentile_attention_scores_args, no_fill) == 488);
static_assert(offsetof(attentile_attention_scores_args, feature_map) == 492);
static_assert(offsetof(attentile_attention_scores_gradients, k) == 312);
static_assert(offsetof(attentile_triangular_matmul_args, out) == 312);
static_assert(offsetof(attentile_triangular_matmul_args, transpose) == 464);
static_assert(offsetof(attentile_triangular_matmul_gradients, v) == 312);
static_assert(offsetof(attentile_batched_matmul_args, out) == 312);
static_assert(offsetof(attentile_batched_matmul_args, contracting_dims) == 464);
static_assert(offsetof(attentile_batched_matmul_args, batching_dims) == 480);
static_assert(offsetof(attentile_batched_matmul_args, batching_count) == 576);
static_assert(offsetof(attentile_batched_matmul_args, has_contracting_dims) == 584);
static_assert(offsetof(attentile_batched_matmul_args, has_batching_dims) == 588);
static_assert(offsetof(attentile_batched_matmul_gradients, y) == 312);

TEST(Products, BothPassesOfCausalScores) {
  const Floats q = {1, -2, 3, 4};
  const Floats k = {5, 6, -7, 8};
  const Floats grad_out = {1, NAN, 2, 3};
  Floats out(4, 9);
  const AttentionScores forward(
      {q.data(), {2, 2}}, {k.data(), {2, 2}}, {out.data(), {2, 2}},
      {.scale = 2, .causal = true, .feature_map = FeatureMapKind::relu, .fill = {}});
  forward.run();
  EXPECT_EQ(out, (Floats{10, 9, 78, 64}));

  Floats grad_q(4);
  Floats grad_k(4);
  const AttentionScoresBackward backward(
      forward, {grad_out.data(), {2, 2}},
      {.q = {{grad_q.data(), {2, 2}}}, .k = {{grad_k.data(), {2, 2}}}});
  std::vector<std::byte> workspace(backward.workspace_bytes());
  backward.run({.workspace = workspace});
  EXPECT_EQ(grad_q, (Floats{10, 0, 20, 72}));
  EXPECT_EQ(grad_k, (Floats{14, 16, 0, 24}));
  EXPECT_NE(backward.explain().find("the gradient of k"), std::string::npos);
}

TEST(Products, BothPassesOfATransposedTriangleWithNegativeStrides) {
  const Floats p = {3, 2, NAN, 1};
  const Floats v = {10, 100};
  Floats out(2);
  const TriangularMatmul forward({&p.back(), {2, 2}, {-2, -1}}, {v.data(), {2, 1}},
                                 {&out.back(), {2, 1}, {-1, 1}}, {.transpose = true});
  forward.run();
  EXPECT_EQ(out, (Floats{300, 210}));

  Floats grad_p(4, NAN);
  TriangularMatmulBackward(forward, {v.data(), {2, 1}}, {.p = {{grad_p.data(), {2, 2}}}}).run();
  EXPECT_EQ(grad_p, (Floats{100, 0, 1000, 10000}));
}

TEST(Products, BothPassesOfABatchedProductWithABroadcast) {
  const Floats x = {1, 2, 3, 4};  // [term, free, batch]
  const Floats y = {10, 100};     // [batch, term, free]
  Floats out(2);
  const BatchedMatmul forward({x.data(), {2, 1, 2}}, {y.data(), {1, 2, 1}}, {out.data(), {2, 1, 1}},
                              {.contracting_dims = {0, 1}, .batching_dims = {{{-1}, {0}}}});
  forward.run();
  EXPECT_EQ(out, (Floats{310, 420}));

  Floats grad_y(2);
  BatchedMatmulBackward(forward, {y.data(), {2, 1, 1}}, {.y = {{grad_y.data(), {1, 2, 1}}}}).run();
  EXPECT_EQ(grad_y, (Floats{210, 430}));
}

// Sizes that end inside every kind of block, in buffers without slack, for the sanitizers. Each
// element of the result counts its terms.
TEST(Products, EveryCpuFamilyCountsTheTermsOfATriangle) {
  constexpr int64_t kRows = 53;
  constexpr int64_t kColumns = 1101;
  constexpr int64_t kFeatures = 67;
  const Floats ones(kColumns * kFeatures, 1);
  for (const std::string& family : cpu_families()) {
    const ForcedFamily forced(family);
    Floats p(kRows * kColumns, NAN);
    Floats out(kRows * kFeatures);
    Floats transposed(kColumns * kFeatures);
    const TensorView queries(ones.data(), {kRows, kFeatures});
    const TensorView keys(ones.data(), {kColumns, kFeatures});
    const MutableTensorView matrix(p.data(), {kRows, kColumns});
    AttentionScores(queries, keys, matrix, {.scale = 1, .causal = true, .fill = {}}).run();
    TriangularMatmul(matrix, keys, {out.data(), {kRows, kFeatures}}).run();
    TriangularMatmul(matrix, queries, {transposed.data(), {kColumns, kFeatures}}, {true}).run();
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      ASSERT_EQ(out[i], kFeatures * (i / kFeatures + kColumns - kRows + 1)) << family;
    }
    for (int64_t i = 0; i < std::ssize(transposed); ++i) {
      ASSERT_EQ(transposed[i], kFeatures * std::min(kRows, kColumns - i / kFeatures)) << family;
    }
  }
}

// Odd sizes leave a last term without a partner where bfloat16 is multiplied in pairs.
TEST(Products, EveryCpuFamilyTakesAnOddNumberOfBFloat16Terms) {
  constexpr uint16_t kOne = 0x3f80;
  constexpr uint16_t kFive = 0x40a0;
  constexpr int64_t kSide = 35;
  const std::vector<uint16_t> ones(kSide * 5, kOne);
  const TensorView by_rows(ones.data(), DType::bfloat16, {kSide, 5});
  const TensorView by_columns(ones.data(), DType::bfloat16, {kSide, 5}, {1, kSide});
  for (const std::string& family : cpu_families()) {
    const ForcedFamily forced(family);
    for (const TensorView& factor : {by_rows, by_columns}) {
      std::vector<uint16_t> out(kSide * kSide);
      AttentionScores(factor, factor, {out.data(), DType::bfloat16, {kSide, kSide}}, {.scale = 1})
          .run();
      EXPECT_EQ(out, std::vector(out.size(), kFive)) << family;
    }
  }
}

TEST(Products, ErrorsThatOnlyCCanMake) {
  Floats memory(12, 7);
  const auto view = [&](int first) { return MutableTensorView(&memory[first], {2, 2}); };
  const auto invalid = [](attentile_status status, const char* words) {
    return failed_with(status, ATTENTILE_INVALID_ARGUMENT, words);
  };
  attentile_batched_matmul_args args = BatchedMatmul(view(0), view(4), view(8)).c_args();
  args.has_batching_dims = 1;
  args.batching_count = 7;
  EXPECT_TRUE(invalid(attentile_batched_matmul(&args, nullptr), "batching_count is 7"));
  EXPECT_TRUE(invalid(attentile_batched_matmul_backward(&args, nullptr, nullptr), "gradients"));

  attentile_attention_scores_args scores = AttentionScores(view(0), view(4), view(8)).c_args();
  const attentile_attention_scores_gradients gradients = {
      sizeof(gradients), scores.out, scores.k, {}};
  EXPECT_TRUE(
      invalid(attentile_attention_scores_backward(&scores, &gradients, nullptr), "overlaps k"));
  scores.feature_map = 3;
  EXPECT_TRUE(invalid(attentile_attention_scores(&scores, nullptr), "feature_map is 3"));
  scores.out = {};
  EXPECT_TRUE(invalid(attentile_attention_scores(&scores, nullptr), "out is absent"));
  EXPECT_THROW((void)BatchedMatmul(view(0), view(4), view(8), {.batching_dims = {{{0}, {0, 1}}}}),
               Error);
  EXPECT_EQ(memory, Floats(12, 7));
}

constexpr GpuInfo kHopper = {90, 132, 227 << 10, 50 << 20};
constexpr GpuInfo kSmallCard = {86, 4, 99 << 10, 1 << 17};

// The scores, or else the gradients of q and of k, for 6 query heads on 2.
products::GpuPlan plan_scores(const GpuInfo& gpu, int64_t queries, int64_t keys, bool backward,
                              std::string_view family = "sm80") {
  const auto view = [](int64_t heads, int64_t rows, int64_t columns) {
    return MutableTensorView(nullptr, DType::bfloat16, {3, heads, rows, columns});
  };
  const auto args = AttentionScores(view(6, queries, 72), view(2, keys, 72), view(6, queries, keys),
                                    {.causal = true})
                        .c_args();
  const attentile_attention_scores_gradients gradients = {sizeof(gradients), args.out, args.q,
                                                          args.k};
  const products::Problem problem = backward ? products::Validated(&args, &gradients).problem()
                                             : products::Validated(&args).problem();
  return plan_for(problem, GpuTarget{gpu, family});
}

// Every tile is written by one block of each part, and they take the steps that its rows see.
void expect_exact_cover(const products::Product& product, const products::Schedule& schedule) {
  const int64_t across = ceil_div<int64_t>(product.columns, products::kTileColumns);
  std::vector<int64_t> visits(product.items.count * schedule.row_tiles * across);
  std::vector<int64_t> steps(visits.size());
  for (int64_t block = 0; block < schedule.blocks(product); ++block) {
    const products::BlockTask task(product, schedule, block, 64);
    for (int column = task.first_column; column < task.end_column; column += task.column_step) {
      const int64_t row = task.item * schedule.row_tiles + task.first_row / products::kTileRows;
      const int64_t tile = row * across + column / products::kTileColumns;
      ++visits.at(tile);
      steps[tile] += task.steps;
    }
  }
  for (int64_t tile = 0; tile < std::ssize(visits); ++tile) {
    const int64_t first_row = tile / across % schedule.row_tiles * products::kTileRows;
    const auto seen =
        product.terms_of(first_row, std::min(first_row + products::kTileRows, product.rows));
    ASSERT_EQ(visits[tile], schedule.parts);
    ASSERT_EQ(steps[tile],
              (ceil_div<int64_t>(seen.end, 64) - seen.begin / 64) * product.summands.count);
  }
}

TEST(ProductPlan, BlocksCoverEveryStepOfEveryTileOnce) {
  for (const GpuInfo& gpu : {kHopper, kSmallCard}) {
    for (const auto& [queries, keys] : {std::pair(1, 1), {129, 5000}, {5000, 129}, {1024, 1024}}) {
      for (const bool backward : {false, true}) {
        const products::GpuPlan plan = plan_scores(gpu, queries, keys, backward);
        ASSERT_EQ(plan.problem.count, backward ? 2U : 1U);
        for (size_t i = 0; i < plan.problem.count; ++i) {
          expect_exact_cover(plan.problem.storage[i].product, plan.schedules[i]);
        }
      }
    }
  }
}

// Every tile is written once, and no block has much more to do than the others.
void expect_exact_and_even_cover(const products::HopperKernel& kernel) {
  const products::HopperSchedule& schedule = kernel.schedule;
  const int across = ceil_div(schedule.extent.columns, schedule.tile_columns);
  std::vector<int> visits(size_t{1} * schedule.items * schedule.row_tiles * across);
  int total = 0, busiest = 0, longest_run = 0;
  for (int block = 0; block < kernel.blocks; ++block) {
    int work = 0;
    for (int round = 0; dealt_tile(round, block, kernel.blocks) < schedule.places; ++round) {
      const products::TileRun run = schedule.run_at(dealt_tile(round, block, kernel.blocks), 64);
      const int before = work;
      for (int at = run.first_column; at < run.end_column; at += schedule.column_step()) {
        const int row = run.item * schedule.row_tiles + run.first_row / products::kTileRows;
        ++visits.at(row * across + at / schedule.tile_columns);
        work += run.steps;
      }
      longest_run = std::max(longest_run, work - before);
    }
    total += work;
    busiest = std::max(busiest, work);
  }
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  EXPECT_LE(busiest, 1.05 * total / kernel.blocks + longest_run);
}

TEST(ProductPlan, HopperBlocksShareTheTilesEvenly) {
  for (const int blocks : {4, 11, 132}) {
    const GpuInfo gpu = {90, blocks, kHopper.shared_memory_bytes, kHopper.l2_bytes};
    for (const auto& [queries, keys] :
         {std::pair(1, 1), {136, 520}, {1024, 1024}, {1501, 1501}, {9000, 8000}}) {
      for (const bool backward : {false, true}) {
        const products::GpuPlan plan = plan_scores(gpu, queries, keys, backward, "");
        ASSERT_EQ(plan.problem.count, backward ? 2U : 1U);
        for (size_t i = 0; i < plan.problem.count; ++i) {
          if (plan.hopper_kernels[i]) expect_exact_and_even_cover(*plan.hopper_kernels[i]);
          // Gradients with few tiles may be summed in parts, by the portable kernel.
          EXPECT_TRUE(plan.hopper_kernels[i] || (backward && queries < 9000));
        }
      }
    }
  }
}

TEST(ProductPlan, ALongSumFillsTheCardAndALongAxisIsRefused) {
  const products::GpuPlan plan = plan_scores(kHopper, 1, 1 << 16, true);
  EXPECT_GE(plan.schedules[0].blocks(plan.problem.storage[0].product), kHopper.multiprocessors);
  EXPECT_ANY_THROW(plan_scores(kHopper, 1, 1 << 30, false));
}

}  // namespace
}  // namespace attentile::test
