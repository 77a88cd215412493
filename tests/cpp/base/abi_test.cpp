// Pins the C ABI. A number here never changes; new fields only add lines.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "support/attention_case.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

using Offsets = std::vector<size_t>;

TEST(Abi, Enumerations) {
  const auto counts_from_zero = [](std::initializer_list<int> values) {
    int expected = 0;
    for (const int value : values) EXPECT_EQ(value, expected++);
  };
  counts_from_zero({ATTENTILE_OK, ATTENTILE_INVALID_ARGUMENT, ATTENTILE_INVALID_TYPE,
                    ATTENTILE_UNSUPPORTED, ATTENTILE_WORKSPACE_TOO_SMALL, ATTENTILE_OUT_OF_MEMORY,
                    ATTENTILE_DEVICE_ERROR, ATTENTILE_INTERNAL_ERROR});
  counts_from_zero({ATTENTILE_ABSENT, ATTENTILE_FLOAT32, ATTENTILE_FLOAT16, ATTENTILE_BFLOAT16,
                    ATTENTILE_FLOAT64, ATTENTILE_BOOL, ATTENTILE_INT32, ATTENTILE_INT64,
                    ATTENTILE_FLOAT8_E4M3FN});
  counts_from_zero({ATTENTILE_CPU, ATTENTILE_CUDA});
}

TEST(Abi, TensorLayout) {
  using T = attentile_tensor;
  EXPECT_EQ((Offsets{offsetof(T, data), offsetof(T, dtype), offsetof(T, device_type),
                     offsetof(T, device_index), offsetof(T, rank), offsetof(T, shape),
                     offsetof(T, strides), sizeof(T)}),
            (Offsets{0, 8, 12, 16, 20, 24, 88, 152}));
}

TEST(Abi, ContextLayout) {
  using T = attentile_context;
  EXPECT_EQ(
      (Offsets{offsetof(T, size), offsetof(T, workspace), offsetof(T, workspace_bytes),
               offsetof(T, stream), offsetof(T, parallel_for), offsetof(T, pool),
               offsetof(T, threads), offsetof(T, allocate), offsetof(T, allocator), sizeof(T)}),
      (Offsets{0, 8, 16, 24, 32, 40, 48, 56, 64, 72}));
}

TEST(Abi, AttentionArgsLayout) {
  using T = attentile_attention_args;
  EXPECT_EQ(
      (Offsets{offsetof(T, size), offsetof(T, q), offsetof(T, k), offsetof(T, v), offsetof(T, out),
               offsetof(T, lse), offsetof(T, row_stats), offsetof(T, weights),
               offsetof(T, query_offsets), offsetof(T, key_ranges), offsetof(T, mask),
               offsetof(T, bias), offsetof(T, alibi_slopes), offsetof(T, sinks),
               offsetof(T, dropout_seed)}),
      (Offsets{0, 8, 160, 312, 464, 616, 768, 920, 1072, 1224, 1376, 1528, 1680, 1832, 1984}));
  EXPECT_EQ(
      (Offsets{offsetof(T, scale), offsetof(T, softcap), offsetof(T, dropout_p),
               offsetof(T, query_offset), offsetof(T, window_left), offsetof(T, window_right),
               offsetof(T, has_scale), offsetof(T, has_query_offset), offsetof(T, has_window_left),
               offsetof(T, has_window_right), offsetof(T, causal), offsetof(T, deterministic),
               offsetof(T, batch_invariant), sizeof(T)}),
      (Offsets{2136, 2144, 2152, 2160, 2168, 2176, 2184, 2188, 2192, 2196, 2200, 2204, 2208,
               2216}));
}

TEST(Abi, AttentionGradientsLayout) {
  using T = attentile_attention_gradients;
  EXPECT_EQ((Offsets{offsetof(T, size), offsetof(T, out), offsetof(T, lse), offsetof(T, weights),
                     offsetof(T, q), offsetof(T, k), offsetof(T, v), offsetof(T, bias),
                     offsetof(T, sinks), offsetof(T, alibi_slopes), offsetof(T, partial_rows),
                     sizeof(T)}),
            (Offsets{0, 8, 160, 312, 464, 616, 768, 920, 1072, 1224, 1376, 1384}));
}

// The struct as a program built with a shorter one has it: other data follows.
template <typename Struct>
Struct shortened(Struct whole, size_t size) {
  whole.size = size;
  std::memset(reinterpret_cast<std::byte*>(&whole) + size, 0xff, sizeof(Struct) - size);
  return whole;
}

TEST(Abi, FieldsThatAShorterStructLacksAreZero) {
  const AttentionCase call;
  const auto args = shortened(call.args, offsetof(attentile_attention_args, weights));
  const auto gradients = shortened(call.gradients, offsetof(attentile_attention_gradients, bias));
  const auto context = shortened(attentile_context{}, offsetof(attentile_context, stream));
  ASSERT_EQ(attentile_attention(&args, &context), ATTENTILE_OK) << attentile_last_error();
  ASSERT_EQ(attentile_attention_backward(&args, &gradients, &context), ATTENTILE_OK);
  call.expect_correct();
}

TEST(Abi, ALongerStructWorksUnlessItSetsAnUnknownField) {
  AttentionCase call;
  struct {
    attentile_attention_args known;
    int64_t unknown;
  } newer = {call.args, 1};
  newer.known.size = sizeof(newer);

  const auto before = call.arena.blocks();
  EXPECT_TRUE(failed_with(attentile_attention(&newer.known, nullptr), ATTENTILE_UNSUPPORTED,
                          "needs a newer library"));
  EXPECT_TRUE(call.arena.blocks() == before);

  newer.unknown = 0;
  ASSERT_EQ(attentile_attention(&newer.known, nullptr), ATTENTILE_OK);
  ASSERT_EQ(attentile_attention_backward(&newer.known, &call.gradients, nullptr), ATTENTILE_OK);
  call.expect_correct();
}

}  // namespace
}  // namespace attentile::test
