#include "csr/cpu/run.hpp"

#include <utility>
#include <variant>

#include "base/failure.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/values.hpp"

namespace attentile::cpu {
namespace {

class RunSteps {
 public:
  RunSteps(InstructionSet set, const CsrWorkers& workers) : set_(set), workers_(workers) {}

  void operator()(const csr::Compress& step) const { finish(step, compress(step, workers_)); }
  void operator()(const csr::SparseProduct& step) const {
    finish(step, ATTENTILE_BUILD_FOR(set_, multiply_sparse)(step, workers_));
  }
  void operator()(const csr::DenseProduct& step) const {
    ATTENTILE_BUILD_FOR(set_, multiply_dense)(step, workers_);
  }
  void operator()(const csr::SampledProduct& step) const {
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

  static void turn_counts_into_offsets(const csr::Sparse& out) {
    int64_t total = 0;
    for (int64_t row = 0; row < out.rows(); ++row) {
      const int64_t count = std::exchange(out.row_offsets.at<int64_t>(row), total);
      total += count;
    }
    out.row_offsets.at<int64_t>(out.rows()) = total;
  }

  InstructionSet set_;
  CsrWorkers workers_;
};

}  // namespace

void run_csr(const csr::CpuPlan& plan, std::byte* workspace, int64_t* entries,
             const Threads& threads) {
  csr::check_indices(plan.problem, [](const csr::Array& array, int64_t) { return array; });
  const RunSteps run(plan.instruction_set, {threads, plan.workers});
  for (const csr::Step& step : plan.steps(workspace)) std::visit(run, step);
  if (entries != nullptr) *entries = plan.problem.out.sparse.entries();
}

}  // namespace attentile::cpu
