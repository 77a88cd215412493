// The C ABI of batched CSR matrices.
#include "base/api/operation.hpp"
#include "csr/plan.hpp"
#include "csr/validate.hpp"

namespace attentile::api {

using Csr = Operation<csr::Validated>;

ATTENTILE_DEFINE_PASS(attentile_csr_convert_count, Csr("csr_convert_count"),
                      (const attentile_csr_convert_args* args), csr::Stage::count, args)
ATTENTILE_DEFINE_PASS(attentile_csr_convert, Csr("csr_convert"),
                      (const attentile_csr_convert_args* args), csr::Stage::forward, args)
ATTENTILE_DEFINE_PASS(attentile_csr_convert_backward, Csr("csr_convert_backward"),
                      (const attentile_csr_convert_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_count, Csr("csr_bmm_count"),
                      (const attentile_csr_bmm_args* args), csr::Stage::count, args)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm, Csr("csr_bmm"), (const attentile_csr_bmm_args* args),
                      csr::Stage::forward, args)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_backward, Csr("csr_bmm_backward"),
                      (const attentile_csr_bmm_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)

}  // namespace attentile::api
