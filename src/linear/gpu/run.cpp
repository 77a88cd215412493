#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "linear/as_delta.hpp"
#include "linear/gpu/launches.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile {
namespace {

using namespace cuda::linear_kernels;

class LaunchSteps final : public StepRunner {
 public:
  LaunchSteps(bool hopper, void* stream) : hopper_(hopper), stream_(stream) {}

 private:
  void run(const Sweep& sweep) override {
    if (!hopper_) return launch_portable_sweep(sweep, stream_);
    const bool is_bfloat16 = sweep.x.view.layout.type == ElementType::bfloat16;
    (is_bfloat16 ? launch_ring_sweep : launch_group_sweep)(sweep, stream_);
  }
  void run(const SegmentScan& scan) override { launch(scan, stream_); }
  void run(const PartSum& sum) override { launch(sum, stream_); }
  void run(const RowFactors& factors) override { launch(factors, stream_); }
  void run(const DecayGradient& gradient) override {
    if (gradient.sweep.compact_trace) return launch_span_decay_gradient(gradient, stream_);
    launch(gradient, stream_);
  }
  void run(const PackedLayout& layout) override { launch(layout, stream_); }
  void run(const PackedLeftovers& step) override { launch(step, stream_); }

  bool hopper_;
  void* stream_;
};

}  // namespace

void run(const ValidatedLinear& call, const GpuLinearPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  if (plan.by_feature) return run_delta(*plan.by_feature, as_delta(call.data()), workspace, queue);
  LinearData staged = call.data();
  for (const auto& [name, operand, staging] : plan.copies) {
    staged.*operand = workspace + staging.offset;
    cuda::copy_in(staging.copy, call.data().*operand, staged.*operand, queue.stream);
  }
  LaunchSteps launches(plan.hopper(), queue.stream);
  plan.visit(staged, workspace, launches);
}

}  // namespace attentile
