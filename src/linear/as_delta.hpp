// Causal linear attention is the delta rule without its correction.
#pragma once

#include "delta/problem.hpp"
#include "linear/problem.hpp"

namespace attentile {

template <typename T>
DeltaOperands<T> as_delta(const LinearOperands<T>& given) {
  return {.q = given.q,
          .k = given.k,
          .v = given.v,
          .log_decay = given.log_decay,
          .feature_log_decay = given.feature_log_decay,
          .cu_seqlens = given.cu_seqlens,
          .initial_state = given.initial_kv,
          .out = given.out,
          .final_state = given.final_kv,
          .grad_out = given.grad_out,
          .grad_final_state = given.grad_final_kv,
          .grad_q = given.grad_q,
          .grad_k = given.grad_k,
          .grad_v = given.grad_v,
          .grad_log_decay = given.grad_log_decay,
          .grad_feature_log_decay = given.grad_feature_log_decay,
          .grad_initial_state = given.grad_initial_kv,
          .key_lengths = given.key_lengths,
          .initial_sum = given.initial_k_sum,
          .final_sum = given.final_k_sum,
          .denominators = given.denominators,
          .grad_final_sum = given.grad_final_k_sum,
          .grad_initial_sum = given.grad_initial_k_sum};
}

inline DeltaProblem as_delta(const LinearProblem& problem) {
  return {.backward = problem.backward,
          .batch = problem.batch,
          .sequences = problem.sequences,
          .key_heads = problem.key_heads,
          .value_heads = problem.key_heads,
          .tokens = problem.keys,
          .key_features = problem.key_features,
          .value_features = problem.value_features,
          .scale = problem.scale,
          .corrects = false,
          .queries_per_state = problem.key_heads > 0 ? problem.query_heads / problem.key_heads : 1,
          .feature_map = problem.feature_map,
          .normalize = problem.normalize,
          .eps = problem.eps,
          .layouts = as_delta(problem.layouts)};
}

}  // namespace attentile
