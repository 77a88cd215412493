// attentile.hpp: each field reaches its place in the C structs, and misuse does not compile.
#include <gtest/gtest.h>

#include <array>
#include <type_traits>
#include <vector>

#include "attentile/attentile.hpp"
#include "support/attention_case.hpp"

namespace attentile::test {
namespace {

struct Half {
  uint16_t bits;
};

}  // namespace
}  // namespace attentile::test

template <>
struct attentile::DTypeOf<attentile::test::Half> {
  static constexpr DType value = DType::float16;
};

namespace attentile::test {
namespace {

static_assert(std::is_constructible_v<TensorView, const float*, Axes>);
static_assert(!std::is_constructible_v<MutableTensorView, const float*, Axes>);
static_assert(!std::is_constructible_v<TensorView, const uint16_t*, Axes>);
static_assert(std::is_convertible_v<MutableTensorView, TensorView>);
static_assert(!std::is_constructible_v<MutableTensorView, TensorView>);
static_assert(!std::is_default_constructible_v<AttentionResults>);

MutableTensorView typed(const attentile_tensor& tensor) {
  return {tensor.data, static_cast<DType>(tensor.dtype), shape_of(tensor),
          std::span(tensor.strides, tensor.rank)};
}

AttentionInputs inputs_of(const attentile_attention_args& args) {
  return {.q = typed(args.q), .k = typed(args.k), .v = typed(args.v)};
}

TEST(CppHeader, ViewsTakeTheirTypeAndStrides) {
  std::array<Half, 24> data{};
  const attentile_tensor view =
      TensorView(data.data(), {2, 3, 4}, Device::cuda(3)).transposed(0, 1).c_tensor();
  EXPECT_EQ(view.data, data.data());
  EXPECT_EQ(view.dtype, ATTENTILE_FLOAT16);
  EXPECT_EQ(view.device_type, ATTENTILE_CUDA);
  EXPECT_EQ(view.device_index, 3);
  EXPECT_EQ(shape_of(view), (Sizes{3, 2, 4}));
  EXPECT_EQ(Sizes(view.strides, view.strides + 3), (Sizes{4, 12, 1}));
}

TEST(CppHeader, MalformedViewsThrow) {
  const float data = 0;
  EXPECT_THROW(TensorView(&data, Sizes(9, 1)), Error);
  EXPECT_THROW(TensorView(&data, {1, 1}, {1}), Error);
  EXPECT_THROW(static_cast<void>(TensorView(&data, {1, 1}).transposed(0, 2)), Error);
}

TEST(CppHeader, FailuresThrowTheStatusAndTheMessage) {
  const AttentionCase call;
  const Attention attention(inputs_of(call.args), {.out = typed(call.args.out)});
  std::array<std::byte, 1> workspace{};
  try {
    attention.run({.workspace = workspace});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), ATTENTILE_WORKSPACE_TOO_SMALL);
    EXPECT_TRUE(std::string(error.what()).starts_with("attention: the workspace has 1 bytes"));
  }
}

TEST(CppHeader, EveryOptionMatchesTheOracle) {
  // The C structs hold the tensors, and tell the oracle what the options below mean.
  AttentionCase call(ATTENTILE_FLOAT64);
  attentile_attention_args& args = call.args;
  attentile_attention_gradients& gradients = call.gradients;
  args.has_scale = args.has_window_left = args.has_window_right = 1;
  args.scale = 0.3;
  args.window_left = 50;
  args.window_right = 2;
  args.softcap = 5;
  args.query_offsets = call.uniform({2}, ATTENTILE_INT32, 40, 80);
  args.key_ranges = call.uniform({kQueries, 2}, ATTENTILE_INT32, 0, kKeys);
  args.mask = call.uniform({kKeys}, ATTENTILE_BOOL, 0, 4);
  args.alibi_slopes = call.uniform({4}, ATTENTILE_FLOAT32, 0, 0.1);
  gradients.alibi_slopes = call.result({4}, ATTENTILE_FLOAT32);
  call.set_input(args.bias, gradients.bias, {kQueries, kKeys});
  call.set_input(args.sinks, gradients.sinks, {4});
  call.drop_out(0.2);
  gradients.lse = call.normal(shape_of(args.lse));

  const Attention forward(inputs_of(args),
                          {.out = typed(args.out),
                           .lse = typed(args.lse),
                           .row_stats = typed(args.row_stats),
                           .weights = typed(args.weights)},
                          {.scale = 0.3,
                           .window = {.left = 50, .right = 2},
                           .query_offsets = typed(args.query_offsets),
                           .key_ranges = typed(args.key_ranges),
                           .mask = typed(args.mask),
                           .bias = typed(args.bias),
                           .alibi_slopes = typed(args.alibi_slopes),
                           .softcap = 5,
                           .sinks = typed(args.sinks),
                           .dropout = Dropout{.p = 0.2, .seed = typed(args.dropout_seed)}});
  const AttentionBackward backward(forward,
                                   {.out = typed(gradients.out),
                                    .lse = typed(gradients.lse),
                                    .weights = typed(gradients.weights)},
                                   {.q = typed(gradients.q),
                                    .k = typed(gradients.k),
                                    .v = typed(gradients.v),
                                    .bias = typed(gradients.bias),
                                    .sinks = typed(gradients.sinks),
                                    .alibi_slopes = typed(gradients.alibi_slopes)});

  std::vector<std::byte> workspace(forward.workspace_bytes());
  forward.run({.workspace = workspace});
  workspace.resize(backward.workspace_bytes());
  backward.run({.workspace = workspace});
  call.expect_correct();
  EXPECT_TRUE(backward.explain().starts_with("operation: attention backward\n"));
}

TEST(CppHeader, ExplainShowsTheRemainingOptions) {
  const AttentionCase call;
  const std::string text = Attention(inputs_of(call.args), {.out = typed(call.args.out)},
                                     {.causal = true, .query_offset = 0, .deterministic = true})
                               .explain({.threads = 1});
  EXPECT_NE(text.find("causal, query_offset 0, deterministic\n"), std::string::npos) << text;
  EXPECT_NE(text.find("threads: 1\n"), std::string::npos) << text;
}

TEST(CppHeader, InfoStartsWithTheVersion) {
  EXPECT_TRUE(info().starts_with("version: " + version() + "\n")) << info();
}

}  // namespace
}  // namespace attentile::test
