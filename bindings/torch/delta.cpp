// The operators of the delta rule.
#include "call.hpp"

namespace attentile::torch {
namespace {

using Args = attentile_delta_rule_args;

void read_inputs(Call& call, auto& args) {
  call.input("q", args.q);
  call.input("k", args.k);
  call.input("v", args.v);
  call.input("beta", args.beta);
  call.optional_input("log_decay", args.log_decay);
  call.optional_input("feature_log_decay", args.feature_log_decay);
  call.optional_input("cu_seqlens", args.cu_seqlens);
}

void read_options(Call& call, auto& args) {
  args.has_scale = call.optional_real("scale", args.scale);
  args.l2_norm = call.flag("l2_norm");
}

void forward(Call& call) {
  auto args = sized_struct<Args>();
  read_inputs(call, args);
  call.optional_input("initial_state", args.initial_state);
  read_options(call, args);
  const bool returns_state = call.flag("return_state");
  call.result("out", args.out);
  call.result("state", args.final_state, returns_state);
  call.run(ATTENTILE_FORWARD(attentile_delta_rule, args));
}

void backward(Call& call) {
  auto args = sized_struct<Args>();
  auto gradients = sized_struct<attentile_delta_rule_gradients>();
  read_inputs(call, args);
  call.optional_input("initial_state", args.initial_state);
  call.input("grad_out", gradients.out);
  call.optional_input("grad_state", gradients.final_state);
  read_options(call, args);
  call.read_wanted_gradients();
  call.gradient(gradients.q, args.q);
  call.gradient(gradients.k, args.k);
  call.gradient(gradients.v, args.v);
  call.gradient(gradients.beta, args.beta);
  call.gradient(gradients.log_decay, args.log_decay);
  call.gradient(gradients.feature_log_decay, args.feature_log_decay);
  call.gradient(gradients.initial_state, args.initial_state);
  call.run(ATTENTILE_BACKWARD(attentile_delta_rule, args), &gradients);
}

void with_states(Call& call) {
  auto args = sized_struct<attentile_delta_rule_with_states_args>();
  read_inputs(call, args);
  call.mutable_input("states", args.states);
  call.input("state_indices", args.state_indices);
  read_options(call, args);
  call.result("out", args.out);
  call.run(ATTENTILE_FORWARD(attentile_delta_rule_with_states, args));
}

ATTENTILE_OPERATOR(delta_rule, forward);
ATTENTILE_OPERATOR(delta_rule_backward, backward);
ATTENTILE_OPERATOR(delta_rule_with_states, with_states);

}  // namespace
}  // namespace attentile::torch
