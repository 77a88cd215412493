// Attention over a cache and merging from C and C++, and the decode kernel's plans for GPUs that
// this machine need not have.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "attentile/attentile.hpp"
#include "attention/cpu/passes.hpp"
#include "attention/plan.hpp"
#include "support/attention_problem.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using testing::IsSubstring;

TEST(Cache, TheStructsKeepTheirLayout) {
  constexpr size_t kTensor = sizeof(attentile_tensor);
  using Args = attentile_attention_with_cache_args;
  const std::array tensors = {offsetof(Args, q),          offsetof(Args, k_cache),
                              offsetof(Args, v_cache),    offsetof(Args, cache_lengths),
                              offsetof(Args, out),        offsetof(Args, lse),
                              offsetof(Args, k),          offsetof(Args, v),
                              offsetof(Args, page_table), offsetof(Args, query_offsets),
                              offsetof(Args, key_ranges), offsetof(Args, mask),
                              offsetof(Args, bias),       offsetof(Args, alibi_slopes),
                              offsetof(Args, sinks),      offsetof(Args, scale)};
  for (size_t i = 0; i < tensors.size(); ++i) EXPECT_EQ(tensors[i], 8 + i * kTensor);
  EXPECT_EQ((std::array{offsetof(Args, softcap), offsetof(Args, query_offset),
                        offsetof(Args, window_left), offsetof(Args, window_right),
                        offsetof(Args, has_scale), offsetof(Args, has_query_offset),
                        offsetof(Args, has_window_left), offsetof(Args, has_window_right),
                        offsetof(Args, causal), offsetof(Args, reserved)}),
            (std::array<size_t, 10>{2296, 2304, 2312, 2320, 2328, 2332, 2336, 2340, 2344, 2348}));
  EXPECT_EQ(
      (std::array{offsetof(Args, cu_seqlens_q), offsetof(Args, k_scale), offsetof(Args, v_scale),
                  offsetof(Args, uniform_k_scale), offsetof(Args, uniform_v_scale),
                  offsetof(Args, has_uniform_k_scale), offsetof(Args, has_uniform_v_scale),
                  offsetof(Args, max_seqlen_q), offsetof(Args, batch_invariant), sizeof(Args)}),
      (std::array<size_t, 10>{2352, 2504, 2656, 2808, 2816, 2824, 2828, 2832, 2840, 2848}));

  using Merge = attentile_merge_attention_args;
  using Gradients = attentile_merge_attention_gradients;
  EXPECT_EQ((std::array{offsetof(Merge, outs), offsetof(Merge, lses), offsetof(Merge, out),
                        offsetof(Merge, lse), offsetof(Gradients, out), offsetof(Gradients, lse),
                        offsetof(Gradients, outs), offsetof(Gradients, lses)}),
            (std::array<size_t, 8>{8, 1224, 2440, 2592, 8, 160, 312, 1528}));
}

TEST(Cache, AStepPacksItsQueriesOverOneFloat8Cache) {
  std::array<uint8_t, 6> stored{};  // two sequences, with room for three tokens of one feature
  const std::array<int64_t, 3> offsets = {0, 2, 3};
  const std::array<int32_t, 2> lengths = {0, 1};
  const Floats zeros(4, 0);
  const Floats tokens = {1, 1000, 6, NAN};
  Floats out(4, NAN);
  const MutableTensorView cache(stored.data(), DType::float8_e4m3fn, {2, 1, 3, 1});
  AttentionWithCache({.q = {zeros.data(), {4, 1, 1}},
                      .k = {{tokens.data(), {4, 1, 1}}},
                      .cu_seqlens_q = {{offsets.data(), {3}}}},
                     {.k = cache,
                      .v = cache,
                      .lengths = {lengths.data(), {2}},
                      .uniform_k_scale = 2,
                      .uniform_v_scale = 2},
                     {.out = {out.data(), {4, 1, 1}}}, {.batch_invariant = true})
      .run();
  EXPECT_EQ(stored, (std::array<uint8_t, 6>{0x30, 0x7e, 0, 0, 0x44, 0}));  // 0.5, 448 and 3
  EXPECT_EQ(out, (Floats{1, 448.5, 3, 0}));
}

// Keys of zero give every token the same weight, so the output is the mean of the values so far.
TEST(Cache, OneCallServesEveryStepOfAPagedCache) {
  Floats keys(6, NAN);
  Floats values(6, NAN);
  const std::array<int32_t, 2> table = {2, 0};
  const float zero = 0;
  int32_t length = 0;
  float value = 0;
  float out = 0;
  const TensorView zeros(&zero, {1, 1, 1, 1});
  const AttentionWithCache step({.q = zeros, .k = zeros, .v = {{&value, {1, 1, 1, 1}}}},
                                {.k = {keys.data(), {3, 1, 2, 1}},
                                 .v = {values.data(), {3, 1, 2, 1}},
                                 .lengths = {&length, {1}},
                                 .page_table = {{table.data(), {1, 2}}}},
                                {.out = {&out, {1, 1, 1, 1}}});
  std::vector<std::byte> workspace(step.workspace_bytes());
  for (; length < 4; ++length) {
    value = static_cast<float>(2 * length);
    step.run({.workspace = workspace});
    EXPECT_FLOAT_EQ(out, static_cast<float>(length));
  }
  EXPECT_EQ((Floats{values[4], values[5], values[0], values[1]}), (Floats{0, 2, 4, 6}));
  EXPECT_PRED_FORMAT2(IsSubstring, "3 pages of 2, capacity 4", step.explain());
  EXPECT_THROW(step.run(), Error);
  EXPECT_PRED_FORMAT2(IsSubstring, "the cache is full", attentile_last_error());
  EXPECT_TRUE(std::isnan(values[2]) && std::isnan(values[3]));
}

// Negative strides, which PyTorch cannot make, and heads that take turns.
TEST(Cache, ACacheMayRunBackwards) {
  constexpr int64_t kKeys = 200;
  constexpr int64_t kFeatures = 16;
  Floats keys(kKeys * 2 * kFeatures);
  Floats values(keys.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i);
  const Floats q(2 * kFeatures);
  Floats out(q.size());
  const int32_t length = 101;
  const auto reversed = [&](Floats& cache) {
    return MutableTensorView(&cache[cache.size() - kFeatures], {1, 2, kKeys, kFeatures},
                             {0, -kFeatures, -2 * kFeatures, 1});
  };
  AttentionWithCache({.q = {q.data(), {1, 2, 1, kFeatures}}},
                     {.k = reversed(keys), .v = reversed(values), .lengths = {&length, {1}}},
                     {.out = {out.data(), {1, 2, 1, kFeatures}}})
      .run();
  const float middle = values[values.size() - kFeatures - 100 * kFeatures];
  EXPECT_FLOAT_EQ(out[3], middle + 3);
  EXPECT_FLOAT_EQ(out[kFeatures], middle - kFeatures);
}

TEST(Cache, ErrorsFromC) {
  attentile_attention_with_cache_args args{};
  args.size = sizeof(args);
  EXPECT_TRUE(failed_with(attentile_attention_with_cache(&args, nullptr),
                          ATTENTILE_INVALID_ARGUMENT, "attention_with_cache: q is absent"));

  float x = 0;
  attentile_merge_attention_args merge{};
  merge.size = sizeof(merge);
  merge.outs[0] = merge.outs[2] = merge.out = TensorView(&x, {1, 1}).c_tensor();
  merge.lses[0] = merge.lses[2] = TensorView(&x, {1}).c_tensor();
  EXPECT_TRUE(failed_with(attentile_merge_attention(&merge, nullptr), ATTENTILE_INVALID_ARGUMENT,
                          "outs[1] is absent"));
  merge.outs[2] = merge.lses[2] = {};
  EXPECT_TRUE(failed_with(attentile_merge_attention(&merge, nullptr), ATTENTILE_INVALID_ARGUMENT,
                          "overlaps outs[0]"));
}

TEST(Merge, BothPasses) {
  const Floats outs = {8, 4, NAN};
  const Floats lses = {0, std::log(3.0F), -INFINITY};
  Floats grad_outs(3);
  Floats grad_lses(3);
  std::vector<MergePart> parts;
  std::vector<MergePartGradients> wanted;
  for (size_t i = 0; i < outs.size(); ++i) {
    parts.push_back({{&outs[i], {1, 1}}, {&lses[i], {1}}});
    wanted.push_back({{{&grad_outs[i], {1, 1}}}, {{&grad_lses[i], {1}}}});
  }
  float out = 0;
  float lse = 0;
  const MergeAttention forward(parts, {.out = {&out, {1, 1}}, .lse = {{&lse, {1}}}});
  forward.run();
  EXPECT_FLOAT_EQ(out, 5);
  EXPECT_FLOAT_EQ(lse, std::log(4.0F));

  const float four = 4;
  MergeAttentionBackward(forward, {.out = {&four, {1, 1}}}, wanted).run();
  for (size_t i = 0; i < outs.size(); ++i) {
    EXPECT_FLOAT_EQ(grad_outs[i], (Floats{1, 3, 0})[i]);
    EXPECT_FLOAT_EQ(grad_lses[i], (Floats{3, -3, 0})[i]);
  }
  parts.resize(ATTENTILE_MAX_MERGED_PARTS + 1, parts[0]);
  EXPECT_THROW(MergeAttention(parts, {.out = {&out, {1, 1}}}).run(), Error);
}

AttentionProblem decoding(ElementType type, int64_t queries, int64_t features,
                          int64_t value_features) {
  AttentionProblem problem;
  problem.key_source = KeySource::cache;
  problem.query_heads = 32;
  problem.key_heads = problem.value_heads = 8;
  problem.queries = queries;
  problem.keys = 32768;
  problem.key_features = features;
  problem.value_features = value_features;
  auto& layouts = problem.layouts;
  layouts.q = layouts.k = layouts.v = layouts.out = {.type = type, .alignment = 16, .column = 1};
  return problem;
}

TEST(DecodePlan, EveryProblemFitsEveryCard) {
  for (const GpuInfo& gpu : {kH100, kRtx}) {
    for (const ElementType type : {ElementType::bfloat16, ElementType::float32}) {
      for (const int64_t queries : {1, 5, 9, 1000}) {
        for (int64_t features = 0; features <= 576; features += 16) {
          for (const int64_t value_features : {0, 65, 256, 257, 512, 576}) {
            const DecodeTiles tiles =
                plan_gpu_decode(decoding(type, queries, features, value_features), {gpu, ""}).tiles;
            ASSERT_LE(tiles.shared_bytes, gpu.shared_memory_bytes);
            ASSERT_GE(tiles.rows * tiles.row_tiles(static_cast<int>(queries)), 4 * queries);
            ASSERT_GE(tiles.columns * tiles.column_parts, value_features);
            ASSERT_LE(tiles.warp_columns, DecodeTiles::kMaxColumns);
          }
        }
      }
    }
  }
}

TEST(DecodePlan, UnderBatchInvarianceTheTilesOfKeysIgnoreTheQueries) {
  for (const GpuInfo& gpu : {kH100, kRtx}) {
    for (const ElementType type : {ElementType::bfloat16, ElementType::float32}) {
      for (int64_t features = 32; features <= 576; features += 32) {
        for (const int variant : {0, 1, 2, 3}) {
          AttentionProblem problem = decoding(type, 1, features, features);
          problem.batch_invariant = true;
          problem.values_in_keys = (variant & 1) != 0;
          if (variant >= 2) problem.layouts.k.type = problem.layouts.v.type = ElementType::float8;
          const DecodeTiles few = plan_gpu_decode(problem, {gpu, ""}).tiles;
          problem.queries = 1000;
          const DecodeTiles many = plan_gpu_decode(problem, {gpu, ""}).tiles;
          ASSERT_EQ(few.keys, many.keys);
          ASSERT_LE(few.least_shared_bytes(), few.shared_bytes);
          ASSERT_LE(many.least_shared_bytes(), many.shared_bytes);
          ASSERT_LE(many.shared_bytes, gpu.shared_memory_bytes);
        }
      }
    }
  }
}

TEST(DecodePlan, OneQueryFillsTheCardAndReadsEachKeyHeadOnce) {
  const GpuDecodePlan plan =
      plan_gpu_decode(decoding(ElementType::bfloat16, 1, 128, 128), {kH100, ""});
  EXPECT_EQ(plan.tiles.tasks(1), 8);
  EXPECT_GE(plan.blocks, kH100.multiprocessors);
  EXPECT_EQ(plan.blocks % kH100.multiprocessors, 0);
  EXPECT_GT(plan.tiles.stages[0], 1);  // loads overlap the arithmetic
}

TEST(DecodePlan, ASequenceThatIsLongerThanTheRestIsSplitOnTheCpu) {
  AttentionProblem problem = decoding(ElementType::float32, 1, 128, 128);
  problem.batch.sizes[0] = 64;
  problem.layouts.cache_lengths = {.type = ElementType::int32, .batch = {1}};
  const CpuAttentionPlan plan = plan_cpu_attention(problem, {.threads = 16});
  std::vector<std::byte> workspace(static_cast<size_t>(plan.workspace_bytes));
  std::vector<int32_t> lengths(64, 512);
  lengths[5] = 32768;
  const AttentionData data{.cache_lengths = lengths.data()};
  const auto plans = cpu::plan_sequences(problem, plan, data, {}, workspace.data());
  ASSERT_EQ(plans.size(), lengths.size());
  for (const CpuAttentionPlan& own : plans) EXPECT_EQ(own.key_splits >= 4, own.first_item == 5);
}

}  // namespace
}  // namespace attentile::test
