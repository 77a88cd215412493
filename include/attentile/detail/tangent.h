/* Forward-mode derivatives of attention in C. Include <attentile/attentile.h>, not this file. */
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
