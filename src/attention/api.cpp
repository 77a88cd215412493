// The C ABI of softmax attention: dense, over packed sequences and over a cache.
#include "attention/plan.hpp"
#include "attention/validate.hpp"
#include "base/api/operation.hpp"

namespace attentile::api {

using Attention = Operation<ValidatedAttention>;
using Args = attentile_attention_args;
using Gradients = attentile_attention_gradients;

ATTENTILE_DEFINE_PASS(attentile_attention, Attention("attention"), (const Args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_backward, Attention("attention backward"),
                      (const Args* args, const Gradients* gradients), args, gradients)
ATTENTILE_DEFINE_PASS(attentile_attention_varlen, Attention("attention_varlen"),
                      (const Args* args, const attentile_sequences* sequences), args, sequences)
ATTENTILE_DEFINE_PASS(attentile_attention_varlen_backward, Attention("attention_varlen backward"),
                      (const Args* args, const attentile_sequences* sequences,
                       const Gradients* gradients),
                      args, sequences, gradients)
ATTENTILE_DEFINE_PASS(attentile_attention_with_cache, Attention("attention_with_cache"),
                      (const attentile_attention_with_cache_args* args), args)

}  // namespace attentile::api
