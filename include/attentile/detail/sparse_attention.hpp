// Attention to listed keys. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/attention.hpp"

namespace attentile {
inline namespace v1 {

struct KeyLists {
  TensorView indices;
  int64_t block_queries = 1;
  int64_t block_keys = 1;
};

// Like Attention, but each block of queries sees only the blocks of keys that it lists.
class SparseAttention : public ATTENTILE_PASS(attentile_sparse_attention) {
 public:
  [[nodiscard]] SparseAttention(const AttentionInputs& inputs, const KeyLists& lists,
                                const AttentionResults& results,
                                const AttentionOptions& options = {})
      : Pass(Attention(inputs, results, options).c_args(),
             {sizeof(attentile_key_lists), lists.indices.c_tensor(), lists.block_queries,
              lists.block_keys}) {}
};

// The backward pass of a call that has run with `row_stats`, and whose tensors are unchanged since.
class SparseAttentionBackward : public ATTENTILE_PASS(attentile_sparse_attention_backward) {
 public:
  [[nodiscard]] SparseAttentionBackward(const SparseAttention& forward,
                                        const AttentionResultGradients& given,
                                        const AttentionInputGradients& wanted)
      : Pass(forward.c_args(), forward.c_struct<1>(), detail::to_c(given, wanted)) {}
};

}  // namespace v1
}  // namespace attentile
