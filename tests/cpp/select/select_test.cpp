// Selecting keys from C and C++, and its plans for machines that the tests do not have.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

#include "attentile/attentile.hpp"
#include "select/plan.hpp"
#include "support/attention_problem.hpp"
#include "support/failed_with.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using Args = attentile_sparse_select_args;

static_assert(offsetof(Args, indices) == 464 && offsetof(Args, key_ranges) == 768);
static_assert(offsetof(Args, scale) == 920 && offsetof(Args, query_offset) == 936);
static_assert(offsetof(Args, has_scale) == 944 && offsetof(Args, reserved) == 956);

TEST(SparseSelect, ListsTheBestVisibleKeys) {
  const Floats q = {1, 1, -1, -1};
  const Floats k = {2, -3, 2, 5};
  const Floats weights = {1, 1, 2, -2};
  const SparseSelectInputs inputs{
      {q.data(), {2, 2, 1}}, {k.data(), {4, 1}}, {weights.data(), {2, 2}}};
  Ints indices(4);
  const MutableTensorView result(indices.data(), {2, 2});

  SparseSelect(inputs, result).run();
  EXPECT_EQ(indices, (Ints{1, 3, 0, 3}));
  SparseSelect(inputs, {indices.data(), {2, 2}, {1, 2}}).run();
  EXPECT_EQ(indices, (Ints{1, 0, 3, 3}));
  SparseSelect(inputs, result, {.causal = true, .query_offset = 0}).run();
  EXPECT_EQ(indices, (Ints{0, -1, 0, 1}));
  const Ints range = {1, 4};
  SparseSelect(inputs, result, {.scale = -1, .key_ranges = TensorView(range.data(), {2})}).run();
  EXPECT_EQ(indices, (Ints{2, 3, 1, 2}));

  Args args = SparseSelect(inputs, result).c_args();
  args.top_k = 3;
  EXPECT_TRUE(failed_with(attentile_sparse_select(&args, nullptr), ATTENTILE_INVALID_ARGUMENT,
                          "indices has shape [2, 2]; expected [2, 3]"));
  ASSERT_EQ(attentile_sparse_select_result(&args, &args.indices), ATTENTILE_OK);
  EXPECT_EQ(args.indices.shape[1], 3);
  args = SparseSelect(inputs, result,
                      {.query_offset = 1, .query_offsets = TensorView(range.data(), {})})
             .c_args();
  EXPECT_TRUE(failed_with(attentile_sparse_select(&args, nullptr), ATTENTILE_INVALID_ARGUMENT,
                          "query_offsets is given"));
}

TEST(SparseSelect, EachInstructionSetAgreesWithASortOfExactScores) {
  constexpr int64_t kHeads = 11, kKeys = 3000, kFeatures = 19, kKept = 70;
  const auto whole_numbers = [](int64_t count) {
    Floats numbers;
    for (int64_t i = 0; i < count; ++i) numbers.push_back(static_cast<float>(i * i % 1009 % 7 - 3));
    return numbers;
  };
  const Floats q = whole_numbers(kHeads * kFeatures), k = whole_numbers(kKeys * kFeatures);
  const Floats weights = whole_numbers(kHeads);
  std::vector<double> scores(kKeys);
  for (int64_t key = 0; key < kKeys; ++key) {
    for (int64_t head = 0; head < kHeads; ++head) {
      const float* const row = q.data() + head * kFeatures;
      const double product = std::inner_product(row, row + kFeatures, &k[key * kFeatures], 0.0);
      scores[key] += weights[head] * std::max(product, 0.0);
    }
  }
  Ints expected(kKeys);
  std::iota(expected.begin(), expected.end(), 0);
  std::ranges::stable_sort(expected, [&](int a, int b) { return scores[a] > scores[b]; });
  expected.resize(kKept);
  std::ranges::sort(expected);

  for (const std::string& family : cpu_families()) {
    const ForcedFamily forced(family);
    Ints found(kKept);
    SparseSelect({{q.data(), {kHeads, 1, kFeatures}},
                  {k.data(), {kKeys, kFeatures}},
                  {weights.data(), {kHeads, 1}}},
                 {found.data(), {1, kKept}})
        .run();
    EXPECT_EQ(found, expected) << family;
  }
}

void expect_small_workspaces(const selection::Problem& problem) {
  constexpr int64_t kLimit = 256'000'000;
  for (const int64_t threads : {1, 64, 4096}) {
    EXPECT_LT(plan_for(problem, CpuInfo{InstructionSet::amx, threads}).workspace_bytes, kLimit);
  }
  for (const GpuInfo& gpu : {kH100, kA100, kRtx}) {
    EXPECT_LT(plan_for(problem, GpuTarget{gpu, ""}).workspace_bytes, kLimit);
  }
}

TEST(SparseSelect, TheWorkspaceStaysUnder256MegabytesAtAMillionKeys) {
  selection::Problem problem;
  problem.keys = 1 << 20;
  problem.top_k = 4096;
  for (const ElementType type : {ElementType::bfloat16, ElementType::float32}) {
    for (const int64_t features : {1, 100, 128, 576}) {
      problem.features = features;
      problem.q.layout = problem.k.layout = contiguous(type, 1, problem.keys, features);
      for (const int64_t heads : {1, 64, 1000}) {
        for (const int64_t queries : {1, 3, 47, 8192, 1 << 24}) {
          for (const int64_t items : {1, 5, 1000}) {
            problem.heads = heads, problem.queries = queries, problem.batch.sizes[0] = items;
            expect_small_workspaces(problem);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace attentile::test
