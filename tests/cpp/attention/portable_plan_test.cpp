// The portable kernels' plans, for cards that need not be present.
#include "attention/plans/portable_plan.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "attention/plans/gpu_plan.hpp"
#include "attention/plans/portable_tiles.hpp"
#include "support/attention_problem.hpp"

namespace attentile {
namespace {

void add_shared_bias(AttentionProblem& problem) {
  AttentionLayouts& layouts = problem.layouts;
  layouts.bias = contiguous(problem.type(), 8, problem.queries, problem.keys);
  layouts.bias.batch[0] = 0;
  if (problem.pass == Pass::backward) layouts.grad_bias = layouts.bias;
}

PortableAttentionPlan plan_for(const AttentionProblem& problem, const GpuInfo& gpu) {
  WorkspaceLayout workspace;
  CommonGpuPlan common = plan_common_passes(problem, {gpu, ""}, workspace);
  if (problem.pass == Pass::backward) plan_backward_preparation(problem, gpu, common, workspace);
  return plan_portable_attention(problem, gpu, common, workspace);
}

// Notes which entries of a list are chosen, and checks that each suits its problem.
template <const auto& kList>
class Choices {
 public:
  const PortableTiles& check(int index, const AttentionProblem& problem, const GpuInfo& gpu) {
    const auto& tiles = kList.at(static_cast<size_t>(index));
    chosen_.insert(index);
    EXPECT_LE(shared_bytes_of(tiles), gpu.shared_memory_bytes);
    EXPECT_EQ(tiles.split(), problem.type() == ElementType::float32);
    EXPECT_TRUE(tiles.products() == Products::mma || gpu.compute_capability == 90);
    EXPECT_TRUE(tiles.general() || !problem.layouts.bias.present());
    EXPECT_TRUE(tiles.wide() ||
                tiles.features >= larger(problem.key_features, problem.value_features));
    return tiles;
  }

  void check(const std::optional<PortableLaunch>& launch, const AttentionProblem& problem,
             const GpuInfo& gpu, int64_t columns) {
    if (!launch) return;
    const PortableTiles& tiles = check(launch->tiles, problem, gpu);
    EXPECT_GE(launch->column_blocks * tiles.features, columns);
    EXPECT_GE(launch->schedule.tiles_per_head * tiles.kept, problem.queries);
  }

  bool all_were_chosen() const { return chosen_.size() == kList.size(); }

 private:
  std::set<int> chosen_;
};

std::vector<AttentionProblem> many_problems() {
  std::vector<AttentionProblem> problems;
  for (const ElementType type :
       {ElementType::float32, ElementType::float16, ElementType::bfloat16}) {
    for (int64_t features = 1; features <= 512; ++features) {
      for (const int64_t value_features : {features, int64_t{8}, 513 - features}) {
        for (const Pass pass : {Pass::forward, Pass::backward}) {
          AttentionProblem problem = make_problem(pass, type, 300, features, value_features);
          problem.deterministic = value_features == 8;
          problems.push_back(problem);
          add_shared_bias(problem);
          (pass == Pass::forward ? problem.layouts.weights : problem.layouts.grad_weights) =
              contiguous(type, 8, 300, 300);
          problems.push_back(problem);
        }
      }
    }
  }
  return problems;
}

TEST(PortablePlan, EveryProblemFitsEveryCardAndEveryKernelIsUsed) {
  Choices<portable_tiles::kForward> forward;
  Choices<portable_tiles::kQueryGradient> query_gradient;
  Choices<portable_tiles::kKeyGradients> key_gradients;
  Choices<portable_tiles::kWeights> weights;
  Choices<portable_tiles::kBiasGradient> bias_gradient;
  for (const AttentionProblem& problem : many_problems()) {
    for (const GpuInfo& gpu : {kRtx, kA100, kH100}) {
      const PortableAttentionPlan plan = plan_for(problem, gpu);
      const bool backward = problem.pass == Pass::backward;
      ASSERT_EQ(plan.forward.has_value(), !backward);
      ASSERT_EQ(plan.key_gradients.has_value(), backward);
      ASSERT_EQ(plan.query_gradient.has_value(), backward && !plan.sums_queries);
      ASSERT_EQ(plan.weights.has_value(), problem.layouts.bias.present());
      ASSERT_EQ(plan.bias_gradient.has_value(), problem.layouts.grad_bias.present());
      ASSERT_FALSE(plan.sums_queries && problem.deterministic);
      forward.check(plan.forward, problem, gpu, problem.value_features);
      query_gradient.check(plan.query_gradient, problem, gpu, problem.key_features);
      key_gradients.check(plan.key_gradients, problem, gpu,
                          larger(problem.key_features, problem.value_features));
      weights.check(plan.weights, problem, gpu, 1);
      if (plan.bias_gradient) bias_gradient.check(plan.bias_gradient->tiles, problem, gpu);
    }
  }
  EXPECT_TRUE(forward.all_were_chosen());
  EXPECT_TRUE(query_gradient.all_were_chosen());
  EXPECT_TRUE(key_gradients.all_were_chosen());
  EXPECT_TRUE(weights.all_were_chosen());
  EXPECT_TRUE(bias_gradient.all_were_chosen());
}

TEST(PortablePlan, WorkspaceIsLinearInTheLength) {
  for (const ElementType type : {ElementType::float32, ElementType::bfloat16}) {
    const auto bytes = [&](int64_t tokens) {
      return plan_gpu_attention(make_problem(Pass::backward, type, tokens, 512, 512), {kRtx, ""})
          .workspace_bytes;
    };
    EXPECT_LE(bytes(65536), 8 * bytes(8192));
  }
}

TEST(PortablePlan, LargeSharedBiasIsSummedInRegisters) {
  AttentionProblem problem = make_problem(Pass::backward, ElementType::bfloat16, 4096, 128, 128);
  add_shared_bias(problem);
  const auto launch = plan_for(problem, kH100).bias_gradient.value_or(PortableBiasGradientLaunch{});
  EXPECT_EQ(launch.summed.count(), 4);
  EXPECT_FALSE(launch.sums_offset);
}

TEST(PortablePlan, SmallBiasIsSharedAmongBlocks) {
  AttentionProblem problem = make_problem(Pass::backward, ElementType::bfloat16, 4096, 128, 128);
  problem.layouts.bias =
      problem.layouts.grad_bias = {.type = problem.type(), .alignment = 16, .column = 1};
  const auto launch = plan_for(problem, kH100).bias_gradient.value_or(PortableBiasGradientLaunch{});
  EXPECT_GE(launch.blocks(), kH100.multiprocessors);
  EXPECT_TRUE(launch.sums_offset);
}

TEST(PortablePlan, ScoreTilesNumberEachPlaceOnce) {
  const ScoreTiles tiles{2, 3, 5, 7};
  unsigned index = 0;
  for (; index < tiles.count(); ++index) {
    const ScoreTiles at = tiles.at(index);
    EXPECT_TRUE(at.heads < 3 && at.queries < 5 && at.keys < 7);
    EXPECT_EQ(((at.items * 3 + at.heads) * 5 + at.queries) * 7 + at.keys, index);
  }
}

TEST(PortablePlan, HopperBorrowsTheGradientOfABiasWithOneRow) {
  AttentionProblem problem = make_problem(Pass::backward, ElementType::bfloat16, 512, 64, 64);
  add_shared_bias(problem);
  problem.layouts.bias.row = problem.layouts.grad_bias.row = 0;
  const GpuAttentionPlan plan = plan_gpu_attention(problem, {kH100, ""});
  const PortableAttentionPlan borrowed = plan.portable.value_or(PortableAttentionPlan{});
  EXPECT_TRUE(plan.hopper && borrowed.bias_gradient);
  EXPECT_FALSE(borrowed.key_gradients || borrowed.query_gradient);
}

TEST(PortablePlan, ForcingTheFamilyRulesOutWgmma) {
  const AttentionProblem problem = make_problem(Pass::backward, ElementType::float32, 512, 64, 64);
  EXPECT_NE(describe(plan_gpu_attention(problem, {kH100, ""})).find("with wgmma"),
            std::string::npos);
  EXPECT_EQ(describe(plan_gpu_attention(problem, {kH100, "sm80"})).find("with wgmma"),
            std::string::npos);
}

}  // namespace
}  // namespace attentile
