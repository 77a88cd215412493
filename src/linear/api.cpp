// The C ABI of linear attention.
#include "base/api/operation.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile::api {

using Linear = Operation<ValidatedLinear>;

ATTENTILE_DEFINE_PASS(attentile_linear_attention, Linear("linear_attention"),
                      (const attentile_linear_attention_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_linear_attention_backward, Linear("linear_attention backward"),
                      (const attentile_linear_attention_args* args,
                       const attentile_linear_attention_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
