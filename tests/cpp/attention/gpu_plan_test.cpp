#include "attention/plans/gpu_plan.hpp"

#include <gtest/gtest.h>

#include <string>

#include "attention/plans/hopper_tiles.hpp"
#include "base/row_map.hpp"
#include "support/attention_problem.hpp"

namespace attentile {
namespace {

// Causal, with four query heads to each key head.
AttentionProblem problem_of(Pass pass, int64_t length, int64_t features, int64_t value_features) {
  AttentionProblem problem =
      make_problem(pass, ElementType::bfloat16, length, features, value_features, 32);
  problem.band.right = 0;
  return problem;
}

GpuAttentionPlan on_hopper(const AttentionProblem& problem) {
  return plan_gpu_attention(problem, {kH100, "sm90"});
}

// The limits that the driver documents for cuTensorMapEncodeTiled.
void expect_valid_map(const Layout& layout, int64_t rows, int64_t columns, int tile_rows) {
  EXPECT_EQ(layout.alignment, 16);
  EXPECT_EQ(layout.column, 1);
  const RowMap map(4, 8, rows, columns, {layout.batch[0], layout.head, layout.row},
                   size_of(layout.type), tile_rows);
  for (const uint64_t size : map.sizes) EXPECT_TRUE(size > 0 && size <= uint64_t{1} << 32);
  for (const uint64_t stride : map.stride_bytes)
    EXPECT_TRUE(stride % 16 == 0 && stride < uint64_t{1} << 40);
  for (const uint32_t side : map.box) EXPECT_TRUE(side > 0 && side <= 256);
  EXPECT_LE(map.box[0] * 2, 128U);
}

// Returns the gradients that the plan's kernels write.
int expect_kernels_fit(const GpuAttentionPlan& plan) {
  using namespace hopper_tiles;
  const AttentionProblem& staged = plan.staged;
  const auto expect_fit = [&](const QueryMajorTiles& tiles) {
    EXPECT_GE(tiles.key_features, staged.key_features);
    EXPECT_GE(tiles.value_features, staged.value_features);
    expect_valid_map(staged.layouts.k, staged.keys, staged.key_features, tiles.keys);
    expect_valid_map(staged.layouts.v, staged.keys, staged.value_features, tiles.keys);
    if (!staged.layouts.bias.present()) return;
    EXPECT_NE(tiles.score_features & kAddsBias, 0);
    expect_valid_map(staged.layouts.bias, staged.queries, staged.keys, tiles.queries());
  };
  const HopperAttentionPlan& kernels = plan.hopper.value();
  int written = 0;
  if (kernels.in_panels) {
    expect_fit(kPanelQueryTiles);
    return (kernels.query_gradient ? kDQ : 0) | (kernels.key_major[0] ? kDK : 0) |
           (kernels.key_major[1] ? kDV : 0);
  }
  if (kernels.forward) expect_fit(kForwardTiles.at(static_cast<size_t>(kernels.forward->tiles)));
  if (kernels.query_gradient) {
    expect_fit(kQueryGradientTiles.at(static_cast<size_t>(kernels.query_gradient->tiles)));
    written = kDQ;
  }
  for (const auto& launch : kernels.key_major) {
    if (!launch) continue;
    const KeyMajorTiles& tiles = kKeyMajorTiles.at(static_cast<size_t>(launch->tiles));
    EXPECT_GE(tiles.features, staged.key_features);
    EXPECT_GE(tiles.value_features, staged.value_features);
    EXPECT_EQ(written & tiles.results, 0);
    written |= tiles.results;
  }
  return written;
}

TEST(HopperPlan, EveryProblemThatItTakesGetsKernelsThatFit) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    for (const int64_t features : {1, 8, 64, 65, 88, 96, 100, 128, 136, 192, 256, 257, 512}) {
      for (const int64_t value_features : {3, 64, 128, 200, 512}) {
        for (int options = 0; options < 16; ++options) {
          AttentionProblem problem = problem_of(pass, 4099, features, value_features);
          problem.deterministic = (options & 1) != 0;
          problem.softcap = (options & 2) != 0 ? 30 : 0;
          problem.scale = (options & 4) != 0 ? -1 : 1;
          if ((options & 8) != 0) {
            problem.layouts.bias = contiguous(ElementType::float32, 32, 4099, 4099);
          }
          SCOPED_TRACE(testing::Message() << features << "/" << value_features << " " << options);
          EXPECT_EQ(expect_kernels_fit(on_hopper(problem)),
                    pass == Pass::forward ? 0 : hopper_tiles::kDQKV);
        }
      }
    }
  }
}

TEST(HopperPlan, CopiesOnlyWhatTheCopyEngineCannotRead) {
  AttentionProblem problem = problem_of(Pass::backward, 4096, 128, 128);
  EXPECT_TRUE(on_hopper(problem).copies.empty());
  problem.layouts.k.row *= -1;
  problem.layouts.grad_out = {ElementType::bfloat16, 16};
  const GpuAttentionPlan plan = on_hopper(problem);
  EXPECT_EQ(plan.copies.size(), 2U);
  EXPECT_NE(describe(plan).find("k goes through the workspace, because it has a negative stride"),
            std::string::npos);
  expect_kernels_fit(plan);
}

TEST(HopperPlan, DeterministicModeUsesNoAtomicSums) {
  AttentionProblem problem = problem_of(Pass::backward, 4096, 128, 128);
  EXPECT_GT(on_hopper(problem).common.value().query_sum_bytes_per_block, 0);
  problem.deterministic = true;
  EXPECT_EQ(on_hopper(problem).common.value().query_sum_bytes_per_block, 0);
}

TEST(HopperPlan, WorkspaceIsAtMostLinearInTheLength) {
  EXPECT_EQ(on_hopper(problem_of(Pass::forward, 1 << 20, 128, 128)).workspace_bytes,
            on_hopper(problem_of(Pass::forward, 1 << 16, 128, 128)).workspace_bytes);
  for (const bool deterministic : {false, true}) {
    const auto bytes_at = [&](int64_t length) {
      AttentionProblem problem = problem_of(Pass::backward, length, 128, 128);
      problem.deterministic = deterministic;
      problem.layouts.mask = {ElementType::boolean, 16, {length}, 0, 0, 1};
      return on_hopper(problem).workspace_bytes;
    };
    EXPECT_LE(bytes_at(1 << 20), 16 * bytes_at(1 << 16));
  }
}

TEST(HopperPlan, SmallCallsGetSmallerTilesOfQueries) {
  const auto tile_queries = [](int64_t length) {
    return on_hopper(problem_of(Pass::forward, length, 64, 64))
        .hopper.value()
        .forward.value()
        .tile_queries;
  };
  EXPECT_LT(tile_queries(64), tile_queries(4096));
  for (int64_t length = 64; length < 4096; length += 64) {
    EXPECT_LE(tile_queries(length), tile_queries(length + 64)) << length;
  }
}

TEST(HopperPlan, LongCausalRowsPairSmallerTilesUp) {
  AttentionProblem problem = make_problem(Pass::forward, ElementType::bfloat16, 2048, 64, 64);
  problem.batch.sizes[0] = 1;
  EXPECT_EQ(on_hopper(problem).hopper.value().forward.value().tile_queries, 128);
  problem.band.right = 0;
  EXPECT_EQ(on_hopper(problem).hopper.value().forward.value().tile_queries, 64);
}

TEST(HopperPlan, OneKeyHeadIsSplitToFillTheCard) {
  AttentionProblem problem = problem_of(Pass::backward, 1024, 64, 64);
  problem.key_heads = problem.value_heads = 1;
  EXPECT_EQ(on_hopper(problem).hopper.value().key_major[0].value().blocks, kH100.multiprocessors);
}

TEST(GpuPlan, AGradientOfNoScoresIsZeroed) {
  AttentionProblem problem = problem_of(Pass::backward, 100, 64, 64);
  problem.queries = 0;
  problem.layouts.grad_q = {};
  const GpuAttentionPlan plan = plan_gpu_attention(problem, {kH100, ""});
  ASSERT_EQ(plan.copies.size(), 2U);
  for (const StagedOperand& gradient : plan.copies) {
    EXPECT_EQ(gradient.staging.copy.terms(), 0);
    EXPECT_EQ(gradient.staging.copy.vectors(), 4 * 8 * 100 * 8);
  }
}

}  // namespace
}  // namespace attentile
