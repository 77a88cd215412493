#include <variant>

#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "base/failure.hpp"
#include "csr/gpu/launches.hpp"
#include "csr/plan.hpp"
#include "csr/validate.hpp"

namespace attentile::csr {
namespace {

using namespace cuda::csr_kernels;

struct LaunchStep {
  Card card;

  void operator()(const Copy& step) const {
    cuda::copy_in(step.copy, step.from, step.to, card.stream);
  }
  void operator()(const auto& step) const { launch(step, card); }
};

// The one wait of a call. The kernels say only that an index is bad, and the host finds out which.
int64_t read_entries(const Validated& call, const cuda::Queue& queue) {
  const Sparse& out = call.problem().out.sparse;
  const int64_t entries = wait_for_total(&out.row_offsets.at<int64_t>(out.rows()), queue.stream);
  if (entries >= 0) return entries;
  call.check_values(cuda::HostCopy(queue));
  fail(Fault::invalid_argument, "the indices changed during the call; expected them to stay");
}

}  // namespace

void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  const LaunchStep launch_step{{queue.stream, plan.multiprocessors}};
  for (const Step& step : plan.steps(workspace)) std::visit(launch_step, step);
  if (call.entries() != nullptr) *call.entries() = read_entries(call, queue);
}

}  // namespace attentile::csr
