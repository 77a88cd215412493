// Both passes against the oracle, through the C ABI, for every option, type and instruction set.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

#include "support/attention_case.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

struct Scenario {
  const char* name;
  void (*set_up)(AttentionCase&) = [](AttentionCase&) {};
  AttentionSizes sizes{};
  Order order = Order::contiguous;
};

// Else GoogleTest prints its bytes.
std::ostream& operator<<(std::ostream& text, const Scenario& scenario) {
  return text << scenario.name;
}

void causal(AttentionCase& call) { call.args.causal = 1; }

void set_window(AttentionCase& call, std::optional<int64_t> left, std::optional<int64_t> right) {
  call.args.has_window_left = left ? 1 : 0;
  call.args.window_left = left.value_or(0);
  call.args.has_window_right = right ? 1 : 0;
  call.args.window_right = right.value_or(0);
}

void set_offset(AttentionCase& call, int64_t offset) {
  call.args.has_query_offset = 1;
  call.args.query_offset = offset;
}

void set_bias(AttentionCase& call, const Sizes& shape, int32_t type = ATTENTILE_ABSENT) {
  call.set_input(call.args.bias, call.gradients.bias, shape, type);
}

void give_lse_gradient(AttentionCase& call) {
  call.gradients.lse = call.normal(shape_of(call.args.lse), call.args.lse.dtype);
}

// One sink's gradient is a sum of terms of either sign. A gradient of the LSE that is positive
// throughout keeps it away from zero, where a relative error would mean nothing.
void set_sinks(AttentionCase& call, int32_t type = ATTENTILE_ABSENT) {
  call.set_input(call.args.sinks, call.gradients.sinks, {call.args.q.shape[1]}, type);
  call.gradients.lse = call.uniform(shape_of(call.args.lse), call.args.lse.dtype, 1, 2);
}

void every_option(AttentionCase& call) {
  const Sizes rows = shape_of(call.args.lse);
  const int64_t keys = call.args.k.shape[2];
  const auto length = static_cast<double>(keys);
  set_window(call, keys * 3 / 4, 5);
  call.args.query_offsets = call.uniform({rows[0]}, ATTENTILE_INT32, length / 2, length);
  call.args.key_ranges = call.result({rows[0], 1, rows[2], 2}, ATTENTILE_INT32);
  fill(call.args.key_ranges,
       [&, i = 0]() mutable { return ++i % 2 == 1 ? i % 7 : length - i % 5; });
  call.args.mask = call.uniform({rows[1], rows[2], keys}, ATTENTILE_BOOL, 0, 5);
  call.args.alibi_slopes = call.uniform({rows[1]}, ATTENTILE_FLOAT32, 0, 4 / length);
  call.args.softcap = 4;
  call.args.deterministic = 1;
  set_bias(call, {rows[0], 1, rows[2], keys});
  set_sinks(call);
  call.drop_out(0.25);
}

void drop_leading_axis(attentile_tensor& tensor) {
  std::shift_left(tensor.shape, tensor.shape + tensor.rank, 1);
  std::shift_left(tensor.strides, tensor.strides + tensor.rank, 1);
  --tensor.rank;
}

void without_head_axis(AttentionCase& call) {
  for (attentile_tensor* tensor : {&call.args.q, &call.args.k, &call.args.v, &call.args.out,
                                   &call.args.lse, &call.args.row_stats, &call.gradients.out,
                                   &call.gradients.q, &call.gradients.k, &call.gradients.v}) {
    drop_leading_axis(*tensor);
  }
}

void packed_gradient(AttentionCase& call) {
  const attentile_tensor packed = call.result({2, 21, 3, 4, 16});
  int64_t part = 0;
  for (attentile_tensor* gradient : {&call.gradients.q, &call.gradients.k, &call.gradients.v}) {
    gradient->data = static_cast<std::byte*>(packed.data) +
                     part++ * packed.strides[2] * element_bytes(packed.dtype);
    std::ranges::copy(Sizes{packed.strides[0], packed.strides[3], packed.strides[1], 1},
                      gradient->strides);
  }
}

std::vector<Scenario> option_scenarios() {
  using Call = AttentionCase;
  return {
      {"plain"},
      {"scale",
       [](Call& call) {
         call.args.has_scale = 1;
         call.args.scale = -0.3;
       }},
      {"causal", causal},
      {"causal_with_more_queries_than_keys", causal, {.queries = 45, .keys = 30}},
      {"causal_top_left",
       [](Call& call) {
         causal(call);
         set_offset(call, 0);
       }},
      {"window", [](Call& call) { set_window(call, 20, 3); }},
      {"window_wider_than_any_length", [](Call& call) { set_window(call, kHuge, kHuge); }},
      {"huge_offset_and_window",
       [](Call& call) {
         set_offset(call, kHuge);
         set_window(call, kHuge - 40, std::nullopt);
       }},
      {"huge_negative_offset_and_window",
       [](Call& call) {
         set_offset(call, 30 - kHuge);
         set_window(call, 7, kHuge);
       }},
      {"offset_for_each_sequence",
       [](Call& call) {
         causal(call);
         call.args.query_offsets = call.result({2}, ATTENTILE_INT32);
         fill(call.args.query_offsets, [offset = -100.0]() mutable { return offset += 95; });
       }},
      {"key_ranges",
       [](Call& call) {
         call.args.key_ranges = call.uniform({2, 4, kQueries, 2}, ATTENTILE_INT32, -30, 140);
       }},
      {"padding_mask",
       [](Call& call) {
         call.args.mask = call.uniform({2, 1, 1, kKeys}, ATTENTILE_BOOL, 0, 3);
       }},
      {"mask_of_whole_rows",
       [](Call& call) {
         call.args.mask = call.uniform({kQueries, 1}, ATTENTILE_BOOL, 0, 2);
       }},
      {"bias",
       [](Call& call) {
         set_bias(call, {2, 4, kQueries, kKeys});
       }},
      {"broadcast_float32_bias",
       [](Call& call) {
         set_bias(call, {4, 1, kKeys}, ATTENTILE_FLOAT32);
       }},
      {"only_the_bias_gradient",
       [](Call& call) {
         set_bias(call, {kQueries, kKeys});
         call.gradients.q = call.gradients.k = call.gradients.v = {};
       }},
      {"alibi",
       [](Call& call) {
         call.args.alibi_slopes = call.uniform({2, 4}, ATTENTILE_ABSENT, 0, 0.1);
         call.gradients.alibi_slopes = call.result({2, 4});
       }},
      {"softcap", [](Call& call) { call.args.softcap = 1.5; }},
      {"float32_sinks", [](Call& call) { set_sinks(call, ATTENTILE_FLOAT32); }},
      {"lse_gradient", give_lse_gradient},
      {"weights", [](Call& call) { call.return_weights(); }},
      {"dropout", [](Call& call) { call.drop_out(0.3); }},
      {"dropout_of_everything", [](Call& call) { call.drop_out(1); }},
      {"every_option", every_option},
      {"every_option_with_one_query", every_option, {.queries = 1, .keys = 300}},
  };
}

std::vector<Scenario> shape_scenarios() {
  using Call = AttentionCase;
  const auto nothing = [](Call&) {};
  const AttentionSizes one_head = {.batch = {}, .query_heads = 1, .key_heads = 1, .value_heads = 1};
  AttentionSizes long_head = one_head;
  long_head.queries = long_head.keys = 270;
  AttentionSizes one_long_row = one_head;
  one_long_row.queries = 1;
  one_long_row.keys = 2500;
  return {
      {"one_long_head", causal, long_head},
      {"one_long_row", nothing, one_long_row},
      {"no_head_axis", without_head_axis, one_head},
      {"unequal_key_and_value_heads", causal, {.query_heads = 6, .value_heads = 3, .keys = 40}},
      {"wide_features", nothing, {.keys = 20, .key_features = 130, .value_features = 67}},
      {"one_feature", nothing, {.key_features = 1, .value_features = 1}},
      {"broadcast_batch_axes",
       [](Call& call) {
         call.set_input(call.args.q, call.gradients.q, {3, 1, 4, 5, 24});
         call.set_input(call.args.k, call.gradients.k, {2, 1, 2, 2, 9, 24});
         call.set_input(call.args.v, call.gradients.v, {2, 9, 17});
       },
       {.batch = {2, 3, 2}, .queries = 5, .keys = 9}},
      {"token_major", causal, {}, Order::token_major},
      {"padded", every_option, {}, Order::padded},
      {"column_major", every_option, {}, Order::column_major},
      {"negative_strides", every_option, {}, Order::reversed},
      {"gradient_of_a_sum", [](Call& call) { std::ranges::fill(call.gradients.out.strides, 0); }},
      {"packed_gradient",
       packed_gradient,
       {.key_heads = 4,
        .value_heads = 4,
        .queries = 21,
        .keys = 21,
        .key_features = 16,
        .value_features = 16}},
      {"no_batch_item",
       [](Call& call) {
         call.set_input(call.args.k, call.gradients.k, {1, 2, kKeys, 24});
       },
       {.batch = {0}}},
      {"no_query_head", nothing, {.query_heads = 0}},
      {"no_query", [](Call& call) { set_sinks(call); }, {.queries = 0}},
      {"no_key", nothing, {.keys = 0}},
      {"no_key_but_sinks", [](Call& call) { set_sinks(call); }, {.keys = 0}},
      {"no_key_feature", causal, {.key_features = 0}},
      {"no_value_feature", give_lse_gradient, {.value_features = 0}},
  };
}

class AttentionMatchesOracle : public testing::TestWithParam<std::tuple<Scenario, int32_t>> {};

TEST_P(AttentionMatchesOracle, OnEveryInstructionSet) {
  const auto& [scenario, type] = GetParam();
  AttentionCase call(type, scenario.sizes, scenario.order);
  scenario.set_up(call);
  // More workers than cores, so that work is split in the same way on every machine.
  attentile_context context{};
  context.size = sizeof(context);
  context.threads = 3;

  // The first family's dropped weights are the truth for the others, which must drop the same.
  std::optional<AttentionTruth> truth;
  for (const std::string& family : cpu_families()) {
    SCOPED_TRACE(family);
    const ForcedFamily forced(family);
    call.poison_results();
    ASSERT_NO_FATAL_FAILURE(call.run(&context));
    if (!truth) truth = attention_oracle(call.args, call.gradients);
    call.expect_results(*truth);
  }
  EXPECT_TRUE(truth.has_value());
}

auto in_every_type(const std::vector<Scenario>& scenarios) {
  return testing::Combine(testing::ValuesIn(scenarios),
                          testing::Values<int32_t>(ATTENTILE_FLOAT32, ATTENTILE_FLOAT16,
                                                   ATTENTILE_BFLOAT16, ATTENTILE_FLOAT64));
}

std::string name_of(const testing::TestParamInfo<AttentionMatchesOracle::ParamType>& test) {
  constexpr const char* kSuffixes[] = {"", "_float32", "_float16", "_bfloat16", "_float64"};
  return std::string(std::get<0>(test.param).name) + kSuffixes[std::get<1>(test.param)];
}

INSTANTIATE_TEST_SUITE_P(Options, AttentionMatchesOracle, in_every_type(option_scenarios()),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Shapes, AttentionMatchesOracle, in_every_type(shape_scenarios()), name_of);

// The oracle takes the dropped weights on trust.
TEST(Dropout, DropsItsShareOfTheWeightsAndFollowsTheSeed) {
  AttentionCase call;
  call.drop_out(0.3);
  call.run();
  const Array first(call.args.weights);
  const auto count = static_cast<double>(first.values.size());
  const auto dropped = static_cast<double>(std::ranges::count(first.values, 0));
  EXPECT_NEAR(dropped / count, 0.3, 4 * std::sqrt(0.3 * 0.7 / count));

  ++*static_cast<int64_t*>(call.args.dropout_seed.data);
  call.run();
  EXPECT_NE(Array(call.args.weights).values, first.values);
}

}  // namespace
}  // namespace attentile::test
