#include <utility>
#include <variant>

#include "base/failure.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/plan.hpp"
#include "csr/validate.hpp"

namespace attentile::csr {
namespace {

class RunSteps {
 public:
  RunSteps(InstructionSet set, const cpu::CsrWorkers& workers) : set_(set), workers_(workers) {}

  void operator()(const Compress& step) const { finish(step, compress(step, workers_)); }
  void operator()(const SparseProduct& step) const {
    finish(step, ATTENTILE_BUILD_FOR(set_, multiply_sparse)(step, workers_));
  }
  void operator()(const DenseProduct& step) const {
    ATTENTILE_BUILD_FOR(set_, multiply_dense)(step, workers_);
  }
  void operator()(const SampledProduct& step) const {
    ATTENTILE_BUILD_FOR(set_, multiply_sampled)(step, workers_);
  }
  void operator()(const auto& step) const { run_step(step, workers_); }

 private:
  static void finish(const auto& step, bool rows_fitted) {
    if (step.counts) return turn_counts_into_offsets(step.out);
    if (rows_fitted) return;
    fail(Fault::invalid_argument, "out.row_offsets do not fit the result; expected those that the ",
         "_count call wrote for the same inputs");
  }

  static void turn_counts_into_offsets(const Sparse& out) {
    int64_t total = 0;
    for (int64_t row = 0; row < out.rows(); ++row) {
      const int64_t count = std::exchange(out.row_offsets.at<int64_t>(row), total);
      total += count;
    }
    out.row_offsets.at<int64_t>(out.rows()) = total;
  }

  InstructionSet set_;
  cpu::CsrWorkers workers_;
};

}  // namespace

void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  call.check_values(in_place);
  const RunSteps run_steps(plan.instruction_set, {threads, plan.workers});
  for (const Step& step : plan.steps(workspace)) std::visit(run_steps, step);
  if (call.entries() != nullptr) *call.entries() = plan.problem.out.sparse.entries();
}

}  // namespace attentile::csr
