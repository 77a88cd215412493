/* Merging partial attention in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* For more parts than this, merge groups of them into float32, and then merge those results. */
#define ATTENTILE_MAX_MERGED_PARTS 8

/* Joins the results of attention over disjoint sets of keys into the result over all of them.
 *
 * The parts fill the arrays from index 0, and all have the results' shapes. Each of `outs` and
 * `out` may be float32, float16 or bfloat16, and the LSEs are float32; or else all are float64.
 * A row of a part whose LSE is -inf is not read. If every part's is, the row gets zeros and -inf.
 */
typedef struct attentile_merge_attention_args {
  size_t size;

  attentile_tensor outs[ATTENTILE_MAX_MERGED_PARTS]; /* [..., Dv] */
  attentile_tensor lses[ATTENTILE_MAX_MERGED_PARTS]; /* [...] */

  /* Results. */
  attentile_tensor out;
  attentile_tensor lse; /* optional */
} attentile_merge_attention_args;

ATTENTILE_DECLARE_PASS(attentile_merge_attention, const attentile_merge_attention_args* args);
ATTENTILE_DECLARE_RESULT(attentile_merge_attention, attentile_merge_attention_args);

typedef struct attentile_merge_attention_gradients {
  size_t size;

  /* Given. */
  attentile_tensor out;
  attentile_tensor lse; /* optional */

  /* Results, each optional, with the shape and type of its tensor. They are overwritten. */
  attentile_tensor outs[ATTENTILE_MAX_MERGED_PARTS];
  attentile_tensor lses[ATTENTILE_MAX_MERGED_PARTS];
} attentile_merge_attention_gradients;

/* `args` is the forward call's. Its `out` and `lse` are ignored. */
ATTENTILE_DECLARE_PASS(attentile_merge_attention_backward,
                       const attentile_merge_attention_args* args,
                       const attentile_merge_attention_gradients* gradients);
