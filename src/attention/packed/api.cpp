// The C ABI of attention over packed sequences.
#include "attentile/attentile.h"
#include "attention/cpu/packed.hpp"
#include "attention/gpu/packed.hpp"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"

namespace attentile::api {
namespace {

struct LaunchVarlen {
  void operator()(const ValidatedVarlen& call, const CpuVarlenPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_varlen(call, plan, workspace, context.threads());
  }

  void operator()(const ValidatedVarlen& call, const GpuVarlenPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_varlen(call, plan, workspace, context.queue());
  }
};

using Varlen = Operation<ValidatedVarlen, LaunchVarlen>;
constexpr Varlen kVarlen("attention_varlen");
constexpr Varlen kVarlenBackward("attention_varlen backward");

}  // namespace
}  // namespace attentile::api

using attentile::api::kVarlen;
using attentile::api::kVarlenBackward;

attentile_status attentile_attention_varlen(const attentile_attention_args* args,
                                            const attentile_sequences* sequences,
                                            const attentile_context* context) {
  return kVarlen.run(context, args, sequences);
}

attentile_status attentile_attention_varlen_workspace(const attentile_attention_args* args,
                                                      const attentile_sequences* sequences,
                                                      const attentile_context* context,
                                                      size_t* bytes) {
  return kVarlen.workspace(bytes, context, args, sequences);
}

attentile_status attentile_attention_varlen_explain(const attentile_attention_args* args,
                                                    const attentile_sequences* sequences,
                                                    const attentile_context* context,
                                                    const char** text) {
  return kVarlen.explain(text, context, args, sequences);
}

attentile_status attentile_attention_varlen_backward(const attentile_attention_args* args,
                                                     const attentile_sequences* sequences,
                                                     const attentile_attention_gradients* gradients,
                                                     const attentile_context* context) {
  return kVarlenBackward.run(context, args, sequences, gradients);
}

attentile_status attentile_attention_varlen_backward_workspace(
    const attentile_attention_args* args, const attentile_sequences* sequences,
    const attentile_attention_gradients* gradients, const attentile_context* context,
    size_t* bytes) {
  return kVarlenBackward.workspace(bytes, context, args, sequences, gradients);
}

attentile_status attentile_attention_varlen_backward_explain(
    const attentile_attention_args* args, const attentile_sequences* sequences,
    const attentile_attention_gradients* gradients, const attentile_context* context,
    const char** text) {
  return kVarlenBackward.explain(text, context, args, sequences, gradients);
}
