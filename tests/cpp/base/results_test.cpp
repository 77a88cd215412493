// The functions that describe results, against the shapes that the fuzzer's builders give them.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "call.hpp"
#include "support/failed_with.hpp"

namespace attentile::fuzz {
namespace {

using test::failed_with;

Sizes strides_of(const attentile_tensor& tensor) {
  return {tensor.strides, tensor.strides + tensor.rank};
}

attentile_tensor outline(const Sizes& shape, const Sizes& strides) {
  attentile_tensor tensor{};
  tensor.dtype = ATTENTILE_BFLOAT16;
  tensor.device_type = ATTENTILE_CUDA;
  tensor.device_index = 3;
  tensor.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, tensor.shape);
  std::ranges::copy(strides, tensor.strides);
  return tensor;
}

class ResultsOfEveryOperation : public testing::TestWithParam<int64_t> {};

TEST_P(ResultsOfEveryOperation, HaveTheShapesThatItsPassTakes) {
  for (int seed = 1; seed <= 40; ++seed) {
    std::vector<uint8_t> bytes(256);
    std::ranges::generate(bytes, std::minstd_rand(seed));
    const Call call(GetParam(), Call::Kind::runnable, bytes);
    int results = 0;
    for (const auto& [status, found, built] : call.describe_results()) {
      if (status != ATTENTILE_OK) continue;
      ++results;
      EXPECT_EQ(found.data, built.data);
      // A caller may give a sparse result more room than its entries need.
      const bool has_slack = found.rank == 1 && found.dtype != ATTENTILE_INT64;
      if (has_slack && found.shape[0] <= built.shape[0]) continue;
      EXPECT_EQ(shape_of(found), shape_of(built)) << "seed " << seed;
    }
    EXPECT_GT(results, 0) << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, ResultsOfEveryOperation,
                         testing::Range<int64_t>(0, Call::operations()));

TEST(Results, FollowTheQuerysMemoryOrderAndDevice) {
  attentile_attention_args args{};
  args.size = sizeof args;
  args.q = outline({1, 4, 10, 8}, {960, 8, 96, 1});  // a third of a packed [1, 10, 3, 4, 8]
  args.k = args.v = outline({5, 2, 7, 8}, {112, 56, 8, 1});
  ASSERT_EQ(attentile_attention_result(&args, &args.out), ATTENTILE_OK);
  ASSERT_EQ(attentile_attention_result(&args, &args.lse), ATTENTILE_OK);
  EXPECT_EQ(shape_of(args.out), Sizes({5, 4, 10, 8}));
  EXPECT_EQ(strides_of(args.out), Sizes({320, 8, 32, 1}));
  EXPECT_EQ(args.out.dtype, ATTENTILE_BFLOAT16);
  EXPECT_EQ(strides_of(args.lse), Sizes({40, 10, 1}));
  EXPECT_EQ(args.lse.dtype, ATTENTILE_FLOAT32);
  EXPECT_EQ(args.lse.device_type, ATTENTILE_CUDA);
  EXPECT_EQ(args.lse.device_index, 3);
}

TEST(Results, OfGradientsHaveNoGapsAndNoNegativeStrides) {
  const attentile_tensor tensor = outline({3, 2, 5}, {-2, 0, 14});
  attentile_tensor gradient{};
  ASSERT_EQ(attentile_gradient_result(&tensor, &gradient), ATTENTILE_OK);
  EXPECT_EQ(shape_of(gradient), Sizes({3, 2, 5}));
  EXPECT_EQ(strides_of(gradient), Sizes({1, 3, 6}));
  EXPECT_EQ(attentile_gradient_result(nullptr, &gradient), ATTENTILE_INVALID_ARGUMENT);
}

TEST(Results, AreOnlyWrittenWhereTheStructHasOne) {
  attentile_attention_args args{};
  args.size = offsetof(attentile_attention_args, lse);
  args.q = args.k = args.v = outline({2, 8}, {8, 1});
  attentile_tensor elsewhere{};
  for (attentile_tensor* place : {&args.q, &args.lse, &elsewhere}) {
    EXPECT_TRUE(failed_with(attentile_attention_result(&args, place), ATTENTILE_INVALID_ARGUMENT,
                            "not the address of a result"));
  }
  EXPECT_EQ(args.lse.dtype, ATTENTILE_ABSENT);
}

}  // namespace
}  // namespace attentile::fuzz
