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

struct CsrCall : csr::Validated {
  CsrCall(const csr::Stage* pass, const auto* args, const attentile_csr_gradients* gradients)
      : Validated(*pass, args, gradients) {}
};

using CsrOperation = Operation<CsrCall, LaunchCsr>;
constexpr csr::Stage kCount = csr::Stage::count;
constexpr csr::Stage kForward = csr::Stage::forward;
constexpr csr::Stage kBackward = csr::Stage::backward;
constexpr const attentile_csr_gradients* kNoGradients = nullptr;

}  // namespace
}  // namespace attentile::api

using namespace attentile::api;
using ConvertArgs = attentile_csr_convert_args;
using BmmArgs = attentile_csr_bmm_args;
using Gradients = attentile_csr_gradients;

// The three functions of attentile_<name>, whose structs are the last parameters here.
#define ATTENTILE_DEFINE_PASS(name, pass, gradients, ...)                                      \
  attentile_status attentile_##name(__VA_ARGS__, const attentile_context* context) {           \
    return CsrOperation(#name).run(context, &(pass), args, gradients);                         \
  }                                                                                            \
  attentile_status attentile_##name##_workspace(__VA_ARGS__, const attentile_context* context, \
                                                size_t* bytes) {                               \
    return CsrOperation(#name).workspace(bytes, context, &(pass), args, gradients);            \
  }                                                                                            \
  attentile_status attentile_##name##_explain(__VA_ARGS__, const attentile_context* context,   \
                                              const char** text) {                             \
    return CsrOperation(#name).explain(text, context, &(pass), args, gradients);               \
  }

ATTENTILE_DEFINE_PASS(csr_convert_count, kCount, kNoGradients, const ConvertArgs* args)
ATTENTILE_DEFINE_PASS(csr_convert, kForward, kNoGradients, const ConvertArgs* args)
ATTENTILE_DEFINE_PASS(csr_convert_backward, kBackward, gradients, const ConvertArgs* args,
                      const Gradients* gradients)
ATTENTILE_DEFINE_PASS(csr_bmm_count, kCount, kNoGradients, const BmmArgs* args)
ATTENTILE_DEFINE_PASS(csr_bmm, kForward, kNoGradients, const BmmArgs* args)
ATTENTILE_DEFINE_PASS(csr_bmm_backward, kBackward, gradients, const BmmArgs* args,
                      const Gradients* gradients)
