// The kernel that finishes a prefill on Hopper, where it starts early.
#include "attention/gpu/prefill/finish.cuh"

namespace attentile::cuda::prefill {

void finish_hopper(const Call& call, const PrefillPlan& plan, void* stream) {
  finish(call, plan, stream);
}

}  // namespace attentile::cuda::prefill
