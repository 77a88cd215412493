// The pieces that validation is built from, and what it hands to the back ends.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "attention/validate.hpp"
#include "base/validation/overlap.hpp"
#include "support/attention_case.hpp"

namespace attentile::test {
namespace {

attentile_tensor view_at(void* data, int32_t dtype, const Sizes& shape, const Sizes& strides) {
  attentile_tensor view{};
  view.data = data;
  view.dtype = dtype;
  view.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, view.shape);
  std::ranges::copy(strides, view.strides);
  return view;
}

// Small views, all in one buffer, whose bytes can simply be listed.
class RandomViews {
 public:
  attentile_tensor next() {
    const int32_t dtype =
        std::array{ATTENTILE_BOOL, ATTENTILE_FLOAT16, ATTENTILE_FLOAT32}[pick(0, 2)];
    Sizes shape(pick(0, 4));
    Sizes strides(shape.size());
    std::ranges::generate(shape, [&] { return pick(1, 4); });
    std::ranges::generate(strides, [&] { return pick(-20, 20); });
    return view_at(&buffer_[buffer_.size() / 2 + pick(0, 20) * element_bytes(dtype)], dtype, shape,
                   strides);
  }

 private:
  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  alignas(8) std::array<std::byte, 4096> buffer_{};
  std::mt19937 random_{1};
};

std::multiset<std::byte*> bytes_of(const attentile_tensor& view) {
  std::multiset<std::byte*> bytes;
  for_each_element(view, [&](std::byte* element) {
    for (int64_t i = 0; i < element_bytes(view.dtype); ++i) bytes.insert(element + i);
  });
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  constexpr int kTrials = 10000;
  RandomViews views;
  int with_itself = 0;
  int with_another = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const attentile_tensor a = views.next();
    const attentile_tensor b = views.next();
    const auto bytes = bytes_of(a);
    const bool repeats = std::adjacent_find(bytes.begin(), bytes.end()) != bytes.end();
    const bool shares =
        std::ranges::any_of(bytes_of(b), [&](std::byte* byte) { return bytes.contains(byte); });
    ASSERT_EQ(overlaps_itself({"a", &a}), repeats) << "trial " << trial;
    ASSERT_EQ(overlap({"a", &a}, {"b", &b}), shares) << "trial " << trial;
    with_itself += repeats ? 1 : 0;
    with_another += shares ? 1 : 0;
  }
  for (const int count : {with_itself, with_another}) {
    EXPECT_GT(count, kTrials / 20);
    EXPECT_LT(count, kTrials / 2);
  }
}

TEST(Overlap, IsExactOnTheSlicesOfAHugePackedBuffer) {
  constexpr int64_t kTokens = 1 << 24;
  constexpr int64_t kWidth = 32 * 128;
  std::array<float, 2 * kWidth> start{};
  const auto slice = [&](int64_t offset) {
    return view_at(&start.at(offset), ATTENTILE_FLOAT32, {64, 32, kTokens, 128},
                   {kTokens * 3 * kWidth, 128, 3 * kWidth, 1});
  };
  const attentile_tensor q = slice(0);
  const attentile_tensor k = slice(kWidth);
  const attentile_tensor one_early = slice(kWidth - 1);
  EXPECT_FALSE(overlaps_itself({"q", &q}));
  EXPECT_FALSE(overlap({"q", &q}, {"k", &k}));
  EXPECT_TRUE(overlap({"q", &q}, {"k", &one_early}));
}

AttentionProblem problem_of(const AttentionCase& call) {
  return ValidatedAttention(&call.args).problem();
}

Sizes batch_of(const AttentionProblem& problem) {
  return {problem.batch.sizes, problem.batch.sizes + problem.batch.axes};
}

TEST(AttentionProblem, MergesBatchAxesWhereEveryTensorAllowsIt) {
  AttentionCase call(ATTENTILE_FLOAT32, {.batch = {2, 1, 3, 4}, .queries = 2, .keys = 5});
  EXPECT_EQ(batch_of(problem_of(call)), (Sizes{24}));
  call.args.mask = call.result({2, 1, 1, 1, 1, 1, 5}, ATTENTILE_BOOL);
  const AttentionProblem problem = problem_of(call);
  EXPECT_EQ(batch_of(problem), (Sizes{2, 12}));
  EXPECT_EQ(problem.layouts.mask.batch_offset(problem.batch, 11), 0);
  EXPECT_EQ(problem.layouts.mask.batch_offset(problem.batch, 12), 5);
  EXPECT_EQ(problem.layouts.q.batch_offset(problem.batch, 13), 13 * call.args.q.strides[3]);
}

TEST(AttentionProblem, IgnoresTheStrideOfAnAxisOfSizeOne) {
  AttentionCase call(ATTENTILE_FLOAT32, {.queries = 1});
  call.args.q.strides[2] = INT64_MIN;
  EXPECT_EQ(problem_of(call).layouts.q.row, 0);
}

TEST(AttentionProblem, ReportsAlignment) {
  EXPECT_EQ(problem_of(AttentionCase(ATTENTILE_FLOAT16)).layouts.q.alignment, 16);
  EXPECT_EQ(problem_of(AttentionCase(ATTENTILE_FLOAT16, {}, Order::padded)).layouts.q.alignment, 2);
}

TEST(AttentionProblem, HasABandOnlyIfItHidesAKey) {
  for (const int64_t queries : {1, 2}) {
    AttentionCase call(ATTENTILE_FLOAT32, {.queries = queries});
    call.args.causal = 1;
    EXPECT_EQ(problem_of(call).band.bounded(), queries == 2);
  }
  for (const int64_t left : {kKeys - 2, kKeys - 1}) {
    AttentionCase call;
    call.args.has_window_left = 1;
    call.args.window_left = left;
    EXPECT_EQ(problem_of(call).band.bounded(), left == kKeys - 2);
  }
}

TEST(AttentionProblem, AllowsNullDataInEmptyTensors) {
  AttentionCase call(ATTENTILE_FLOAT32, {.keys = 0});
  call.args.k.data = call.args.v.data = call.gradients.k.data = call.gradients.v.data = nullptr;
  call.run();
  call.expect_correct();
}

TEST(Argument, AnAbsentOneHasNoAxesWhateverItsFieldsHold) {
  attentile_tensor view{};
  view.rank = 1000;
  const Argument absent("x", &view);
  EXPECT_EQ(absent.rank(), 0);
  EXPECT_EQ(absent.size_from_end(2), 1);
}

}  // namespace
}  // namespace attentile::test
