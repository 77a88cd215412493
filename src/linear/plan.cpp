#include "linear/plan.hpp"

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "linear/as_delta.hpp"
#include "linear/tiles.hpp"

namespace attentile {
namespace {

constexpr int64_t kMostFeatures = 2048;

constexpr double kWorkOfOneThread = 2e5;  // in multiply-adds

// A GPU has no registers to keep its state's rounding errors in, and those of similar tokens add
// up.
constexpr int64_t kLongestFloat32Segment = 256;

class DescribeSteps final : public StepRunner {
 public:
  std::string text;

 private:
  void add(const auto&... parts) { text += concatenate("step: ", parts..., "\n"); }

  void run(const Sweep& sweep) override {
    constexpr const char* kResults[] = {"out", "the gradient of q", "the gradient of k",
                                        "the gradient of v"};
    const char* const states = sweep.reversed() ? "the gradients of states" : "states";
    add("sweep for ", sweep.emits ? kResults[static_cast<int>(sweep.kind)] : states, ", tasks ",
        sweep.tasks(), ", slices ", sweep.x_slices, " x ", sweep.u_slices, ", segments ",
        sweep.segments, sweep.packed ? " of at most " : " of ", sweep.segment_tokens, " tokens");
  }
  void run(const SegmentScan& scan) override { add("scan over segments: ", scan.segments); }
  void run(const PartSum& sum) override {
    add("a result goes through the workspace, parts ", sum.summed.count() * sum.group * sum.count);
  }
  void run(const RowFactors& /*factors*/) override { add("the normaliser's row factors"); }
  void run(const DecayGradient& /*gradient*/) override { add("the gradient of log_decay"); }
  void run(const PackedLayout& /*layout*/) override { add("a list of the packed segments"); }
  void run(const PackedLeftovers& /*step*/) override { add("the tokens outside every sequence"); }
};

void size_workspace(LinearSteps& plan) {
  StepRunner ignore;
  plan.workspace_bytes = plan.visit({}, nullptr, ignore);
}

std::string describe_steps(const LinearSteps& plan) {
  DescribeSteps steps;
  plan.visit({}, nullptr, steps);
  return steps.text;
}

void plan_copies(GpuLinearPlan& plan) {
  using Layouts = LinearOperands<Layout>;
  LinearProblem& problem = plan.problem;
  if (problem.batch.count() == 0) return;
  const auto stage = [&](const char* name, Layout Layouts::*layout, void* LinearData::*data,
                         int64_t heads, int64_t rows, int64_t columns) {
    const Staging staging =
        stage_if_needed(problem.layouts.*layout, {problem.batch, heads, rows, columns},
                        Staging::Direction::in, plan.reserved);
    if (staging.needed()) plan.copies.push_back({name, data, staging});
  };
  const int64_t heads = problem.query_heads;
  stage("q", &Layouts::q, &LinearData::q, heads, problem.queries, problem.key_features);
  stage("k", &Layouts::k, &LinearData::k, problem.key_heads, problem.keys, problem.key_features);
  stage("v", &Layouts::v, &LinearData::v, problem.key_heads, problem.keys, problem.value_features);
  if (!problem.backward) return;
  stage("out", &Layouts::out, &LinearData::out, heads, problem.queries, problem.value_features);
  stage("the gradient of out", &Layouts::grad_out, &LinearData::grad_out, heads, problem.queries,
        problem.value_features);
}

void require_few_features(const LinearProblem& problem) {
  if (std::max(problem.key_features, problem.value_features) <= kMostFeatures) return;
  fail(Fault::unsupported, "q has ", problem.key_features, " features and v has ",
       problem.value_features, "; the limit is ", kMostFeatures);
}

}  // namespace

CpuLinearPlan plan_for(const LinearProblem& problem, const CpuInfo& cpu) {
  require_few_features(problem);
  // Reading and writing a state costs about as much as a few tokens.
  const double work =
      work_of(problem.batch.count(), problem.query_heads, problem.queries + problem.keys + 16,
              problem.key_features + 8, problem.value_features + 8);
  CpuLinearPlan plan;
  plan.problem = problem;
  plan.tiling = {kMostFeatures, kCpuSweepColumns, workers_for(work, kWorkOfOneThread, cpu.threads)};
  plan.instruction_set = cpu.instruction_set;
  if (problem.layouts.feature_log_decay.present()) {
    plan.workspace_bytes =
        plan.by_feature.emplace(plan_for(as_delta(problem), cpu)).workspace_bytes;
    return plan;
  }
  plan.scratch_bytes =
      cpu_scratch_elements(std::max(problem.key_features, problem.value_features)) *
      size_of(wide_type(problem.type()));
  plan.reserved.reserve({plan.tiling.workers, plan.scratch_bytes});
  size_workspace(plan);
  if (problem.packed() && plan.tiling.workers > 1) {
    // On one thread, no sequence needs more than the longest possible.
    const int64_t alone = plan_for(problem, CpuInfo{cpu.instruction_set, 1}).workspace_bytes;
    plan.workspace_bytes = std::max(plan.workspace_bytes, alone);
  }
  return plan;
}

GpuLinearPlan plan_for(const LinearProblem& problem, const GpuTarget& target) {
  require_few_features(problem);
  require_gpu_takes(target, "q", problem.type());
  const int capability = target.gpu.compute_capability;
  if (target.forced_family == "sm90" && capability != 90) {
    fail(Fault::unsupported, "ATTENTILE_KERNEL is sm90, and the GPU is sm", capability);
  }
  GpuLinearPlan plan;
  if (problem.layouts.feature_log_decay.present()) {
    plan.workspace_bytes =
        plan.by_feature.emplace(plan_for(as_delta(problem), target)).workspace_bytes;
    return plan;
  }
  plan.hopper_objection = hopper_ruled_out(target);
  plan.problem = problem;
  plan.tiling = {most_sweep_panels(problem.type(), plan.hopper()) * kPanelColumns,
                 kPanelColumns,
                 target.gpu.multiprocessors,
                 problem.type() == ElementType::float32 ? kLongestFloat32Segment : kLongestSegment,
                 true,
                 plan.hopper() && problem.type() == ElementType::bfloat16,
                 true};
  plan_copies(plan);
  size_workspace(plan);
  return plan;
}

std::string describe(const LinearProblem& problem) {
  std::string text = concatenate(
      "problem: ", name_of(problem.type()), ", batch ", problem.batch.count(), ", Hq ",
      problem.query_heads, ", Hkv ", problem.key_heads, ", L ", problem.queries, ", S ",
      problem.keys, ", D ", problem.key_features, ", Dv ", problem.value_features,
      "\noptions: scale ", problem.scale, ", feature map ", name_of(problem.feature_map));
  if (problem.packed()) text += concatenate(", packed sequences ", problem.sequences);
  if (problem.causal) text += ", causal";
  if (problem.normalize) text += concatenate(", normalize with eps ", problem.eps);
  const char* separator = "\ntensors: ";
  for_each_linear_operand(
      [&](const char* name, const Layout& layout) {
        if (layout.present()) text.append(std::exchange(separator, ", ")).append(name);
      },
      problem.layouts);
  return text + "\n";
}

std::string describe(const CpuLinearPlan& plan) {
  if (plan.by_feature) return describe(*plan.by_feature);
  return concatenate("kernel: ", name_of(plan.instruction_set), "\nthreads: ", plan.tiling.workers,
                     "\n", describe_steps(plan));
}

std::string describe(const GpuLinearPlan& plan) {
  if (plan.by_feature) return describe(*plan.by_feature);
  std::string text = concatenate(describe_gpu_family(plan.hopper_objection),
                                 "tiles: ", kChunkTokens, " tokens, a state of up to ",
                                 plan.tiling.x_width, " x ", plan.tiling.u_width, "\n");
  for (const auto& [name, data, staging] : plan.copies) text += describe_copy(name, staging.reason);
  return text + describe_steps(plan);
}

}  // namespace attentile
