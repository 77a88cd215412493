/* Tangents and second derivatives of attention. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/attention.h"

/* Each tangent has the shape and type of its tensor, and strides of its own. */
typedef struct attentile_attention_tangents {
  size_t size;

  /* Given, each optional. An absent one counts as zeros. */
  attentile_tensor q;
  attentile_tensor k;
  attentile_tensor v;
  attentile_tensor bias;
  attentile_tensor sinks;
  attentile_tensor alibi_slopes;

  /* Results. */
  attentile_tensor out;
  attentile_tensor lse; /* optional */
} attentile_attention_tangents;

/* `args` is the forward call's, with `out` and `row_stats` as that call wrote them. Its `lse` and
 * `weights` are ignored. */
ATTENTILE_DECLARE_PASS(attentile_attention_tangent, const attentile_attention_args* args,
                       const attentile_attention_tangents* tangents);

/* The matrices that second derivatives are made of. With `'` for a tangent and grad_out held fixed,
 *
 *   grad_q' = scale * (gradient_tangents k + gradients k')
 *   grad_k' = scale * (gradient_tangents^T q + gradients^T q')
 *   grad_v' = weight_tangents^T grad_out
 *   grad_bias' = logit_gradient_tangents
 *
 * are the Hessian of grad_out . out + grad_lse . lse times the tangents. To keep memory linear,
 * pass a few hundred queries at a time, with at least the keys that they see. */
typedef struct attentile_attention_score_derivatives {
  size_t size;

  /* Given. */
  attentile_tensor grad_out; /* [..., Hq, L, Dv], q's type */
  /* [..., Hq, L, 3], wide: grad_out . out - grad_lse, then grad_out . out', then lse' */
  attentile_tensor row_terms;

  /* Results, each optional: [..., Hq, L, S], with zeros for hidden keys. */
  attentile_tensor weight_tangents;         /* q's type; after dropout */
  attentile_tensor gradients;               /* q's type: of scale * q.k */
  attentile_tensor gradient_tangents;       /* q's type */
  attentile_tensor logit_gradient_tangents; /* wide; the same, unless there is a softcap */

  int64_t first_query; /* where q's rows began in the forward call, for dropout */
} attentile_attention_score_derivatives;

/* `args` is as above. The results in `tangents` are ignored. */
ATTENTILE_DECLARE_PASS(attentile_attention_score_tangents, const attentile_attention_args* args,
                       const attentile_attention_tangents* tangents,
                       const attentile_attention_score_derivatives* derivatives);
