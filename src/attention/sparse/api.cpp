// The C ABI of attention to listed keys.
#include "attention/sparse/plan.hpp"
#include "attention/sparse/validate.hpp"
#include "base/api/operation.hpp"

namespace attentile::api {

using SparseAttention = Operation<ValidatedSparseAttention>;

ATTENTILE_DEFINE_PASS(attentile_sparse_attention, SparseAttention("sparse.attention"),
                      (const attentile_attention_args* args, const attentile_key_lists* lists),
                      args, lists)
ATTENTILE_DEFINE_PASS(attentile_sparse_attention_backward,
                      SparseAttention("sparse.attention backward"),
                      (const attentile_attention_args* args, const attentile_key_lists* lists,
                       const attentile_attention_gradients* gradients),
                      args, lists, gradients)

}  // namespace attentile::api
