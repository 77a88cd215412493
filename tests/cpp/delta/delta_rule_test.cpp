// The delta rule from C++, and the layout of its structs.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "attentile/attentile.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using Offsets = std::vector<size_t>;

// One head, two tokens and one feature, so that every figure can be worked out by hand.
struct TwoTokens {
  Floats q = {1, 2};
  Floats k = {1, -1};
  Floats v = {6, 3};
  Floats beta = {0.5, 1};
  Floats log_decay = {0, 0};
  Floats out = {7, 7};

  DeltaRuleInputs inputs() const {
    return {.q = {q.data(), {1, 2, 1}},
            .k = {k.data(), {1, 2, 1}},
            .v = {v.data(), {1, 2, 1}},
            .beta = {beta.data(), {1, 2}},
            .log_decay = {{log_decay.data(), {1, 2}}}};
  }
  MutableTensorView result() { return {out.data(), {1, 2, 1}}; }
};

TEST(DeltaRule, BothPassesOfTheRecurrence) {
  TwoTokens call;
  const Floats initial = {2};
  Floats final(1);
  const DeltaRule forward(call.inputs(),
                          {.out = call.result(), .final_state = {{final.data(), {1, 1, 1}}}},
                          {.scale = 2}, {{initial.data(), {1, 1, 1}}});
  forward.run();
  EXPECT_EQ(call.out, (Floats{8, -12}));
  EXPECT_EQ(final, Floats{-3});

  const Floats ones = {1, 1};
  std::array<Floats, 6> found;
  found.fill(Floats(2));
  const DeltaRuleBackward backward(forward, {.out = {ones.data(), {1, 2, 1}}},
                                   {.q = {{found[0].data(), {1, 2, 1}}},
                                    .k = {{found[1].data(), {1, 2, 1}}},
                                    .v = {{found[2].data(), {1, 2, 1}}},
                                    .beta = {{found[3].data(), {1, 2}}},
                                    .log_decay = {{found[4].data(), {1, 2}}},
                                    .initial_state = {{found[5].data(), {1, 1, 1}}}});
  std::vector<std::byte> workspace(backward.workspace_bytes());
  backward.run({.workspace = workspace});
  EXPECT_EQ(found, (std::array<Floats, 6>{{{8, -6}, {2, 44}, {1, -4}, {8, -28}, {2, 0}, {1, 0}}}));
}

TEST(DeltaRule, APoolAdvancesInPlace) {
  TwoTokens call;
  Floats states = {10, 20, 2};
  const std::array<int64_t, 3> offsets = {0, 1, 2};
  std::array<int32_t, 2> indices = {2, -1};
  const DeltaRuleWithStates step(call.inputs(),
                                 {{states.data(), {3, 1, 1, 1}}, {indices.data(), {2}}},
                                 call.result(), {.cu_seqlens = {{offsets.data(), {3}}}});
  step.run();
  EXPECT_EQ(call.out, (Floats{4, 0}));
  EXPECT_EQ(states, (Floats{10, 20, 4}));

  indices = {0, 3};
  EXPECT_THROW(step.run(), Error);
  EXPECT_EQ(states, (Floats{10, 20, 4}));
}

TEST(DeltaRule, TheStatesMustNotOverlap) {
  TwoTokens call;
  float state = 0;
  const DeltaRule in_place(call.inputs(),
                           {.out = call.result(), .final_state = {{&state, {1, 1, 1}}}}, {},
                           {{&state, {1, 1, 1}}});
  EXPECT_THROW(in_place.run(), Error);
}

// A number here never changes; new fields only add lines.
TEST(Abi, DeltaRuleLayouts) {
  using A = attentile_delta_rule_args;
  EXPECT_EQ(
      (Offsets{offsetof(A, q), offsetof(A, k), offsetof(A, v), offsetof(A, beta), offsetof(A, out),
               offsetof(A, final_state), offsetof(A, log_decay), offsetof(A, feature_log_decay),
               offsetof(A, cu_seqlens), offsetof(A, initial_state), offsetof(A, scale),
               offsetof(A, has_scale), offsetof(A, l2_norm), sizeof(A)}),
      (Offsets{8, 160, 312, 464, 616, 768, 920, 1072, 1224, 1376, 1528, 1536, 1540, 1544}));
  using G = attentile_delta_rule_gradients;
  EXPECT_EQ((Offsets{offsetof(G, out), offsetof(G, final_state), offsetof(G, q), offsetof(G, k),
                     offsetof(G, v), offsetof(G, beta), offsetof(G, log_decay),
                     offsetof(G, feature_log_decay), offsetof(G, initial_state), sizeof(G)}),
            (Offsets{8, 160, 312, 464, 616, 768, 920, 1072, 1224, 1376}));
  using P = attentile_delta_rule_with_states_args;
  EXPECT_EQ(
      (Offsets{offsetof(P, q), offsetof(P, k), offsetof(P, v), offsetof(P, beta),
               offsetof(P, states), offsetof(P, state_indices), offsetof(P, out),
               offsetof(P, log_decay), offsetof(P, feature_log_decay), offsetof(P, cu_seqlens),
               offsetof(P, scale), offsetof(P, has_scale), offsetof(P, l2_norm), sizeof(P)}),
      (Offsets{8, 160, 312, 464, 616, 768, 920, 1072, 1224, 1376, 1528, 1536, 1540, 1544}));
}

TEST(Abi, LinearAttentionsLaterTensors) {
  using A = attentile_linear_attention_args;
  using G = attentile_linear_attention_gradients;
  EXPECT_EQ((Offsets{offsetof(A, feature_log_decay), offsetof(A, cu_seqlens), sizeof(A),
                     offsetof(G, feature_log_decay), sizeof(G)}),
            (Offsets{1720, 1872, 2024, 1376, 1528}));
}

}  // namespace
}  // namespace attentile::test
