// Softmax attention and its gradients by the textbook formula, in float64.
#pragma once

#include "attentile/attentile.h"
#include "support/array.hpp"

namespace attentile::test {

struct AttentionTruth {
  Array out;
  Array lse;
  Array weights;
  Array grad_q;
  Array grad_k;
  Array grad_v;
  Array grad_bias;
  Array grad_sinks;
  Array grad_alibi_slopes;
};

// All tensors are in host memory. With dropout, args.weights must hold a forward call's result:
// its zeros say which weights were dropped, so the oracle needs no copy of the generator.
AttentionTruth attention_oracle(const attentile_attention_args& args,
                                const attentile_attention_gradients& gradients);

}  // namespace attentile::test
