// The C ABI of the score products.
#include "base/api/operation.hpp"
#include "products/plan.hpp"
#include "products/validate.hpp"

namespace attentile::api {

using Products = Operation<products::Validated>;

ATTENTILE_DEFINE_PASS(attentile_attention_scores, Products("attention_scores"),
                      (const attentile_attention_scores_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_scores_backward, Products("attention_scores backward"),
                      (const attentile_attention_scores_args* args,
                       const attentile_attention_scores_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_triangular_matmul, Products("triangular_matmul"),
                      (const attentile_triangular_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_triangular_matmul_backward, Products("triangular_matmul backward"),
                      (const attentile_triangular_matmul_args* args,
                       const attentile_triangular_matmul_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_batched_matmul, Products("batched_matmul"),
                      (const attentile_batched_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_batched_matmul_backward, Products("batched_matmul backward"),
                      (const attentile_batched_matmul_args* args,
                       const attentile_batched_matmul_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
