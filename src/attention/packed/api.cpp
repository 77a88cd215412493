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

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_attention_varlen, Varlen("attention_varlen"),
                      (const attentile_attention_args* args, const attentile_sequences* sequences),
                      args, sequences)
ATTENTILE_DEFINE_PASS(attentile_attention_varlen_backward, Varlen("attention_varlen backward"),
                      (const attentile_attention_args* args, const attentile_sequences* sequences,
                       const attentile_attention_gradients* gradients),
                      args, sequences, gradients)

}  // namespace attentile::api
