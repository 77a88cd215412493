// Listed keys on the CPU: each way in which the plan cuts the work, on every instruction set.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "attention/sparse/plan.hpp"
#include "support/attention_problem.hpp"
#include "support/cpu_runs.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

AttentionSizes on_one_key_head(int64_t heads, int64_t queries, int64_t keys) {
  return {.batch = {1},
          .query_heads = heads,
          .key_heads = 1,
          .value_heads = 1,
          .queries = queries,
          .keys = keys};
}

class CpuLists : public testing::TestWithParam<std::string> {
 protected:
  // One set of lists for all heads, with void and repeated entries. To the oracle it is a bias.
  static void expect_right(AttentionCase& call, int64_t block_queries, int64_t block_keys,
                           int64_t entries, const Sizes& thread_counts) {
    const int64_t queries = call.args.q.shape[2];
    const int64_t keys = call.args.k.shape[2];
    const attentile_key_lists lists{
        sizeof lists,
        call.uniform({ceil_div(queries, block_queries), entries}, ATTENTILE_INT32, -1.4,
                     static_cast<double>(ceil_div(keys, block_keys) - 1) + 0.4),
        block_queries, block_keys};
    const Array listed(lists.indices);
    Array counts({queries, keys});
    for (int64_t at = 0; at < queries * entries; ++at) {
      const auto block = static_cast<int64_t>(
          listed.values[at / entries / block_queries * entries + at % entries]);
      for (int64_t key = block * block_keys;
           block >= 0 && key < smaller((block + 1) * block_keys, keys); ++key)
        ++counts.values[at / entries * keys + key];
    }
    attentile_attention_args dense = call.args;
    dense.bias = call.result(counts.shape, ATTENTILE_FLOAT32);
    fill(dense.bias, [&, at = 0]() mutable { return std::log(counts.values[at++]); });
    expect_repeatable(call, &lists, attention_oracle(dense, call.gradients), thread_counts);
  }

 private:
  ForcedFamily forced_{GetParam()};
};

TEST_P(CpuLists, ALongListIsSplitGoingForward) {
  AttentionCase call(ATTENTILE_FLOAT32, on_one_key_head(3, 1, 2500));
  expect_right(call, 1, 7, 450, {1, 3});
}

TEST_P(CpuLists, BlocksUnderAMaskAreDealtIntoParts) {
  AttentionCase call(ATTENTILE_BFLOAT16, on_one_key_head(3, 45, 700));
  call.args.causal = 1;
  call.args.mask = call.result({45, 700}, ATTENTILE_BOOL);
  fill(call.args.mask, [at = 0]() mutable { return ++at % 11 == 0 ? 0 : 1; });
  expect_right(call, 20, 50, 9, {1, 5});
}

TEST_P(CpuLists, ShortListsOnFewKeysGetCopiesOfTheSums) {
  AttentionCase call(ATTENTILE_FLOAT32, on_one_key_head(6, 130, 60));
  expect_right(call, 1, 1, 20, {4});
}

TEST_P(CpuLists, FewListedKeysGetSlots) {
  AttentionCase call(ATTENTILE_FLOAT32, on_one_key_head(9, 5, 1601), Order::column_major);
  expect_right(call, 2, 3, 150, {1, 2});
}

TEST_P(CpuLists, ListsThatNameMostKeysAreMerged) {
  AttentionCase call(ATTENTILE_BFLOAT16, on_one_key_head(3, 23, 800));
  call.args.causal = 1;
  expect_right(call, 1, 1, 500, {1, 4});
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, CpuLists, testing::ValuesIn(cpu_families()),
                         [](const auto& test) { return test.param; });

// The backward pass of 16 heads on one key head, in one batch item.
CpuSparsePlan plan_of(int64_t queries, int64_t keys, int64_t entries) {
  SparseAttentionProblem problem{
      make_problem(Pass::backward, ElementType::bfloat16, queries, 128, 128, 16),
      {contiguous(ElementType::int32, 1, queries, entries), 1, entries}};
  problem.dense.batch.sizes[0] = problem.dense.key_heads = problem.dense.value_heads = 1;
  problem.dense.keys = keys;
  return plan_for(problem, CpuInfo{InstructionSet::avx2, 8});
}

TEST(CpuListsPlan, TheBackwardWorkspaceFollowsTheListsAndNotTheKeys) {
  EXPECT_EQ(plan_of(4, 1 << 30, 2048).workspace_bytes, plan_of(4, 1 << 14, 2048).workspace_bytes);
}

TEST(CpuListsPlan, OneKeyHeadOccupiesEveryThreadWhateverTheLists) {
  for (const int64_t entries : {32, 256, 2048}) {
    EXPECT_EQ(plan_of(8192, 8192, entries).kernels.gradient_group.parts, 8) << entries;
  }
}

}  // namespace
}  // namespace attentile::test
