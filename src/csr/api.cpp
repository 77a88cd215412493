// The C ABI of batched CSR matrices.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "csr/cpu/run.hpp"
#include "csr/gpu/run.hpp"
#include "csr/plan.hpp"
#include "csr/validate.hpp"

namespace attentile::api {
namespace {

struct LaunchCsr {
  void operator()(const csr::Validated& call, const csr::CpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_csr(plan, workspace, call.entries(), context.threads());
  }

  void operator()(const csr::Validated& call, const csr::GpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_csr(plan, workspace, call.entries(), context.queue());
  }
};

using Csr = Operation<csr::Validated, LaunchCsr>;

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_csr_convert_count, Csr("csr_convert_count"),
                      (const attentile_csr_convert_args* args), csr::Stage::count, args, nullptr)
ATTENTILE_DEFINE_PASS(attentile_csr_convert, Csr("csr_convert"),
                      (const attentile_csr_convert_args* args), csr::Stage::forward, args, nullptr)
ATTENTILE_DEFINE_PASS(attentile_csr_convert_backward, Csr("csr_convert_backward"),
                      (const attentile_csr_convert_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_count, Csr("csr_bmm_count"),
                      (const attentile_csr_bmm_args* args), csr::Stage::count, args, nullptr)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm, Csr("csr_bmm"), (const attentile_csr_bmm_args* args),
                      csr::Stage::forward, args, nullptr)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_backward, Csr("csr_bmm_backward"),
                      (const attentile_csr_bmm_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)

}  // namespace attentile::api
