// Attention's tangents in C and C++. The Python tests cover the options and the GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <vector>

#include "attentile/attentile.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

TEST(Tangents, Layout) {
  using T = attentile_attention_tangents;
  EXPECT_EQ((std::vector{offsetof(T, q), offsetof(T, k), offsetof(T, v), offsetof(T, bias),
                         offsetof(T, sinks), offsetof(T, alibi_slopes), offsetof(T, out),
                         offsetof(T, lse), sizeof(T)}),
            (std::vector<size_t>{8, 160, 312, 464, 616, 768, 920, 1072, 1224}));
  using D = attentile_attention_score_derivatives;
  EXPECT_EQ(
      (std::vector{offsetof(D, grad_out), offsetof(D, row_terms), offsetof(D, weight_tangents),
                   offsetof(D, gradients), offsetof(D, gradient_tangents),
                   offsetof(D, logit_gradient_tangents), offsetof(D, first_query), sizeof(D)}),
      (std::vector<size_t>{8, 160, 312, 464, 616, 768, 920, 928}));
}

using Numbers = std::vector<double>;

constexpr int64_t kQueries = 19;
constexpr int64_t kKeys = 101;
constexpr int64_t kFeatures = 7;

Numbers waves(int64_t rows, double frequency) {
  Numbers numbers(static_cast<size_t>(rows * kFeatures));
  for (size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = std::sin(frequency * static_cast<double>(i * i));
  return numbers;
}

MutableTensorView matrix(Numbers& numbers, int64_t rows) {
  return {numbers.data(), {rows, std::ssize(numbers) / rows}};
}

// A causal call whose inputs lie `step` times their tangents from where they start, and that has
// run in both directions. The derivatives are held to the differences between two of these.
struct Point {
  Numbers q_tangent = waves(kQueries, 4), k_tangent = waves(kKeys, 5), v_tangent = waves(kKeys, 6);
  Numbers q = waves(kQueries, 1), k = waves(kKeys, 2), v = waves(kKeys, 3);
  Numbers grad_out = waves(kQueries, 7);
  Numbers out = Numbers(q.size()), lse = Numbers(kQueries), row_stats = Numbers(2 * kQueries);
  Numbers weights = Numbers(kQueries * kKeys), bias = weights, grad_bias = weights;
  Attention call{{.q = matrix(q, kQueries), .k = matrix(k, kKeys), .v = matrix(v, kKeys)},
                 {.out = matrix(out, kQueries),
                  .lse = MutableTensorView(lse.data(), {kQueries}),
                  .row_stats = matrix(row_stats, kQueries),
                  .weights = matrix(weights, kQueries)},
                 {.causal = true, .bias = matrix(bias, kQueries)}};
  AttentionInputTangents tangents{.q = matrix(q_tangent, kQueries),
                                  .k = matrix(k_tangent, kKeys),
                                  .v = matrix(v_tangent, kKeys)};

  explicit Point(double step) {
    for (size_t i = 0; i < q.size(); ++i) q[i] += step * q_tangent[i];
    for (size_t i = 0; i < k.size(); ++i) k[i] += step * k_tangent[i];
    for (size_t i = 0; i < v.size(); ++i) v[i] += step * v_tangent[i];
    call.run();
    AttentionBackward(call, {.out = matrix(grad_out, kQueries)},
                      {.bias = matrix(grad_bias, kQueries)})
        .run();
  }
};

class MovingCall : public testing::Test {
 protected:
  static constexpr double kStep = 1e-5;

  void expect_slope(const Numbers& tangent, Numbers Point::*of) const {
    for (size_t i = 0; i < tangent.size(); ++i)
      ASSERT_NEAR(tangent[i], ((after_.*of)[i] - (before_.*of)[i]) / (2 * kStep), 1e-8) << i;
  }

  Point here_{0}, before_{-kStep}, after_{kStep};
  Numbers out_ = Numbers(here_.out.size(), NAN), lse_ = Numbers(kQueries, NAN);
  AttentionTangent tangent_{
      here_.call,
      here_.tangents,
      {.out = matrix(out_, kQueries), .lse = MutableTensorView(lse_.data(), {kQueries})}};
};

TEST_F(MovingCall, TangentsAreTheResultsSlopes) {
  std::vector<std::byte> workspace(tangent_.workspace_bytes());
  tangent_.run({.workspace = workspace});
  expect_slope(out_, &Point::out);
  expect_slope(lse_, &Point::lse);
  EXPECT_NE(tangent_.explain().find("tangents: q, k, v\n"), std::string::npos);
}

TEST_F(MovingCall, ScoreTangentsAreTheSlopesOfTheBackwardPass) {
  tangent_.run();
  Numbers terms(3 * kQueries);
  for (size_t i = 0; i < out_.size(); ++i) {
    double* const row = &terms[i / kFeatures * 3];
    row[0] += here_.grad_out[i] * here_.out[i];
    row[1] += here_.grad_out[i] * out_[i];
    row[2] = lse_[i / kFeatures];
  }
  Numbers weights(kQueries * kKeys, NAN);
  Numbers gradients = weights;
  Numbers moved = weights;
  AttentionScoreTangents(
      here_.call, here_.tangents,
      {.grad_out = matrix(here_.grad_out, kQueries), .row_terms = matrix(terms, kQueries)},
      {.weight_tangents = matrix(weights, kQueries),
       .gradients = matrix(gradients, kQueries),
       .gradient_tangents = matrix(moved, kQueries)})
      .run();
  expect_slope(weights, &Point::weights);
  expect_slope(moved, &Point::grad_bias);
  for (size_t i = 0; i < gradients.size(); ++i)
    ASSERT_NEAR(gradients[i], here_.grad_bias[i], 1e-13);
}

TEST_F(MovingCall, BadTangentsAreRefusedByName) {
  const auto refused = [&](const auto& change, const char* message) {
    attentile_attention_tangents tangents = tangent_.c_struct<1>();
    change(tangents);
    return failed_with(attentile_attention_tangent(&tangent_.c_args(), &tangents, nullptr),
                       ATTENTILE_INVALID_ARGUMENT, message);
  };
  EXPECT_TRUE(refused([](auto& given) { given.k = given.q; }, "the tangent of k has shape"));
  EXPECT_TRUE(refused([](auto& given) { given.sinks = given.q; }, "but sinks is absent"));
  EXPECT_TRUE(refused([](auto& given) { given.out = {}; }, "the tangent of out"));
  EXPECT_TRUE(refused([](auto& given) { given.out = given.q; }, "overlaps the tangent of q"));
  EXPECT_TRUE(std::isnan(out_.front()));
}

}  // namespace
}  // namespace attentile::test
