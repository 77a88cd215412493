/* Attention to listed keys in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/attention.h"

/* Queries and keys are cut into blocks, of which the last may be short. Each block of queries sees
 * the blocks of keys that its row of `indices` lists, in any order. A negative entry is void, and a
 * block that is listed twice counts twice. Query head h uses the lists of head h / (Hq / Hi).
 *
 * An entry past the last block of keys is an error on the CPU. On a GPU the rows that use its list
 * are NaN, as are their gradients. */
typedef struct attentile_key_lists {
  size_t size;

  /* [..., Hi, ceil(L / block_queries), N], int32 or int64. Its batch axes may broadcast. */
  attentile_tensor indices;

  int64_t block_queries; /* 0 means 1 */
  int64_t block_keys;    /* likewise */
} attentile_key_lists;

/* `args` means what it does in attentile_attention, and attentile_attention_result describes the
 * results. causal, key_ranges and mask hide listed keys too. A window, bias, alibi_slopes, dropout,
 * weights and batch_invariant are refused. */
ATTENTILE_DECLARE_PASS(attentile_sparse_attention, const attentile_attention_args* args,
                       const attentile_key_lists* lists);

ATTENTILE_DECLARE_PASS(attentile_sparse_attention_backward, const attentile_attention_args* args,
                       const attentile_key_lists* lists,
                       const attentile_attention_gradients* gradients);
