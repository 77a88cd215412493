#include "attention/plans/cpu_plan.hpp"

#include <gtest/gtest.h>

namespace attentile {
namespace {

// One batch item, with the gradients of q, k and v and of a bias.
AttentionProblem problem_of(Pass pass, int64_t heads, int64_t key_heads, int64_t queries,
                            int64_t keys, int64_t features = 128) {
  AttentionProblem problem;
  problem.pass = pass;
  problem.query_heads = heads;
  problem.key_heads = problem.value_heads = key_heads;
  problem.queries = queries;
  problem.keys = keys;
  problem.key_features = problem.value_features = features;
  auto& layouts = problem.layouts;
  for (Layout* layout :
       {&layouts.q, &layouts.grad_q, &layouts.grad_k, &layouts.grad_v, &layouts.grad_bias}) {
    layout->type = ElementType::float32;
  }
  return problem;
}

CpuAttentionPlan plan_on(int64_t threads, const AttentionProblem& problem) {
  return plan_cpu_attention(problem, {InstructionSet::avx2, threads});
}

TEST(CpuPlan, BlocksFitTheKernelsArraysAndCoverEveryRow) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    for (const int64_t group : {1, 3, 4, 7, 48, 64, 67, 71 * 2, 65536}) {
      for (const int64_t queries : {1, 2, 9, 255, 100000}) {
        for (const int64_t features : {0, 64, 80, 5000}) {
          const auto plan = plan_on(12, problem_of(pass, 2 * group, 2, queries, 3000, features));
          const int64_t rows = plan.block_queries * plan.folded_heads;
          ASSERT_LE(rows, plan.decode ? kCpuMaxDecodeRows : kCpuMaxBlockRows);
          ASSERT_EQ(group % plan.folded_heads, 0);
          ASSERT_EQ(plan.query_blocks, ceil_div(queries, plan.block_queries));
          ASSERT_EQ(plan.blocks * plan.folded_heads, 2 * group * plan.query_blocks);
          ASSERT_GE(plan.workspace_bytes, plan.threads * plan.scratch.bytes);
        }
      }
    }
  }
}

TEST(CpuPlan, OneQueryOrOneHeadOccupiesEveryThread) {
  const auto decode = plan_on(16, problem_of(Pass::forward, 4, 1, 1, 32768));
  EXPECT_TRUE(decode.decode);
  EXPECT_EQ(decode.threads, 16);
  EXPECT_GE(decode.key_splits, 16);
  EXPECT_EQ(plan_on(16, problem_of(Pass::forward, 1, 1, 4096, 4096)).threads, 16);
  EXPECT_GE(plan_on(16, problem_of(Pass::backward, 1, 1, 4096, 4096)).gradient_group.parts, 16);
}

TEST(CpuPlan, ManyHeadsAreNotSplit) {
  EXPECT_EQ(plan_on(8, problem_of(Pass::forward, 32, 32, 1024, 1024)).key_splits, 1);
  EXPECT_EQ(plan_on(8, problem_of(Pass::backward, 32, 32, 1024, 1024)).gradient_group.parts, 1);
}

TEST(CpuPlan, ATinyCallWakesNoThread) {
  EXPECT_EQ(plan_on(64, problem_of(Pass::forward, 4, 4, 4, 16, 32)).threads, 1);
}

TEST(CpuPlan, WorkspaceIsAtMostLinearInTheLength) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    const auto bytes_at = [&](int64_t length) {
      return plan_on(32, problem_of(pass, 8, 2, length, length)).workspace_bytes;
    };
    EXPECT_LE(bytes_at(1 << 20), 16 * bytes_at(1 << 16));
  }
}

TEST(CpuPlan, NoRowsNeedNoWorkspace) {
  EXPECT_EQ(plan_on(4, problem_of(Pass::backward, 0, 0, 5, 5)).workspace_bytes, 0);
  EXPECT_EQ(plan_on(4, problem_of(Pass::forward, 2, 2, 0, 5)).workspace_bytes, 0);
}

TEST(CpuPlan, DescribesItself) {
  const std::string text = describe(plan_on(2, problem_of(Pass::forward, 32, 8, 1024, 1024)));
  EXPECT_TRUE(text.starts_with("kernel: cpu avx2 prefill\ntiles: ")) << text;
  EXPECT_TRUE(text.ends_with("\nthreads: 2\n")) << text;
}

}  // namespace
}  // namespace attentile
