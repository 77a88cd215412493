#include "linear/gpu/run.hpp"

#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "linear/gpu/launches.hpp"
#include "linear/values.hpp"

namespace attentile::cuda {
namespace {

class LaunchSteps final : public StepRunner {
 public:
  LaunchSteps(bool hopper, void* stream) : hopper_(hopper), stream_(stream) {}

 private:
  void run(const Sweep& sweep) override {
    (hopper_ ? linear::launch_hopper_sweep : linear::launch_portable_sweep)(sweep, stream_);
  }
  void run(const SegmentScan& scan) override { linear::launch(scan, stream_); }
  void run(const PartSum& sum) override { linear::launch(sum, stream_); }
  void run(const RowFactors& factors) override { linear::launch(factors, stream_); }
  void run(const DecayGradient& gradient) override { linear::launch(gradient, stream_); }

  bool hopper_;
  void* stream_;
};

}  // namespace

void run_linear_attention(const ValidatedLinear& call, const GpuLinearPlan& plan,
                          std::byte* workspace, const Queue& queue) {
  const DeviceScope scope(queue.device);
  if (checks_asked_for(queue)) check_values(call, HostCopy(queue));
  LinearData staged = call.data();
  for (const auto& [name, operand, staging] : plan.copies) {
    staged.*operand = workspace + staging.offset;
    copy_in(staging.copy, call.data().*operand, staged.*operand, queue.stream);
  }
  LaunchSteps launches(plan.hopper(), queue.stream);
  plan.visit(staged, workspace, launches);
  check_if_asked(queue);
}

}  // namespace attentile::cuda
