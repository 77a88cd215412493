// Hands the tasks of each step of linear attention to the workers.
#include "linear/cpu/kernels.hpp"

#include "linear/cpu/decay_gradient.hpp"
#include "linear/cpu/passes.hpp"
#include "linear/cpu/sweep.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using namespace linear_kernels;

template <typename Real>
class RunSteps final : public StepRunner {
 public:
  RunSteps(const LinearCall& call, Denormals denormals) : call_(call), denormals_(denormals) {}

  bool overflowed() const { return overflow_.raised(); }

 private:
  // Calls body(item, scratch).
  void for_each(int64_t items, const auto& body) {
    const int64_t workers = call_.plan.tiling.workers;
    for_each_item(call_.threads, workers, items, [&](int64_t worker, int64_t item) {
      const FloatMode mode(denormals_);
      const OverflowWatch overflow;
      void* const scratch = call_.workspace + worker * call_.plan.scratch_bytes;
      body(item, Scratch<Real>{static_cast<Real*>(scratch)});
      if (overflow.noticed()) overflow_.raise();
    });
  }

  // Calls body(head_id, row, scratch).
  void for_each_row(const BatchShape& batch, int64_t heads, int64_t rows, const auto& body) {
    constexpr int64_t kRowsOfItem = 128;
    const int64_t blocks = ceil_div(rows, kRowsOfItem);
    for_each(batch.count() * heads * blocks, [&](int64_t item, Scratch<Real> scratch) {
      const HeadId head_id{batch, item / blocks / heads, item / blocks % heads};
      const int64_t first = item % blocks * kRowsOfItem;
      for (int64_t row = first; row < smaller(first + kRowsOfItem, rows); ++row) {
        body(head_id, row, scratch);
      }
    });
  }

  void run(const Sweep& sweep) override {
    for_each(sweep.tasks(), [&](int64_t task, Scratch<Real> scratch) {
      SweepWorker<Real>(sweep, static_cast<uint32_t>(task), scratch).run();
    });
  }

  void run(const SegmentScan& scan) override {
    for_each_row(scan.batch, scan.heads, scan.key_features,
                 [&](const HeadId& head_id, int64_t row, auto /*scratch*/) {
                   scan_row<Real>(scan, head_id, row);
                 });
  }

  void run(const PartSum& sum) override {
    for_each_row(sum.kept, sum.heads, sum.rows,
                 [&](const HeadId& head_id, int64_t row, auto scratch) {
                   sum_row(sum, head_id, row, scratch);
                 });
  }

  void run(const RowFactors& factors) override {
    for_each_row(factors.batch, factors.heads, factors.rows,
                 [&](const HeadId& head_id, int64_t row, auto scratch) {
                   if (find_row_factors(factors, head_id, row, scratch)) overflow_.raise();
                 });
  }

  void run(const DecayGradient& gradient) override {
    const Sweep& sweep = gradient.sweep;
    for_each(gradient.tasks(), [&](int64_t task, Scratch<Real> scratch) {
      const int64_t index = task / gradient.stretches();
      const HeadId head_id{sweep.batch, index / sweep.heads, index % sweep.heads};
      DecayWorker<Real>(gradient, head_id, task % gradient.stretches(), scratch).run();
    });
  }

  const LinearCall& call_;
  Denormals denormals_;
  SharedFlag overflow_;
};

}  // namespace

bool run_linear_steps(const LinearCall& call, Denormals denormals) {
  return with_wide_type(call.plan.problem.layouts.q.type, [&]<typename Real>() {
    RunSteps<Real> runner(call, denormals);
    call.plan.visit(call.data, call.workspace, runner);
    return runner.overflowed();
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
