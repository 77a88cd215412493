/* Score products in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/linear_attention.h"

/* All tensors of a call have one floating-point type, and every pass is deterministic. Element
 * (i, j) of an L x S matrix is "above the diagonal" if j > i + S - L.
 *
 * Each gradient has the shape and type of its tensor, and strides of its own. Those of the inputs
 * are optional; they are overwritten, and summed over grouped heads and axes that broadcast. A
 * backward call takes the forward call's `args`, and ignores its `out`. */

/* ---- Scores: out = scale * f(q) f(k)^T, with f the feature map ------------------------------- */

typedef struct attentile_attention_scores_args {
  size_t size;

  attentile_tensor q;   /* [..., Hq, L, D] */
  attentile_tensor k;   /* [..., Hkv, S, D]; query head h uses head h / (Hq / Hkv) */
  attentile_tensor out; /* [..., Hq, L, S] */

  double scale; /* if has_scale; the default is 1 / sqrt(D) */
  double fill;  /* with causal: what the elements above the diagonal hold; any value */
  int32_t has_scale;
  int32_t causal;      /* nothing above the diagonal is computed */
  int32_t no_fill;     /* with causal: the elements above the diagonal are left untouched */
  int32_t feature_map; /* attentile_feature_map */
} attentile_attention_scores_args;

typedef struct attentile_attention_scores_gradients {
  size_t size;

  attentile_tensor out; /* given; with causal, what it holds above the diagonal never matters */
  attentile_tensor q;
  attentile_tensor k;
} attentile_attention_scores_gradients;

ATTENTILE_DECLARE_PASS(attentile_attention_scores, const attentile_attention_scores_args* args);
ATTENTILE_DECLARE_RESULT(attentile_attention_scores, attentile_attention_scores_args);

ATTENTILE_DECLARE_PASS(attentile_attention_scores_backward,
                       const attentile_attention_scores_args* args,
                       const attentile_attention_scores_gradients* gradients);

/* ---- Triangular product: out = tril(p) v, or tril(p)^T v ------------------------------------- */

typedef struct attentile_triangular_matmul_args {
  size_t size;

  attentile_tensor p;   /* [..., Hq, L, S]; what it holds above the diagonal never matters */
  attentile_tensor v;   /* [..., Hkv, S, Dv], or [..., Hkv, L, Dv] with transpose */
  attentile_tensor out; /* [..., Hq, L, Dv], or [..., Hq, S, Dv] with transpose */

  int64_t transpose;
} attentile_triangular_matmul_args;

typedef struct attentile_triangular_matmul_gradients {
  size_t size;

  attentile_tensor out; /* given */
  attentile_tensor p;   /* gets zeros above the diagonal */
  attentile_tensor v;
} attentile_triangular_matmul_gradients;

ATTENTILE_DECLARE_PASS(attentile_triangular_matmul, const attentile_triangular_matmul_args* args);
ATTENTILE_DECLARE_RESULT(attentile_triangular_matmul, attentile_triangular_matmul_args);

ATTENTILE_DECLARE_PASS(attentile_triangular_matmul_backward,
                       const attentile_triangular_matmul_args* args,
                       const attentile_triangular_matmul_gradients* gradients);

/* ---- Batched product over any axes ----------------------------------------------------------- */

#define ATTENTILE_MAX_BATCHING_DIMS 6

/* Each axis of x and of y is contracted (one), free (one) or batching (the rest). Negative axes
 * count from the end. Batching axes are matched by position, and one of size 1 broadcasts. */
typedef struct attentile_batched_matmul_args {
  size_t size;

  attentile_tensor x;
  attentile_tensor y;
  attentile_tensor out; /* [batch..., x's free axis, y's free axis] */

  /* If has_contracting_dims: x's axis and y's. The default is {-1, -2}. */
  int64_t contracting_dims[2];
  /* If has_batching_dims: batching_count axes of x, and as many of y. The default is all but the
   * last two axes of each, aligned at the end. */
  int64_t batching_dims[2][ATTENTILE_MAX_BATCHING_DIMS];
  int64_t batching_count;
  int32_t has_contracting_dims;
  int32_t has_batching_dims;
} attentile_batched_matmul_args;

typedef struct attentile_batched_matmul_gradients {
  size_t size;

  attentile_tensor out; /* given */
  attentile_tensor x;
  attentile_tensor y;
} attentile_batched_matmul_gradients;

ATTENTILE_DECLARE_PASS(attentile_batched_matmul, const attentile_batched_matmul_args* args);
ATTENTILE_DECLARE_RESULT(attentile_batched_matmul, attentile_batched_matmul_args);

ATTENTILE_DECLARE_PASS(attentile_batched_matmul_backward, const attentile_batched_matmul_args* args,
                       const attentile_batched_matmul_gradients* gradients);
