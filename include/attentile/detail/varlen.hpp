// Attention over packed sequences. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/attention.hpp"

namespace attentile {
inline namespace v1 {

struct Sequences {
  TensorView cu_seqlens_q;
  std::optional<TensorView> cu_seqlens_k{};  // the default is cu_seqlens_q
  int64_t max_seqlen_q = 0;                  // 0: unknown
  int64_t max_seqlen_k = 0;
};

// Like Attention, for tensors of [tokens, heads, features].
class VarlenAttention : public ATTENTILE_PASS(attentile_attention_varlen) {
 public:
  [[nodiscard]] VarlenAttention(const AttentionInputs& inputs, const Sequences& sequences,
                                const AttentionResults& results,
                                const AttentionOptions& options = {})
      : Pass(Attention(inputs, results, options).c_args(),
             {sizeof(attentile_sequences), sequences.cu_seqlens_q.c_tensor(),
              detail::to_c(sequences.cu_seqlens_k), sequences.max_seqlen_q,
              sequences.max_seqlen_k}) {}
};

// The backward pass of a call that has run with `row_stats`, and whose tensors are unchanged since.
class VarlenAttentionBackward : public ATTENTILE_PASS(attentile_attention_varlen_backward) {
 public:
  [[nodiscard]] VarlenAttentionBackward(const VarlenAttention& forward,
                                        const AttentionResultGradients& given,
                                        const AttentionInputGradients& wanted)
      : Pass(forward.c_args(), forward.c_struct<1>(), detail::to_c(given, wanted)) {}
};

}  // namespace v1
}  // namespace attentile
