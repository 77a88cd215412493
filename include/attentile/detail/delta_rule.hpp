// The gated delta rule. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/pass.hpp"

namespace attentile {
inline namespace v1 {

struct DeltaRuleInputs {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView beta;
  std::optional<TensorView> log_decay{};
  std::optional<TensorView> feature_log_decay{};
};

struct DeltaRuleResults {
  MutableTensorView out;
  std::optional<MutableTensorView> final_state{};
};

struct DeltaRuleOptions {
  std::optional<double> scale{};  // the default is 1 / sqrt(D)
  bool l2_norm = false;
  std::optional<TensorView> cu_seqlens{};
};

namespace detail {

// The fields that both structs of the delta rule have.
template <typename Args>
Args delta_rule_args(const DeltaRuleInputs& inputs, const MutableTensorView& out,
                     const DeltaRuleOptions& options) {
  Args args{};
  args.size = sizeof(args);
  args.q = inputs.q.c_tensor();
  args.k = inputs.k.c_tensor();
  args.v = inputs.v.c_tensor();
  args.beta = inputs.beta.c_tensor();
  args.out = out.c_tensor();
  args.log_decay = to_c(inputs.log_decay);
  args.feature_log_decay = to_c(inputs.feature_log_decay);
  args.cu_seqlens = to_c(options.cu_seqlens);
  args.scale = options.scale.value_or(0);
  args.has_scale = options.scale ? 1 : 0;
  args.l2_norm = options.l2_norm ? 1 : 0;
  return args;
}

}  // namespace detail

// A forward call, used as Attention is.
class DeltaRule : public ATTENTILE_PASS(attentile_delta_rule) {
 public:
  [[nodiscard]] DeltaRule(const DeltaRuleInputs& inputs, const DeltaRuleResults& results,
                          const DeltaRuleOptions& options = {},
                          const std::optional<TensorView>& initial_state = {})
      : Pass([&] {
          auto args =
              detail::delta_rule_args<attentile_delta_rule_args>(inputs, results.out, options);
          args.initial_state = detail::to_c(initial_state);
          args.final_state = detail::to_c(results.final_state);
          return args;
        }()) {}
};

struct DeltaRuleResultGradients {
  TensorView out;
  std::optional<TensorView> final_state{};
};

// They are overwritten.
struct DeltaRuleInputGradients {
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
  std::optional<MutableTensorView> v{};
  std::optional<MutableTensorView> beta{};
  std::optional<MutableTensorView> log_decay{};
  std::optional<MutableTensorView> feature_log_decay{};
  std::optional<MutableTensorView> initial_state{};
};

// The backward pass of a call whose inputs are unchanged since.
class DeltaRuleBackward : public ATTENTILE_PASS(attentile_delta_rule_backward) {
 public:
  [[nodiscard]] DeltaRuleBackward(const DeltaRule& forward, const DeltaRuleResultGradients& given,
                                  const DeltaRuleInputGradients& wanted)
      : Pass(forward.c_args(), {.size = sizeof(attentile_delta_rule_gradients),
                                .out = given.out.c_tensor(),
                                .final_state = detail::to_c(given.final_state),
                                .q = detail::to_c(wanted.q),
                                .k = detail::to_c(wanted.k),
                                .v = detail::to_c(wanted.v),
                                .beta = detail::to_c(wanted.beta),
                                .log_decay = detail::to_c(wanted.log_decay),
                                .feature_log_decay = detail::to_c(wanted.feature_log_decay),
                                .initial_state = detail::to_c(wanted.initial_state)}) {}
};

struct StatePool {
  MutableTensorView states;
  TensorView indices;
};

// It holds views and no data, so one object serves every step as the indices change in place.
class DeltaRuleWithStates : public ATTENTILE_PASS(attentile_delta_rule_with_states) {
 public:
  [[nodiscard]] DeltaRuleWithStates(const DeltaRuleInputs& inputs, const StatePool& pool,
                                    const MutableTensorView& out,
                                    const DeltaRuleOptions& options = {})
      : Pass([&] {
          auto args =
              detail::delta_rule_args<attentile_delta_rule_with_states_args>(inputs, out, options);
          args.states = pool.states.c_tensor();
          args.state_indices = pool.indices.c_tensor();
          return args;
        }()) {}
};

}  // namespace v1
}  // namespace attentile
