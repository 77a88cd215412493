/* Attention over packed sequences in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/attention.h"

/* Sequence b has the queries cu_seqlens_q[b] <= i < cu_seqlens_q[b + 1], and likewise the keys.
 * Tokens outside every sequence give zeros, and their values never matter.
 *
 * An offset that falls, lies outside its tensor, or makes a sequence longer than its limit is an
 * error on the CPU. On a GPU that sequence and all later tokens give NaN. */
typedef struct attentile_sequences {
  size_t size;

  attentile_tensor cu_seqlens_q; /* [B + 1], int32 or int64 */
  attentile_tensor cu_seqlens_k; /* likewise; absent if it is the same */

  int64_t max_seqlen_q; /* no sequence has more queries; 0: unknown */
  int64_t max_seqlen_k;
} attentile_sequences;

/* `args` means what it does in attentile_attention, with each sequence's own L and S, but:
 *
 *   q, k, v and out are [tokens, heads, features];
 *   lse is [Hq, tokens], and row_stats [Hq, tokens, 2];
 *   query_offsets is [B], and alibi_slopes [Hq] or [B, Hq];
 *   mask, bias, key_ranges and weights are refused. */
ATTENTILE_DECLARE_PASS(attentile_attention_varlen, const attentile_attention_args* args,
                       const attentile_sequences* sequences);
ATTENTILE_DECLARE_RESULT(attentile_attention_varlen, attentile_attention_args);

ATTENTILE_DECLARE_PASS(attentile_attention_varlen_backward, const attentile_attention_args* args,
                       const attentile_sequences* sequences,
                       const attentile_attention_gradients* gradients);
