/* Sparse scores in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/csr.h"
#include "attentile/detail/linear_attention.h"

/* Keeps some of the scores scale * f(q) f(k)^T, with f the feature map, and never holds the rest.
 * Scores are compared before they are rounded to the result's type, and NaN counts as largest.
 * It takes the two calls that csr.h describes, and is deterministic.
 *
 * With G the result's pattern holding the gradient of its values, the gradient of f(q) is
 * scale * G f(k) and that of f(k) is scale * G^T f(q): see attentile_csr_bmm. */
typedef struct attentile_sparse_scores_args {
  size_t size;

  attentile_tensor q; /* [..., Hq, L, D] */
  attentile_tensor k; /* [..., Hkv, S, D]; query head h uses head h / (Hq / Hkv) */
  attentile_csr out;  /* [..., Hq, L, S]; the values have q's type */
  int64_t* entries;   /* for _count, which with top_k knows it without waiting */

  double scale;     /* if has_scale; the default is 1 */
  double threshold; /* keeps the scores above it, unless top_k is set */
  int64_t top_k;    /* 1 to 256: keeps each row's largest; ties go to the lowest column */
  int32_t has_scale;
  int32_t causal;      /* query i sees the keys up to i + S - L */
  int32_t feature_map; /* attentile_feature_map */
  int32_t reserved;    /* 0 */
} attentile_sparse_scores_args;

/* Writes out.row_offsets. */
ATTENTILE_DECLARE_PASS(attentile_sparse_scores_count, const attentile_sparse_scores_args* args);

/* Writes out.columns and out.values, given the offsets that the same inputs and options gave.
 * Other offsets are an error on the CPU; on a GPU a row of the wrong length holds NaN. */
ATTENTILE_DECLARE_PASS(attentile_sparse_scores, const attentile_sparse_scores_args* args);
ATTENTILE_DECLARE_RESULT(attentile_sparse_scores, attentile_sparse_scores_args);
