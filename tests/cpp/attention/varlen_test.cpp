// Packed sequences from C and C++. The Python tests cover the options and the GPU.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "attentile/attentile.hpp"
#include "attention/packed/tile_map.hpp"
#include "support/attention_case.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

TEST(Varlen, SequencesLayout) {
  using T = attentile_sequences;
  EXPECT_EQ((std::vector{offsetof(T, size), offsetof(T, cu_seqlens_q), offsetof(T, cu_seqlens_k),
                         offsetof(T, max_seqlen_q), offsetof(T, max_seqlen_k), sizeof(T)}),
            (std::vector<size_t>{0, 8, 160, 312, 320, 328}));
}

TEST(Varlen, TheBoundOnTilesIsTight) {
  constexpr int kTile = 4;
  for (int tokens = 0; tokens < 20; ++tokens) {
    int most = 0;
    for (int first = 0; first <= tokens; ++first) {
      for (int second = 0; first + second <= tokens; ++second) {
        most = std::max(most, ceil_div(first, kTile) + ceil_div(second, kTile) +
                                  ceil_div(tokens - first - second, kTile));
      }
    }
    EXPECT_EQ(varlen::most_tiles(tokens, 3, kTile), most) << tokens;
  }
}

// A dense case without a batch, whose key ranges describe two causal sequences.
class PackedCase : public testing::Test {
 protected:
  PackedCase() {
    for (int32_t query = 0; query < kQueries; ++query) {
      const int sequence = query < query_offsets_[1] ? 0 : 1;
      ranges_[2 * query] = key_offsets_[sequence];
      ranges_[2 * query + 1] =
          key_offsets_[sequence + 1] - query_offsets_[sequence + 1] + query + 1;
    }
    dense_.args.key_ranges = TensorView(ranges_.data(), {kQueries, 2}).c_tensor();
  }

  static MutableTensorView view(const attentile_tensor& tensor) {
    return {tensor.data, static_cast<DType>(tensor.dtype), shape_of(tensor),
            std::span(tensor.strides, tensor.rank)};
  }
  static MutableTensorView packed(const attentile_tensor& tensor) {
    return view(tensor).transposed(0, 1);
  }

  VarlenAttention forward() const {
    const attentile_attention_args& args = dense_.args;
    return {{.q = packed(args.q), .k = packed(args.k), .v = packed(args.v)},
            {.cu_seqlens_q = TensorView(query_offsets_.data(), {3}),
             .cu_seqlens_k = TensorView(key_offsets_.data(), {3})},
            {.out = packed(args.out), .lse = view(args.lse), .row_stats = view(args.row_stats)},
            {.causal = true}};
  }

  AttentionCase dense_{ATTENTILE_FLOAT32, {.batch = {}}};
  std::array<int32_t, 3> query_offsets_ = {0, 7, kQueries};
  std::array<int32_t, 3> key_offsets_ = {0, 60, kKeys};
  std::array<int32_t, 2 * kQueries> ranges_{};
};

TEST_F(PackedCase, BothPassesFollowTheOracle) {
  const attentile_attention_gradients& gradients = dense_.gradients;
  const VarlenAttention call = forward();
  const VarlenAttentionBackward backward(
      call, {.out = packed(gradients.out)},
      {.q = packed(gradients.q), .k = packed(gradients.k), .v = packed(gradients.v)});
  std::vector<std::byte> workspace(std::max(call.workspace_bytes(), backward.workspace_bytes()));
  dense_.poison_results();
  call.run({.workspace = workspace});
  backward.run({.workspace = workspace});
  dense_.expect_correct();
  EXPECT_NE(backward.explain().find("sequences: 2"), std::string::npos);
}

TEST_F(PackedCase, ABadOffsetWritesNothing) {
  key_offsets_[2] = kKeys + 1;
  const auto before = dense_.arena.blocks();
  EXPECT_THROW(forward().run(), Error);
  EXPECT_TRUE(dense_.arena.blocks() == before);
}

TEST_F(PackedCase, KeyRangesAreRefused) {
  attentile_sequences sequences{};
  sequences.size = sizeof(sequences);
  EXPECT_TRUE(failed_with(attentile_attention_varlen(&dense_.args, &sequences, nullptr),
                          ATTENTILE_INVALID_ARGUMENT, "key_ranges is given"));
}

}  // namespace
}  // namespace attentile::test
