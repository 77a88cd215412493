// The C ABI of attention's tangents.
#include "attention/tangent/plan.hpp"
#include "attention/tangent/validate.hpp"
#include "base/api/operation.hpp"

namespace attentile::api {

using Tangent = Operation<ValidatedTangent>;

ATTENTILE_DEFINE_PASS(attentile_attention_tangent, Tangent("attention tangent"),
                      (const attentile_attention_args* args,
                       const attentile_attention_tangents* tangents),
                      args, tangents)
ATTENTILE_DEFINE_PASS(attentile_attention_score_tangents, Tangent("attention score tangents"),
                      (const attentile_attention_args* args,
                       const attentile_attention_tangents* tangents,
                       const attentile_attention_score_derivatives* derivatives),
                      args, tangents, derivatives)

}  // namespace attentile::api
