// Linear attention. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/attention.hpp"

namespace attentile {
inline namespace v1 {

enum class FeatureMapKind : int32_t {
  none = ATTENTILE_NO_FEATURE_MAP,
  relu = ATTENTILE_RELU,
  elu_plus_one = ATTENTILE_ELU_PLUS_ONE
};

// kv is [..., Hkv, D, Dv] and k_sum is [..., Hkv, D]: float32, or float64 if q is.
template <typename View>
struct LinearState {
  std::optional<View> kv{};
  std::optional<View> k_sum{};
};

struct LinearAttentionResults {
  MutableTensorView out;
  std::optional<MutableTensorView> denominators{};  // the backward pass of `normalize` needs them
  LinearState<MutableTensorView> final_state{};
};

struct LinearAttentionOptions {
  bool causal = false;
  FeatureMapKind feature_map = FeatureMapKind::none;
  bool normalize = false;
  std::optional<double> eps{};    // the default is 1e-6
  std::optional<double> scale{};  // the default is 1
  std::optional<TensorView> log_decay{};
  std::optional<TensorView> key_lengths{};
  LinearState<TensorView> initial_state{};
  std::optional<TensorView> feature_log_decay{};
  std::optional<TensorView> cu_seqlens{};
};

// A forward call, used as Attention is.
class LinearAttention : public ATTENTILE_PASS(attentile_linear_attention) {
 public:
  [[nodiscard]] LinearAttention(const AttentionInputs& inputs,
                                const LinearAttentionResults& results,
                                const LinearAttentionOptions& options = {})
      : Pass({.size = sizeof(attentile_linear_attention_args),
              .q = inputs.q.c_tensor(),
              .k = inputs.k.c_tensor(),
              .v = inputs.v.c_tensor(),
              .out = results.out.c_tensor(),
              .denominators = detail::to_c(results.denominators),
              .final_kv = detail::to_c(results.final_state.kv),
              .final_k_sum = detail::to_c(results.final_state.k_sum),
              .log_decay = detail::to_c(options.log_decay),
              .key_lengths = detail::to_c(options.key_lengths),
              .initial_kv = detail::to_c(options.initial_state.kv),
              .initial_k_sum = detail::to_c(options.initial_state.k_sum),
              .scale = options.scale.value_or(0),
              .eps = options.eps.value_or(0),
              .has_scale = options.scale ? 1 : 0,
              .has_eps = options.eps ? 1 : 0,
              .causal = options.causal ? 1 : 0,
              .normalize = options.normalize ? 1 : 0,
              .feature_map = static_cast<int32_t>(options.feature_map),
              .reserved = 0,
              .feature_log_decay = detail::to_c(options.feature_log_decay),
              .cu_seqlens = detail::to_c(options.cu_seqlens)}) {}
};

struct LinearAttentionResultGradients {
  TensorView out;
  LinearState<TensorView> final_state{};
};

// They are overwritten.
struct LinearAttentionInputGradients {
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
  std::optional<MutableTensorView> v{};
  std::optional<MutableTensorView> log_decay{};
  LinearState<MutableTensorView> initial_state{};
  std::optional<MutableTensorView> feature_log_decay{};
};

// The backward pass of a call whose inputs are unchanged since; with `normalize`, its results too.
class LinearAttentionBackward : public ATTENTILE_PASS(attentile_linear_attention_backward) {
 public:
  [[nodiscard]] LinearAttentionBackward(const LinearAttention& forward,
                                        const LinearAttentionResultGradients& given,
                                        const LinearAttentionInputGradients& wanted)
      : Pass(forward.c_args(), {.size = sizeof(attentile_linear_attention_gradients),
                                .out = given.out.c_tensor(),
                                .final_kv = detail::to_c(given.final_state.kv),
                                .final_k_sum = detail::to_c(given.final_state.k_sum),
                                .q = detail::to_c(wanted.q),
                                .k = detail::to_c(wanted.k),
                                .v = detail::to_c(wanted.v),
                                .log_decay = detail::to_c(wanted.log_decay),
                                .initial_kv = detail::to_c(wanted.initial_state.kv),
                                .initial_k_sum = detail::to_c(wanted.initial_state.k_sum),
                                .feature_log_decay = detail::to_c(wanted.feature_log_decay)}) {}
};

}  // namespace v1
}  // namespace attentile
