// The C ABI of V:N:M matrices.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "vnm/cpu/run.hpp"
#include "vnm/gpu/run.hpp"

namespace attentile::api {
namespace {

struct LaunchVnm {
  void operator()(const vnm::Validated& call, const vnm::CpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_vnm(call, plan, workspace, context.threads());
  }

  void operator()(const vnm::Validated& call, const vnm::GpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_vnm(call, plan, workspace, context.queue());
  }
};

using Vnm = Operation<vnm::Validated, LaunchVnm>;

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_vnm_prune, Vnm("vnm_prune"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::prune, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_convert, Vnm("vnm_convert"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::convert, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_product, Vnm("vnm_product"),
                      (const attentile_vnm_product_args* args), args)

}  // namespace attentile::api
