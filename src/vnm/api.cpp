// The C ABI of V:N:M matrices.
#include "base/api/operation.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::api {

using Vnm = Operation<vnm::Validated>;

ATTENTILE_DEFINE_PASS(attentile_vnm_prune, Vnm("vnm_prune"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::prune, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_convert, Vnm("vnm_convert"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::convert, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_product, Vnm("vnm_product"),
                      (const attentile_vnm_product_args* args), args)

}  // namespace attentile::api
