// Linear attention from C++, and its plans for GPUs that this machine need not have.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <set>
#include <tuple>
#include <vector>

#include "attentile/attentile.hpp"
#include "linear/plan.hpp"
#include "linear/sweep_task.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;

// Two tokens and one feature, so that every figure can be worked out by hand.
TEST(LinearAttention, BothPassesOfTheRecurrence) {
  const Floats q = {1, 2};
  const Floats k = {3, -4};
  const Floats v = {5, 6};
  const Floats log_decay = {0, -INFINITY};
  const Floats initial_kv = {10};
  const Floats ones = {1, 1};
  Floats out(2);
  Floats final_kv(1);
  const LinearAttention forward(
      {.q = {q.data(), {2, 1}}, .k = {k.data(), {2, 1}}, .v = {v.data(), {2, 1}}},
      {.out = {out.data(), {2, 1}}, .final_state = {.kv = {{final_kv.data(), {1, 1}}}}},
      {.causal = true,
       .scale = 2,
       .log_decay = {{log_decay.data(), {2}}},
       .initial_state = {.kv = {{initial_kv.data(), {1, 1}}}}});
  forward.run();
  EXPECT_EQ(out, (Floats{50, -96}));
  EXPECT_EQ(final_kv, Floats{-24});

  std::array<Floats, 4> found;
  found.fill(Floats(2));
  const LinearAttentionBackward backward(forward, {.out = {ones.data(), {2, 1}}},
                                         {.q = {{found[0].data(), {2, 1}}},
                                          .k = {{found[1].data(), {2, 1}}},
                                          .v = {{found[2].data(), {2, 1}}},
                                          .log_decay = {{found[3].data(), {2}}}});
  std::vector<std::byte> workspace(backward.workspace_bytes());
  backward.run({.workspace = workspace});
  EXPECT_EQ(found, (std::array<Floats, 4>{{{50, -48}, {10, 24}, {6, -16}, {20, 0}}}));
  EXPECT_NE(backward.explain().find("the gradient of log_decay"), std::string::npos);
}

TEST(LinearAttention, ReadsBackwardsAndNormalizes) {
  const Floats values = {-1, 1, 3};
  const TensorView reversed(&values.back(), {3, 1}, {-1, 1});
  Floats out(3);
  Floats denominators(3);
  LinearAttention({reversed, reversed, reversed},
                  {.out = {out.data(), {3, 1}}, .denominators = {{denominators.data(), {3}}}},
                  {.feature_map = FeatureMapKind::relu, .normalize = true, .eps = 4})
      .run();
  EXPECT_EQ(denominators, (Floats{16, 8, 4}));
  EXPECT_EQ(out, (Floats{30.0F / 16, 10.0F / 8, 0}));
}

TEST(LinearAttention, ABadValueLeavesTheResultAlone) {
  const Floats values = {1, 1};
  const int32_t length = 3;
  const TensorView input(values.data(), {2, 1});
  Floats out = {7, 7};
  const LinearAttention call({input, input, input}, {.out = {out.data(), {2, 1}}},
                             {.key_lengths = {{&length, {1}}}});
  EXPECT_THROW(call.run(), Error);
  EXPECT_EQ(out, (Floats{7, 7}));
}

class CollectSweeps final : public StepRunner {
 public:
  std::vector<Sweep> sweeps;

 private:
  void run(const Sweep& sweep) override { sweeps.push_back(sweep); }
  void run(const SegmentScan& /*scan*/) override {}
  void run(const PartSum& /*sum*/) override {}
  void run(const RowFactors& /*factors*/) override {}
  void run(const DecayGradient& /*gradient*/) override {}
};

Sweep last_sweep(const GpuInfo& gpu, int64_t heads, int64_t tokens, int64_t features) {
  LinearProblem problem;
  problem.causal = true;
  problem.query_heads = problem.key_heads = heads;
  problem.queries = problem.keys = tokens;
  problem.key_features = problem.value_features = features;
  problem.layouts.q = problem.layouts.k = problem.layouts.v =
      problem.layouts.out = {.type = ElementType::float32,
                             .alignment = 16,
                             .head = tokens * features,
                             .row = features,
                             .column = 1};
  CollectSweeps steps;
  plan_for(problem, GpuTarget{gpu, {}}).visit({}, nullptr, steps);
  return steps.sweeps.back();
}

constexpr GpuInfo kHopper = {90, 132, 227 << 10, 50 << 20};
constexpr GpuInfo kAda = {89, 58, 99 << 10, 48 << 20};

TEST(LinearPlan, OneLongSequenceFillsTheCard) {
  for (const GpuInfo& gpu : {kHopper, kAda}) {
    EXPECT_GE(last_sweep(gpu, 1, 1 << 16, 64).tasks(), gpu.multiprocessors * 9 / 10);
  }
  EXPECT_EQ(last_sweep(kHopper, 128, 4096, 64).segments, 1);
}

TEST(LinearPlan, TasksCoverEveryTokenOfEverySliceOnce) {
  for (const int64_t tokens : {1, 64, 65, 5000, 200'001}) {
    const Sweep sweep = last_sweep(kAda, 3, tokens, 136);
    std::set<std::tuple<uint32_t, uint32_t, uint32_t, int64_t>> starts;
    int64_t covered = 0;
    for (uint32_t index = 0; index < sweep.tasks(); ++index) {
      const SweepTask task(sweep, index);
      EXPECT_TRUE(starts.emplace(task.head, task.x_slice, task.u_slice, task.begin).second);
      EXPECT_LT(task.begin, task.end);
      covered += task.end - task.begin;
    }
    ASSERT_GT(sweep.x_slices * sweep.u_slices, 1);
    EXPECT_EQ(covered, tokens * 3 * sweep.x_slices * sweep.u_slices);
  }
}

}  // namespace
}  // namespace attentile::test
