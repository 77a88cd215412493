/* Softmax attention in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* `...` stands for the batch axes. Inputs are aligned at their last axis, and a batch axis that is
 * missing or of size 1 broadcasts. "Wide" is float64 if q is, and otherwise float32.
 *
 * Query i sits at position p = i + query_offset. Its logit for key j is scale * q.k, then capped,
 * then biased; causal, window, key_ranges and mask each hide keys. A row that sees no key gives
 * zeros. */
typedef struct attentile_attention_args {
  size_t size;

  attentile_tensor q; /* [..., Hq, L, D] */
  attentile_tensor k; /* [..., Hk, S, D]; query head h uses head h / (Hq / Hk) */
  attentile_tensor v; /* [..., Hv, S, Dv]; likewise */

  /* Results; all but `out` are optional. */
  attentile_tensor out;       /* [..., Hq, L, Dv], q's type */
  attentile_tensor lse;       /* [..., Hq, L], wide: the natural log of the denominator */
  attentile_tensor row_stats; /* [..., Hq, L, 2], wide: what the backward pass needs */
  attentile_tensor weights;   /* [..., Hq, L, S], q's type, after dropout */

  /* Optional inputs. Any axis of these may broadcast, but for the pair in key_ranges. */
  attentile_tensor query_offsets; /* [...], int32: a query_offset for each sequence */
  attentile_tensor key_ranges;    /* [..., Hq, L, 2], int32: keeps the keys lo <= j < hi */
  attentile_tensor mask;          /* [..., Hq, L, S], bool: true keeps */
  attentile_tensor bias;          /* [..., Hq, L, S], q's type or float32 */
  attentile_tensor alibi_slopes;  /* [..., Hq], q's type or float32: subtracts slope * |p - j| */
  attentile_tensor sinks;         /* [Hq], q's type or float32: one more logit, with no value */
  attentile_tensor dropout_seed;  /* one int64; required if dropout_p > 0 */

  double scale;         /* if has_scale; the default is 1 / sqrt(D) */
  double softcap;       /* softcap * tanh(logit / softcap); 0: none */
  double dropout_p;     /* the chance that a weight is dropped */
  int64_t query_offset; /* if has_query_offset; the default is S - L */
  int64_t window_left;  /* if has_window_left: keeps j >= p - window_left */
  int64_t window_right; /* if has_window_right: keeps j <= p + window_right */
  int32_t has_scale;
  int32_t has_query_offset;
  int32_t has_window_left;
  int32_t has_window_right;
  int32_t causal;        /* keeps j <= p */
  int32_t deterministic; /* the backward pass gives the same bits on every run, as forward does */

  /* Not 0: a sequence's results have the same bits alone and in any batch. */
  int64_t batch_invariant;
} attentile_attention_args;

ATTENTILE_DECLARE_PASS(attentile_attention, const attentile_attention_args* args);
ATTENTILE_DECLARE_RESULT(attentile_attention, attentile_attention_args);

/* Each gradient has the shape and type of its tensor, and strides of its own. */
typedef struct attentile_attention_gradients {
  size_t size;

  /* Given. */
  attentile_tensor out;
  attentile_tensor lse;     /* optional */
  attentile_tensor weights; /* optional */

  /* Results, each optional. They are overwritten, and summed over the axes that broadcast. */
  attentile_tensor q;
  attentile_tensor k;
  attentile_tensor v;
  attentile_tensor bias;
  attentile_tensor sinks;
  attentile_tensor alibi_slopes;

  /* Not 0 if this call has only some of each row's keys, as in ring attention, and is to give their
   * share of the gradients. `out` and `row_stats` are then those of the whole rows, and {lse, 0}
   * will do for the statistics of a row that sees a key. */
  int64_t partial_rows;
} attentile_attention_gradients;

/* `args` is the forward call's, with `out` and `row_stats` as that call wrote them. Its `lse` and
 * `weights` are ignored. */
ATTENTILE_DECLARE_PASS(attentile_attention_backward, const attentile_attention_args* args,
                       const attentile_attention_gradients* gradients);
