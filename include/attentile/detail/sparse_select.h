/* Choosing each query's keys in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* Scores key j for query i as the sum over h of weights[h, i] * relu(scale * q[h, i].k[j]), and
 * lists each query's top_k visible keys in ascending order, followed by -1 where there are fewer.
 * Ties go to the lowest key, and NaN counts as largest. The scores are never all held, and the same
 * inputs always give the same lists. */
typedef struct attentile_sparse_select_args {
  size_t size;

  attentile_tensor q;       /* [..., H, L, D] */
  attentile_tensor k;       /* [..., S, D], q's type; it has no axis of heads */
  attentile_tensor weights; /* [..., H, L], q's type or float32; any axis may broadcast */
  attentile_tensor indices; /* the result: [..., L, top_k], int32 */

  /* Optional inputs. Any axis of these may broadcast, but for the pair in key_ranges. */
  attentile_tensor query_offsets; /* [...], int32 or int64: a query_offset for each sequence */
  attentile_tensor key_ranges;    /* [..., L, 2], likewise: keeps the keys lo <= j < hi */

  double scale;         /* if has_scale; the default is 1 */
  int64_t top_k;        /* 0 to 4096 */
  int64_t query_offset; /* if has_query_offset; the default is S - L */
  int32_t has_scale;
  int32_t has_query_offset;
  int32_t causal;   /* keeps j <= i + query_offset */
  int32_t reserved; /* 0 */
} attentile_sparse_select_args;

ATTENTILE_DECLARE_PASS(attentile_sparse_select, const attentile_sparse_select_args* args);
ATTENTILE_DECLARE_RESULT(attentile_sparse_select, attentile_sparse_select_args);
