/* The gated delta rule in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* Each token decays the state S, corrects what S holds for its key, and then reads it:
 *
 *   S = diag(exp(log_decay + feature_log_decay)) S
 *   S = S + k (beta (v - S^T k))^T
 *   out = scale * S^T q
 *
 * D is 1 to 256, and Dv is 1 to 512. The gates (beta and the decays) have q's type or float32. A
 * decay is at most 0, and -inf resets the state. Batch axes and "wide" are as in softmax attention.
 * Both passes are deterministic. */
typedef struct attentile_delta_rule_args {
  size_t size;

  attentile_tensor q;    /* [..., Hk, L, D] */
  attentile_tensor k;    /* [..., Hk, L, D] */
  attentile_tensor v;    /* [..., Hv, L, Dv]; value head h uses head h / (Hv / Hk) of q and k */
  attentile_tensor beta; /* [..., Hv, L]: 0 to 2 */

  /* Results. */
  attentile_tensor out;         /* [..., Hv, L, Dv], q's type */
  attentile_tensor final_state; /* [..., Hv, D, Dv], wide; optional */

  /* Optional inputs. */
  attentile_tensor log_decay;         /* [..., Hv, L] */
  attentile_tensor feature_log_decay; /* [..., Hv, L, D] */
  /* [N + 1], int32 or int64. There is then one batch item, whose tokens from entry n up to entry
   * n + 1 are sequence n, and both states are [N, Hv, D, Dv]. Other tokens give zeros. */
  attentile_tensor cu_seqlens;
  attentile_tensor initial_state; /* [..., Hv, D, Dv], wide */

  double scale; /* if has_scale; the default is 1 / sqrt(D) */
  int32_t has_scale;
  int32_t l2_norm; /* first divides q and k by sqrt(the sum of their squares + 1e-6) */
} attentile_delta_rule_args;

ATTENTILE_DECLARE_PASS(attentile_delta_rule, const attentile_delta_rule_args* args);
ATTENTILE_DECLARE_RESULT(attentile_delta_rule, attentile_delta_rule_args);

/* Each gradient has the shape and type of its tensor, and strides of its own. */
typedef struct attentile_delta_rule_gradients {
  size_t size;

  /* Given. */
  attentile_tensor out;
  attentile_tensor final_state; /* optional */

  /* Results, each optional. They are overwritten, and summed over the axes that broadcast. */
  attentile_tensor q;
  attentile_tensor k;
  attentile_tensor v;
  attentile_tensor beta;
  attentile_tensor log_decay;
  attentile_tensor feature_log_decay;
  attentile_tensor initial_state;
} attentile_delta_rule_gradients;

/* `args` is the forward call's. Its results are ignored, as this pass recomputes the states. */
ATTENTILE_DECLARE_PASS(attentile_delta_rule_backward, const attentile_delta_rule_args* args,
                       const attentile_delta_rule_gradients* gradients);

/* The same rule for serving. Sequence n starts from states[state_indices[n]], and leaves its final
 * state there. An index of -1 skips the sequence, whose rows are then zeros. No other index may
 * occur twice. There is one batch item for each of the N sequences, unless they are packed. */
typedef struct attentile_delta_rule_with_states_args {
  size_t size;

  attentile_tensor q;             /* [N, Hk, L, D] */
  attentile_tensor k;             /* [N, Hk, L, D] */
  attentile_tensor v;             /* [N, Hv, L, Dv] */
  attentile_tensor beta;          /* [N, Hv, L] */
  attentile_tensor states;        /* [slots, Hv, D, Dv], wide; read and written */
  attentile_tensor state_indices; /* [N], int32 or int64 */
  attentile_tensor out;           /* [N, Hv, L, Dv], q's type */

  /* The rest is as in attentile_delta_rule_args. */
  attentile_tensor log_decay;
  attentile_tensor feature_log_decay;
  attentile_tensor cu_seqlens;
  double scale;
  int32_t has_scale;
  int32_t l2_norm;
} attentile_delta_rule_with_states_args;

ATTENTILE_DECLARE_PASS(attentile_delta_rule_with_states,
                       const attentile_delta_rule_with_states_args* args);
ATTENTILE_DECLARE_RESULT(attentile_delta_rule_with_states, attentile_delta_rule_with_states_args);
