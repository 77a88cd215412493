#include "support/attention_case.hpp"

#include <gtest/gtest.h>

namespace attentile::test {
namespace {

double tolerance_of(int32_t type) {
  switch (type) {
    case ATTENTILE_FLOAT16:
      return 7e-4;
    case ATTENTILE_BFLOAT16:
      return 5e-3;
    case ATTENTILE_FLOAT32:
      return 2e-6;
    default:
      return 1e-14;
  }
}

void expect_close(const char* name, const attentile_tensor& actual, const Array& expected,
                  double tolerance) {
  if (actual.dtype == ATTENTILE_ABSENT) return;
  EXPECT_LE(relative_error(Array(actual), expected), tolerance) << name;
}

}  // namespace

AttentionCase::AttentionCase(int32_t type, const AttentionSizes& sizes, Order order)
    : type_(type), order_(order) {
  args.size = sizeof(args);
  gradients.size = sizeof(gradients);
  const Sizes rows = join(sizes.batch, {sizes.query_heads, sizes.queries});
  set_input(args.q, gradients.q, join(rows, {sizes.key_features}));
  set_input(args.k, gradients.k,
            join(sizes.batch, {sizes.key_heads, sizes.keys, sizes.key_features}));
  set_input(args.v, gradients.v,
            join(sizes.batch, {sizes.value_heads, sizes.keys, sizes.value_features}));
  const int32_t wide = type == ATTENTILE_FLOAT64 ? type : ATTENTILE_FLOAT32;
  args.out = result(join(rows, {sizes.value_features}));
  args.lse = result(rows, wide);
  args.row_stats = result(join(rows, {2}), wide);
  gradients.out = normal(shape_of(args.out));
}

attentile_tensor AttentionCase::result(const Sizes& shape, int32_t type) {
  return arena.allocate(type == ATTENTILE_ABSENT ? type_ : type, shape, order_);
}

attentile_tensor AttentionCase::normal(const Sizes& shape, int32_t type) {
  const attentile_tensor tensor = result(shape, type);
  std::normal_distribution<double> distribution;
  fill(tensor, [&] { return distribution(random_); });
  return tensor;
}

attentile_tensor AttentionCase::uniform(const Sizes& shape, int32_t type, double low, double high) {
  const attentile_tensor tensor = result(shape, type);
  std::uniform_real_distribution<double> distribution(low, high);
  fill(tensor, [&] { return distribution(random_); });
  return tensor;
}

void AttentionCase::set_input(attentile_tensor& input, attentile_tensor& gradient,
                              const Sizes& shape, int32_t type) {
  input = normal(shape, type);
  gradient = result(shape, type);
}

void AttentionCase::return_weights() {
  const Sizes shape = join(shape_of(args.lse), {args.k.shape[args.k.rank - 2]});
  args.weights = result(shape);
  gradients.weights = normal(shape);
}

void AttentionCase::drop_out(double probability) {
  args.dropout_p = probability;
  args.dropout_seed = uniform({1}, ATTENTILE_INT64, 0, 1e18);
  return_weights();
}

void AttentionCase::poison_results() const {
  for (const attentile_tensor& tensor :
       {args.out, args.lse, args.row_stats, args.weights, gradients.q, gradients.k, gradients.v,
        gradients.bias, gradients.sinks, gradients.alibi_slopes}) {
    Arena::poison(tensor);
  }
}

void AttentionCase::run(const attentile_context* context) const {
  ASSERT_EQ(attentile_attention(&args, context), ATTENTILE_OK) << attentile_last_error();
  ASSERT_EQ(attentile_attention_backward(&args, &gradients, context), ATTENTILE_OK)
      << attentile_last_error();
}

void AttentionCase::expect_results(const AttentionTruth& truth) const {
  const double tolerance = tolerance_of(type_);
  expect_close("out", args.out, truth.out, tolerance);
  expect_close("lse", args.lse, truth.lse, tolerance);
  expect_close("weights", args.weights, truth.weights, tolerance);
  expect_close("the gradient of q", gradients.q, truth.grad_q, 2 * tolerance);
  expect_close("the gradient of k", gradients.k, truth.grad_k, 2 * tolerance);
  expect_close("the gradient of v", gradients.v, truth.grad_v, 2 * tolerance);
  // A float64 call may have these in float32.
  const auto tolerance_for = [&](const attentile_tensor& gradient) {
    return 2 * std::max(tolerance, tolerance_of(gradient.dtype));
  };
  expect_close("the gradient of bias", gradients.bias, truth.grad_bias,
               tolerance_for(gradients.bias));
  expect_close("the gradient of sinks", gradients.sinks, truth.grad_sinks,
               tolerance_for(gradients.sinks));
  expect_close("the gradient of alibi_slopes", gradients.alibi_slopes, truth.grad_alibi_slopes,
               tolerance_for(gradients.alibi_slopes));
  EXPECT_TRUE(arena.gaps_are_untouched());
}

}  // namespace attentile::test
