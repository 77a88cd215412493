/* Attention over a cache in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* Appends k and v to each sequence's cache, if they are given, and then attends to the cache. The
 * options mean what they do in attentile_attention_args, with S each sequence's own length after
 * the append. What lies past it has no effect. A batch axis of size 1 broadcasts, unless the
 * sequences would then append to the same memory.
 *
 * A length must be at least 0 and leave room for the append. A page must exist if it is appended
 * to, or lies within the window of the sequence's queries; other entries of the table are not
 * read. On the CPU anything else is an error. On a GPU the rows that it spoils are NaN, no token is
 * appended to a sequence with a bad length or to a bad page, and other sequences are unaffected.
 *
 * v_cache may be the first Dv features of k_cache, with the same `data` and strides. That memory is
 * then read once, and k is appended without v. The workspace depends on whether it is. */
typedef struct attentile_attention_with_cache_args {
  size_t size;

  attentile_tensor q;             /* [B, Hq, L, D] */
  attentile_tensor k_cache;       /* [B, Hk, capacity, D], or [pages, Hk, page_size, D] */
  attentile_tensor v_cache;       /* [B, Hv, capacity, Dv], or [pages, Hv, page_size, Dv] */
  attentile_tensor cache_lengths; /* [B], int32 or int64: the tokens before the append; unchanged */

  /* Results. */
  attentile_tensor out; /* [B, Hq, L, Dv], q's type */
  attentile_tensor lse; /* optional: [B, Hq, L], wide */

  /* Optional inputs. */
  attentile_tensor k; /* [B, Hk, N, D], q's type */
  attentile_tensor v; /* [B, Hv, N, Dv] */
  attentile_tensor
      page_table; /* [B, max_pages], int32 or int64; capacity = max_pages * page_size */

  attentile_tensor query_offsets; /* [B], int32 */
  attentile_tensor key_ranges;    /* [B, Hq, L, 2], int32 */
  attentile_tensor mask;          /* [B, Hq, L, capacity], bool */
  attentile_tensor bias;          /* [B, Hq, L, capacity] */
  attentile_tensor alibi_slopes;  /* [B, Hq] */
  attentile_tensor sinks;         /* [Hq] */

  double scale;
  double softcap;
  int64_t query_offset;
  int64_t window_left;
  int64_t window_right;
  int32_t has_scale;
  int32_t has_query_offset;
  int32_t has_window_left;
  int32_t has_window_right;
  int32_t causal;
  int32_t reserved; /* 0 */

  /* Optional: [B + 1], int32 or int64. Sequence b has the queries cu_seqlens_q[b] <= i <
   * cu_seqlens_q[b + 1], and appends the same tokens of k and v. q, k, v and out are then
   * [tokens, heads, features], and lse, key_ranges, mask and bias have no batch axis and a row for
   * each token. Tokens outside every sequence give zeros. Bad offsets count as in
   * attentile_sequences, and nothing is appended from the first of them on. */
  attentile_tensor cu_seqlens_q;

  /* Both caches have q's type, or else ATTENTILE_FLOAT8_E4M3FN. Such a number times its head's
   * scale is the key or the value, and appending divides, rounds and saturates. A scale must be
   * finite and above 0. On a GPU one that is not makes its head's rows NaN, and is not appended
   * with. */
  attentile_tensor k_scale; /* optional: [Hk], float32 */
  attentile_tensor v_scale; /* optional: [Hv], float32 */
  double uniform_k_scale;   /* if has_uniform_k_scale: for all heads; the default is 1 */
  double uniform_v_scale;
  int32_t has_uniform_k_scale;
  int32_t has_uniform_v_scale;

  int64_t max_seqlen_q; /* with cu_seqlens_q: no sequence has more queries; 0: unknown */
  int64_t batch_invariant;
} attentile_attention_with_cache_args;

/* The workspace does not depend on the lengths, so one serves every step. */
ATTENTILE_DECLARE_PASS(attentile_attention_with_cache,
                       const attentile_attention_with_cache_args* args);
ATTENTILE_DECLARE_RESULT(attentile_attention_with_cache, attentile_attention_with_cache_args);
