// The kernel that finishes a prefill on every card since Ampere.
#include "attention/gpu/prefill/finish.cuh"

namespace attentile::cuda::prefill {

void finish_portable(const Call& call, const PrefillPlan& plan, void* stream) {
  finish(call, plan, stream);
}

}  // namespace attentile::cuda::prefill
