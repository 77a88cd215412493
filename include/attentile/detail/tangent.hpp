// Tangents and second derivatives of attention. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/attention.hpp"

namespace attentile {
inline namespace v1 {

// An absent one counts as zeros.
struct AttentionInputTangents {
  std::optional<TensorView> q{};
  std::optional<TensorView> k{};
  std::optional<TensorView> v{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> sinks{};
  std::optional<TensorView> alibi_slopes{};
};

struct AttentionResultTangents {
  MutableTensorView out;
  std::optional<MutableTensorView> lse{};
};

// These two are the fields of attentile_attention_score_derivatives.
struct AttentionRowGradients {
  TensorView grad_out;
  TensorView row_terms;
  int64_t first_query = 0;
};

struct AttentionScoreDerivatives {
  std::optional<MutableTensorView> weight_tangents{};
  std::optional<MutableTensorView> gradients{};
  std::optional<MutableTensorView> gradient_tangents{};
  std::optional<MutableTensorView> logit_gradient_tangents{};
};

namespace detail {

inline attentile_attention_tangents to_c(const AttentionInputTangents& given,
                                         const attentile_tensor& out, const attentile_tensor& lse) {
  return {sizeof(attentile_attention_tangents),
          to_c(given.q),
          to_c(given.k),
          to_c(given.v),
          to_c(given.bias),
          to_c(given.sinks),
          to_c(given.alibi_slopes),
          out,
          lse};
}

}  // namespace detail

// Forward mode, for a call that has run with `row_stats` and whose tensors are unchanged since.
class AttentionTangent : public ATTENTILE_PASS(attentile_attention_tangent) {
 public:
  [[nodiscard]] AttentionTangent(const Attention& forward, const AttentionInputTangents& given,
                                 const AttentionResultTangents& wanted)
      : Pass(forward.c_args(),
             detail::to_c(given, wanted.out.c_tensor(), detail::to_c(wanted.lse))) {}
};

// The matrices of a second derivative, for such a call or for some of its queries.
class AttentionScoreTangents : public ATTENTILE_PASS(attentile_attention_score_tangents) {
 public:
  [[nodiscard]] AttentionScoreTangents(const Attention& forward,
                                       const AttentionInputTangents& tangents,
                                       const AttentionRowGradients& given,
                                       const AttentionScoreDerivatives& wanted)
      : Pass(forward.c_args(), detail::to_c(tangents, {}, {}),
             {sizeof(attentile_attention_score_derivatives), given.grad_out.c_tensor(),
              given.row_terms.c_tensor(), detail::to_c(wanted.weight_tangents),
              detail::to_c(wanted.gradients), detail::to_c(wanted.gradient_tangents),
              detail::to_c(wanted.logit_gradient_tangents), given.first_query}) {}
};

}  // namespace v1
}  // namespace attentile
