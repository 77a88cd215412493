#include "attention/merge/gpu/launches.hpp"
#include "attention/merge/validate.hpp"

namespace attentile {

void run(const ValidatedMerge& call, const GpuMergePlan& plan, std::byte* /*workspace*/,
         const cuda::Queue& queue) {
  if (plan.blocks > 0) cuda::launch_merge(call.problem(), call.data(), plan.blocks, queue.stream);
}

}  // namespace attentile
