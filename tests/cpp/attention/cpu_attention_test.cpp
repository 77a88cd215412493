// What is particular to the CPU kernels: how they share out work, and their long sums.
#include <gtest/gtest.h>

#include <cstring>
#include <limits>
#include <numeric>
#include <string>

#include "support/array.hpp"
#include "support/attention_case.hpp"
#include "support/cpu_runs.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

class CpuAttention : public testing::TestWithParam<std::string> {
 protected:
  static void expect_right_and_repeatable(const AttentionCase& call,
                                          const Sizes& thread_counts = {1, 2, 7}) {
    expect_repeatable(call, nullptr, attention_oracle(call.args, call.gradients), thread_counts);
  }

 private:
  ForcedFamily forced_{GetParam()};
};

TEST_P(CpuAttention, GradientsSharedByTheBatchInAnyNumberOfParts) {
  AttentionCase call(
      ATTENTILE_FLOAT32,
      {.query_heads = 3, .key_heads = 1, .value_heads = 1, .queries = 70, .keys = 410});
  call.args.causal = 1;
  call.set_input(call.args.k, call.gradients.k, {1, 1, 410, 24});
  expect_right_and_repeatable(call);
  call.set_input(call.args.q, call.gradients.q, {1, 3, 70, 24});
  expect_right_and_repeatable(call);
}

// Pairs of bfloat16 leave parts of their buffers unwritten, which here hold NaN.
TEST_P(CpuAttention, BFloat16OfOddSizesInAnyNumberOfParts) {
  AttentionCase call(ATTENTILE_BFLOAT16, {.batch = {1},
                                          .query_heads = 3,
                                          .key_heads = 1,
                                          .value_heads = 1,
                                          .queries = 91,
                                          .keys = 801,
                                          .key_features = 21,
                                          .value_features = 35});
  call.args.causal = 1;
  expect_right_and_repeatable(call);
}

// Enough work for the plan to use them, with splits that see no key at all.
TEST_P(CpuAttention, ManyThreadsUnderAMaskOfBlocks) {
  AttentionCase call(ATTENTILE_FLOAT32, {.batch = {1},
                                         .query_heads = 2,
                                         .key_heads = 1,
                                         .value_heads = 1,
                                         .queries = 150,
                                         .keys = 1600});
  call.args.mask = call.result({150, 1600}, ATTENTILE_BOOL);
  fill(call.args.mask, [at = -1]() mutable {
    ++at;
    return (at / 1600 / 64 + at % 1600 / 512) % 3 == 0 ? 1 : 0;
  });
  expect_right_and_repeatable(call, {3, 7, 16, 64});
}

TEST_P(CpuAttention, BiasGradientOverSeveralPatchesInEveryBroadcast) {
  constexpr int64_t kFull[] = {2, 4, 70, 390};
  AttentionCase call(ATTENTILE_FLOAT64,
                     {.queries = 70, .keys = 390, .key_features = 2, .value_features = 2});
  call.gradients.q = call.gradients.k = call.gradients.v = {};
  // Else a bias that is the same for every key would have no gradient.
  call.gradients.lse = call.uniform(shape_of(call.args.lse), ATTENTILE_FLOAT64, 1, 2);
  for (int own_axes = 0; own_axes < 16; ++own_axes) {
    SCOPED_TRACE(own_axes);
    Sizes shape(4, 1);
    for (int axis = 0; axis < 4; ++axis)
      shape[axis] = (own_axes >> axis & 1) != 0 ? kFull[axis] : 1;
    call.set_input(call.args.bias, call.gradients.bias, shape);
    run_on(3, call);
    call.expect_correct();
  }
}

TEST_P(CpuAttention, EveryRowCountAroundTheDecodeKernelsLimit) {
  for (int64_t rows = 1; rows <= 9; ++rows) {
    SCOPED_TRACE(rows);
    const AttentionCase call(ATTENTILE_BFLOAT16, {.batch = {1},
                                                  .query_heads = rows,
                                                  .key_heads = 1,
                                                  .value_heads = 1,
                                                  .queries = 1,
                                                  .keys = 201,
                                                  .key_features = 48,
                                                  .value_features = 80});
    expect_right_and_repeatable(call);
  }
}

// No block holds all 67 heads of a key head, so none may go on to the next key head.
TEST_P(CpuAttention, DecodingALargePrimeNumberOfHeads) {
  expect_right_and_repeatable(AttentionCase(ATTENTILE_FLOAT32, {.batch = {1},
                                                                .query_heads = 134,
                                                                .queries = 1,
                                                                .keys = 5,
                                                                .key_features = 16,
                                                                .value_features = 16}),
                              {1});
}

TEST_P(CpuAttention, ALongRowAndManyFeaturesKeepTheirAccuracy) {
  AttentionSizes sizes{.batch = {1}, .query_heads = 1, .key_heads = 1, .value_heads = 1};
  for (const int64_t queries : {2, 9}) {
    sizes.queries = queries;
    for (const int64_t features : {4, 2100}) {
      sizes.key_features = sizes.value_features = features;
      sizes.keys = 80000 / features;
      expect_right_and_repeatable(AttentionCase(ATTENTILE_FLOAT32, sizes));
    }
  }
}

// Equal terms round the same way every time, so a plain sum's error would grow with their number.
TEST_P(CpuAttention, AGradientSummedOverAHugeBatchKeepsItsAccuracy) {
  AttentionCase call(ATTENTILE_FLOAT32, {.batch = {20000},
                                         .query_heads = 1,
                                         .key_heads = 1,
                                         .value_heads = 1,
                                         .queries = 1,
                                         .keys = 3,
                                         .key_features = 4,
                                         .value_features = 4});
  call.set_input(call.args.k, call.gradients.k, {1, 3, 4});
  call.set_input(call.args.v, call.gradients.v, {1, 3, 4});
  call.args.q.strides[0] = call.gradients.out.strides[0] = 0;
  run_on(2, call);
  call.expect_correct();
}

// Hidden keys inside a tile take the slower path, which must round as the fast one does.
TEST_P(CpuAttention, NanInHiddenKeysChangesNoBit) {
  for (const int64_t queries : {1, 40}) {
    AttentionCase call(ATTENTILE_FLOAT32, {.queries = queries});
    call.args.softcap = 3;
    call.args.mask = call.result({kKeys}, ATTENTILE_BOOL);
    fill(call.args.mask, [key = 0]() mutable { return key++ == 50 ? 0 : 1; });
    run_on(2, call);
    const auto clean = results_of(call);
    for (attentile_tensor hidden : {call.args.k, call.args.v}) {
      hidden.data = static_cast<float*>(hidden.data) + 50 * hidden.strides[2];
      hidden.shape[2] = 1;
      fill(hidden, [] { return std::numeric_limits<double>::quiet_NaN(); });
    }
    run_on(2, call);
    EXPECT_TRUE(results_of(call) == clean);
  }
}

// With one key the output is the value, which checks each instruction set's own conversions.
TEST_P(CpuAttention, EveryFloat16ValueSurvives) {
  constexpr int64_t kFinite = 0x7c00;
  const AttentionCase call(ATTENTILE_FLOAT16, {.batch = {1},
                                               .query_heads = 1,
                                               .key_heads = 1,
                                               .value_heads = 1,
                                               .queries = 1,
                                               .keys = 1,
                                               .value_features = kFinite});
  auto* const values = static_cast<uint16_t*>(call.args.v.data);
  std::iota(values, values + kFinite, 0);
  run_on(1, call);
  EXPECT_EQ(std::memcmp(call.args.out.data, values, kFinite * sizeof(uint16_t)), 0);
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, CpuAttention, testing::ValuesIn(cpu_families()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace attentile::test
