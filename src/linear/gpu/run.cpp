#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "linear/gpu/launches.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile {
namespace {

class LaunchSteps final : public StepRunner {
 public:
  LaunchSteps(bool hopper, void* stream) : hopper_(hopper), stream_(stream) {}

 private:
  void run(const Sweep& sweep) override {
    (hopper_ ? cuda::linear::launch_hopper_sweep : cuda::linear::launch_portable_sweep)(sweep,
                                                                                        stream_);
  }
  void run(const SegmentScan& scan) override { cuda::linear::launch(scan, stream_); }
  void run(const PartSum& sum) override { cuda::linear::launch(sum, stream_); }
  void run(const RowFactors& factors) override { cuda::linear::launch(factors, stream_); }
  void run(const DecayGradient& gradient) override { cuda::linear::launch(gradient, stream_); }

  bool hopper_;
  void* stream_;
};

}  // namespace

void run(const ValidatedLinear& call, const GpuLinearPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  LinearData staged = call.data();
  for (const auto& [name, operand, staging] : plan.copies) {
    staged.*operand = workspace + staging.offset;
    cuda::copy_in(staging.copy, call.data().*operand, staged.*operand, queue.stream);
  }
  LaunchSteps launches(plan.hopper(), queue.stream);
  plan.visit(staged, workspace, launches);
}

}  // namespace attentile
