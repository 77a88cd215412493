// Calls of the operations that carry a state: linear attention and the delta rule.
#include <algorithm>

#include "call.hpp"

namespace attentile::fuzz {
namespace {

void maybe_decay(Call& call, attentile_tensor& field, const Sizes& shape) {
  call.maybe(field, shape, call.choose.one_of({call.type, int32_t{ATTENTILE_FLOAT32}}));
  call.fill(field, [](int64_t index) { return -0.125 * static_cast<double>(index % 5); });
}

// The batch axes of a call's tokens, and those of its states.
struct Batches {
  Sizes tokens;
  Sizes states;
};

Batches maybe_pack(Call& call, attentile_tensor& cu_seqlens, const Sizes& batch, int64_t tokens) {
  if (call.choose.below(3) != 0) return {batch, batch};
  const int64_t sequences = call.size();
  call.set(cu_seqlens, {plus(sequences, 1)},
           call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64}));
  const int64_t first = call.choose.below(2);
  call.fill(cu_seqlens, [&](int64_t index) { return std::min(first + index * index, tokens); });
  return {Sizes(call.choose.below(2), 1), {sequences}};
}

// Sets what both of the delta rule's structs have, and returns the shape of the states.
Sizes set_delta_rule(Call& call, auto& args, const Sizes& dense_batch) {
  const Heads heads(call);
  const int64_t tokens = call.size();
  const int64_t features = call.size(1);
  const int64_t values = call.size(1);
  const Batches batches = maybe_pack(call, args.cu_seqlens, dense_batch, tokens);
  const Sizes keys = join(batches.tokens, {heads.keys, tokens, features});
  const Sizes rows = join(batches.tokens, {heads.queries, tokens});
  call.set(args.q, call.broadcast(keys, 3));
  call.set(args.k, call.broadcast(keys, 3));
  call.set(args.v, join(rows, {values}));
  call.set_like(args.out, args.v);
  call.set(args.beta, call.broadcast(rows, 2));
  call.fill(args.beta, [](int64_t index) { return 0.5 * static_cast<double>(index % 5); });
  maybe_decay(call, args.log_decay, call.broadcast(rows, 2));
  maybe_decay(call, args.feature_log_decay, call.broadcast(join(rows, {features}), 3));
  args.has_scale = call.choose.flag();
  args.scale = 0.25;
  args.l2_norm = call.choose.flag();
  return join(batches.states, {heads.queries, features, values});
}

}  // namespace

void build_linear_attention(Call& call) {
  auto& args = call.make<attentile_linear_attention_args>();
  args.causal = call.choose.flag();
  args.normalize = call.choose.flag();
  args.feature_map = static_cast<int32_t>(call.choose.below(3));
  const Heads heads(call);
  const int64_t keys = call.size();
  const int64_t features = call.size(1);
  const int64_t values = call.size(1);
  const Batches batches = maybe_pack(call, args.cu_seqlens, call.batch(), keys);
  const Sizes& batch = batches.tokens;
  const bool packed = args.cu_seqlens.dtype != ATTENTILE_ABSENT;
  const Sizes rows = join(batch, {heads.queries, args.causal != 0 || packed ? keys : call.size()});
  const Sizes key_rows = join(batch, {heads.keys, keys});
  const Sizes k_sum = join(batches.states, {heads.keys, features});
  call.set(args.q, join(rows, {features}));
  call.set(args.k, call.broadcast(join(key_rows, {features}), 3));
  call.set(args.v, call.broadcast(join(key_rows, {values}), 3));
  call.set(args.out, join(rows, {values}));
  if (args.normalize != 0) call.set(args.denominators, rows, call.wide);
  call.maybe(args.final_kv, join(k_sum, {values}), call.wide);
  call.maybe(args.final_k_sum, k_sum, call.wide);
  if (args.causal != 0) {
    maybe_decay(call, args.feature_log_decay, call.broadcast(join(key_rows, {features}), 3));
  }
  const bool in_full = packed || args.feature_log_decay.dtype != ATTENTILE_ABSENT;
  const size_t kept = packed ? 3 : in_full ? 2 : 1;
  call.maybe(args.initial_kv, call.broadcast(join(k_sum, {values}), kept + 1), call.wide);
  call.maybe(args.initial_k_sum, call.broadcast(k_sum, kept), call.wide);
  if (!packed) call.maybe(args.key_lengths, call.broadcast(batch), ATTENTILE_INT64);
  call.fill(args.key_lengths, [&](int64_t index) { return keys - index % (keys + 1); });
  if (args.causal != 0)
    maybe_decay(call, args.log_decay, call.broadcast(key_rows, in_full ? 2 : 0));
  auto& gradients = call.make<attentile_linear_attention_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.final_kv, args.final_kv);
  call.maybe_like(gradients.final_k_sum, args.final_k_sum);
  call.maybe_like(gradients.q, args.q);
  call.maybe_like(gradients.k, args.k);
  call.maybe_like(gradients.v, args.v);
  call.maybe_like(gradients.log_decay, args.log_decay);
  call.maybe_like(gradients.feature_log_decay, args.feature_log_decay);
  call.maybe_like(gradients.initial_kv, args.initial_kv);
  call.maybe_like(gradients.initial_k_sum, args.initial_k_sum);
  ATTENTILE_ADD_PASS(call, attentile_linear_attention, args);
  call.add_results(attentile_linear_attention_result, args);
  ATTENTILE_ADD_PASS(call, attentile_linear_attention_backward, args, gradients);
}

void build_delta_rule(Call& call) {
  auto& args = call.make<attentile_delta_rule_args>();
  const Sizes states = set_delta_rule(call, args, call.batch());
  const bool packed = args.cu_seqlens.dtype != ATTENTILE_ABSENT;
  call.maybe(args.initial_state, packed ? states : call.broadcast(states, 3), call.wide);
  call.maybe(args.final_state, states, call.wide);
  auto& gradients = call.make<attentile_delta_rule_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.final_state, args.final_state);
  call.maybe_like(gradients.q, args.q);
  call.maybe_like(gradients.k, args.k);
  call.maybe_like(gradients.v, args.v);
  call.maybe_like(gradients.beta, args.beta);
  call.maybe_like(gradients.log_decay, args.log_decay);
  call.maybe_like(gradients.feature_log_decay, args.feature_log_decay);
  call.maybe_like(gradients.initial_state, args.initial_state);
  ATTENTILE_ADD_PASS(call, attentile_delta_rule, args);
  call.add_results(attentile_delta_rule_result, args);
  ATTENTILE_ADD_PASS(call, attentile_delta_rule_backward, args, gradients);
}

void build_delta_rule_with_states(Call& call) {
  auto& args = call.make<attentile_delta_rule_with_states_args>();
  Sizes states = set_delta_rule(call, args, {call.size()});
  const int64_t sequences = states[0];
  states[0] = plus(sequences, call.choose.below(2));
  call.set(args.states, states, call.wide);
  call.set(args.state_indices, {sequences}, call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64}));
  call.fill(args.state_indices, [&](int64_t index) { return states[0] - 2 - index; });
  ATTENTILE_ADD_PASS(call, attentile_delta_rule_with_states, args);
  call.add_results(attentile_delta_rule_with_states_result, args);
}

}  // namespace attentile::fuzz
