// The operators of linear attention.
#include "call.hpp"

namespace attentile::torch {
namespace {

using Args = attentile_linear_attention_args;

void read_inputs(Call& call, Args& args) {
  call.input("q", args.q);
  call.input("k", args.k);
  call.input("v", args.v);
  call.optional_input("log_decay", args.log_decay);
  call.optional_input("initial_kv", args.initial_kv);
  call.optional_input("initial_k_sum", args.initial_k_sum);
  call.optional_input("key_lengths", args.key_lengths);
  call.optional_input("feature_log_decay", args.feature_log_decay);
  call.optional_input("cu_seqlens", args.cu_seqlens);
}

// Returns whether the final state is wanted.
bool read_options(Call& call, Args& args) {
  args.has_scale = args.has_eps = 1;
  args.scale = call.real("scale");
  args.eps = call.real("eps");
  args.causal = call.flag("causal");
  args.normalize = call.flag("normalize");
  args.feature_map = static_cast<int32_t>(call.integer("feature_map"));
  return call.flag("return_state");
}

void forward(Call& call) {
  auto args = sized_struct<Args>();
  read_inputs(call, args);
  const bool returns_state = read_options(call, args);
  call.result("out", args.out);
  call.result("kv", args.final_kv, returns_state);
  call.result("k_sum", args.final_k_sum, returns_state);
  call.result("denominators", args.denominators, args.normalize != 0);
  call.run(ATTENTILE_FORWARD(attentile_linear_attention, args));
}

void backward(Call& call) {
  auto args = sized_struct<Args>();
  auto gradients = sized_struct<attentile_linear_attention_gradients>();
  read_inputs(call, args);
  call.optional_input("out", args.out);
  call.optional_input("denominators", args.denominators);
  call.input("grad_out", gradients.out);
  call.optional_input("grad_kv", gradients.final_kv);
  call.optional_input("grad_k_sum", gradients.final_k_sum);
  read_options(call, args);
  call.read_wanted_gradients();
  call.gradient(gradients.q, args.q);
  call.gradient(gradients.k, args.k);
  call.gradient(gradients.v, args.v);
  call.gradient(gradients.log_decay, args.log_decay);
  call.gradient(gradients.initial_kv, args.initial_kv);
  call.gradient(gradients.initial_k_sum, args.initial_k_sum);
  call.gradient(gradients.feature_log_decay, args.feature_log_decay);
  call.run(ATTENTILE_BACKWARD(attentile_linear_attention, args), &gradients);
}

ATTENTILE_OPERATOR(linear_attention, forward);
ATTENTILE_OPERATOR(linear_attention_backward, backward);

}  // namespace
}  // namespace attentile::torch
