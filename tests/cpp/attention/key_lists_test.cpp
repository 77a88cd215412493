// Sparse attention's interface in C and C++. The Python tests cover the options and the GPU.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <vector>

#include "attentile/attentile.hpp"
#include "attention/sparse/plan.hpp"
#include "support/attention_case.hpp"
#include "support/attention_problem.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

TEST(KeyLists, Layout) {
  using T = attentile_key_lists;
  EXPECT_EQ((std::vector{offsetof(T, size), offsetof(T, indices), offsetof(T, block_queries),
                         offsetof(T, block_keys), sizeof(T)}),
            (std::vector<size_t>{0, 8, 160, 168, 176}));
}

TEST(KeyLists, DecodingFromASharedPoolPlansAlikeForAnySizeOfPool) {
  constexpr ElementType kType = ElementType::bfloat16;
  const auto workspace = [](int64_t slots, int64_t features, const GpuInfo& gpu) {
    AttentionProblem dense = make_problem(Pass::forward, kType, 1, features, 128, 128);
    dense.batch.sizes[0] = 256;
    dense.key_heads = dense.value_heads = 1;
    dense.keys = slots;
    dense.layouts.k.batch[0] = dense.layouts.v.batch[0] = 0;
    const ListShape lists{contiguous(ElementType::int32, 1, 1, 2048), 1, 2048};
    return plan_for(SparseAttentionProblem{dense, lists}, GpuTarget{gpu, ""}).workspace_bytes;
  };
  for (const GpuInfo& gpu : {kH100, kA100}) {
    for (const int64_t features : {128, 576}) {
      EXPECT_EQ(workspace(1 << 30, features, gpu), workspace(1 << 12, features, gpu));
      EXPECT_ANY_THROW(workspace((1 << 30) + 1, features, gpu));
    }
  }
}

// A dense case whose key ranges describe the two blocks that its one list names.
class ListedCase : public testing::Test {
 protected:
  static constexpr int64_t kBlock = 16;

  ListedCase() { dense_.args.key_ranges = TensorView(range_.data(), {2}).c_tensor(); }

  static MutableTensorView view(const attentile_tensor& tensor) {
    return {tensor.data, static_cast<DType>(tensor.dtype), shape_of(tensor),
            std::span(tensor.strides, tensor.rank)};
  }

  SparseAttention forward(const AttentionOptions& options = {}) const {
    const attentile_attention_args& args = dense_.args;
    return {{.q = view(args.q), .k = view(args.k), .v = view(args.v)},
            {.indices = TensorView(indices_.data(), {1, 3}),
             .block_queries = kQueries,
             .block_keys = kBlock},
            {.out = view(args.out), .lse = view(args.lse), .row_stats = view(args.row_stats)},
            options};
  }

  AttentionCase dense_{ATTENTILE_FLOAT32, {}};
  std::array<int32_t, 3> indices_ = {2, -1, 1};
  std::array<int32_t, 2> range_ = {kBlock, 3 * kBlock};
};

TEST_F(ListedCase, BothPassesFollowTheOracle) {
  const attentile_attention_gradients& gradients = dense_.gradients;
  const SparseAttention call = forward();
  const SparseAttentionBackward backward(
      call, {.out = view(gradients.out)},
      {.q = view(gradients.q), .k = view(gradients.k), .v = view(gradients.v)});
  std::vector<std::byte> workspace(std::max(call.workspace_bytes(), backward.workspace_bytes()));
  dense_.poison_results();
  call.run({.workspace = workspace});
  backward.run({.workspace = workspace});
  dense_.expect_correct();
}

TEST_F(ListedCase, ABadEntryWritesNothing) {
  indices_[2] = kKeys;
  const auto before = dense_.arena.blocks();
  EXPECT_THROW(forward().run(), Error);
  EXPECT_TRUE(dense_.arena.blocks() == before);
}

TEST_F(ListedCase, OptionsOfDenseAttentionAreRefused) {
  const SparseAttention call = forward();
  attentile_attention_args args = call.c_args();
  args.has_window_left = 1;
  EXPECT_TRUE(failed_with(attentile_sparse_attention(&args, &call.c_struct<1>(), nullptr),
                          ATTENTILE_INVALID_ARGUMENT, "a window is given"));
}

}  // namespace
}  // namespace attentile::test
