/* Linear attention in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

typedef enum attentile_feature_map {
  ATTENTILE_NO_FEATURE_MAP = 0,
  ATTENTILE_RELU = 1,
  ATTENTILE_ELU_PLUS_ONE = 2
} attentile_feature_map;

/* With f the feature map and g = exp(log_decay), each key updates the state:
 *
 *   kv = g * kv + f(k) v^T        k_sum = g * k_sum + f(k)
 *
 * and out = scale * f(q)^T kv, divided by scale * f(q).k_sum + eps if `normalize`. With `causal`,
 * L equals S and query t sees the state after key t; without, every query sees the final state.
 * Batch axes and "wide" are as in softmax attention. Both passes are deterministic. */
typedef struct attentile_linear_attention_args {
  size_t size;

  attentile_tensor q; /* [..., Hq, L, D] */
  attentile_tensor k; /* [..., Hkv, S, D]; query head h uses head h / (Hq / Hkv) */
  attentile_tensor v; /* [..., Hkv, S, Dv] */

  /* Results; all but `out` are optional. */
  attentile_tensor out;          /* [..., Hq, L, Dv], q's type */
  attentile_tensor denominators; /* [..., Hq, L], wide; only with normalize */
  attentile_tensor final_kv;     /* [..., Hkv, D, Dv], wide */
  attentile_tensor final_k_sum;  /* [..., Hkv, D], wide */

  /* Optional inputs. Any axis may broadcast, but for the features of the state. */
  attentile_tensor log_decay;     /* [..., Hkv, S], q's type or float32: at most 0; causal only */
  attentile_tensor key_lengths;   /* [...], int32 or int64: later keys leave the state untouched */
  attentile_tensor initial_kv;    /* [..., Hkv, D, Dv], wide */
  attentile_tensor initial_k_sum; /* [..., Hkv, D], wide */

  double scale; /* if has_scale; the default is 1 */
  double eps;   /* if has_eps; the default is 1e-6 */
  int32_t has_scale;
  int32_t has_eps;
  int32_t causal;
  int32_t normalize;
  int32_t feature_map; /* attentile_feature_map */
  int32_t reserved;    /* 0 */

  /* More optional inputs. With either, only the batch axes of the decays and the initial state may
   * broadcast. */

  /* [..., Hkv, S, D], as log_decay, to which it is added: one for each row of the state. D is then
   * 1 to 256, and Dv is 1 to 512. */
  attentile_tensor feature_log_decay;
  /* [N + 1], int32 or int64; not with key_lengths. There is then one batch item, whose tokens from
   * entry n up to entry n + 1 are sequence n, L equals S, and the states are [N, Hkv, ...]. Other
   * tokens give zeros. */
  attentile_tensor cu_seqlens;
} attentile_linear_attention_args;

ATTENTILE_DECLARE_PASS(attentile_linear_attention, const attentile_linear_attention_args* args);
ATTENTILE_DECLARE_RESULT(attentile_linear_attention, attentile_linear_attention_args);

/* Each gradient has the shape and type of its tensor, and strides of its own. */
typedef struct attentile_linear_attention_gradients {
  size_t size;

  /* Given. */
  attentile_tensor out;
  attentile_tensor final_kv;    /* optional */
  attentile_tensor final_k_sum; /* optional */

  /* Results, each optional. They are overwritten, and summed over the axes that broadcast. */
  attentile_tensor q;
  attentile_tensor k;
  attentile_tensor v;
  attentile_tensor log_decay;
  attentile_tensor initial_kv;
  attentile_tensor initial_k_sum;
  attentile_tensor feature_log_decay;
} attentile_linear_attention_gradients;

/* `args` is the forward call's. With `normalize` it needs `out` and `denominators` as that call
 * wrote them; its other results are ignored. */
ATTENTILE_DECLARE_PASS(attentile_linear_attention_backward,
                       const attentile_linear_attention_args* args,
                       const attentile_linear_attention_gradients* gradients);
