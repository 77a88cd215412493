// Hands the delta rule's tasks to the workers, and then finishes what no single task owns.
#include "delta/cpu/kernels.hpp"

#include "base/cpu/runtime/float_mode.hpp"
#include "delta/cpu/backward.hpp"
#include "delta/cpu/clear_rows.hpp"
#include "delta/cpu/forward.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using namespace delta_kernels;

constexpr int64_t kWidestRow = DeltaProblem::kMostValueFeatures;

// Packed tokens that lie outside every sequence get zeros. Parts get them too, to be summed.
void clear_spare_tokens(const DeltaCall& call) {
  const DeltaProblem& problem = call.plan.problem;
  const delta::Sequences sequences(problem, call.data);
  if (!sequences.packed()) return;
  const Range<int> covered = sequences.covered(sequences.count);
  if (covered.size() == problem.tokens) return;
  const auto clear = [&](const Layout& layout, void* data, int64_t heads, int64_t columns) {
    if (!layout.present() || data == nullptr) return;
    clear_rows({layout, data, 0}, heads, 0, covered.begin, columns);
    clear_rows({layout, data, 0}, heads, covered.end, sequences.tokens, columns);
  };
  const DeltaOperands<Layout>& layouts = problem.layouts;
  const DeltaData& data = call.data;
  const int64_t parts = call.plan.heads * call.plan.slices;
  if (!problem.backward) {
    const int64_t heads = problem.value_heads * problem.queries_per_state;
    clear(layouts.out, data.out, heads, problem.value_features);
    clear(layouts.denominators, data.denominators, heads, 1);
  }
  clear(layouts.grad_q, data.grad_q, parts, problem.key_features);
  clear(layouts.grad_k, data.grad_k, parts, problem.key_features);
  clear(layouts.grad_v, data.grad_v, call.plan.heads, problem.value_features);
  clear(layouts.grad_beta, data.grad_beta, parts, 1);
  clear(layouts.grad_log_decay, data.grad_log_decay, parts, 1);
  clear(layouts.grad_feature_log_decay, data.grad_feature_log_decay, parts, problem.key_features);
}

// Adds the parts of some rows of one head of a gradient, always in the same order.
template <typename Real>
void sum_parts(const DeltaCall& call, const delta::GradientParts& parts, int64_t item, int64_t head,
               Range<int64_t> rows) {
  const Layout& layout = call.plan.problem.layouts.*parts.layout;
  const TensorRows target(parts.target, call.given.*parts.data, parts.kept, item);
  const int64_t first = layout.batch_offset(parts.kept, item);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Real sum[kWidestRow];
    Real term[kWidestRow];
    fill_zeros(sum, round_up(parts.columns, kLanes<Real>));
    for (int64_t other = 0; other < parts.summed.count(); ++other) {
      const TensorRows source(layout, call.data.*parts.data,
                              first + layout.batch_offset(parts.summed, other));
      for (int64_t part = 0; part < parts.parts_per_head; ++part) {
        read_run(source.row(head * parts.parts_per_head + part, row), parts.columns, term);
        for (int64_t at = 0; at < parts.columns; at += kLanes<Real>) {
          add_to(sum + at, load(term + at));
        }
      }
    }
    write_run<Real>(sum, parts.columns, 1, target.row(head, row));
  }
}

template <typename Real>
bool run_in(const DeltaCall& call) {
  const CpuDeltaPlan& plan = call.plan;
  const DeltaProblem& problem = plan.problem;
  const int64_t tasks = problem.sequences * plan.heads * plan.slices;
  SharedFlag overflowed;
  for_each_item(call.threads, plan.workers, tasks, [&](int64_t worker, int64_t task) {
    void* const scratch = call.workspace + worker * plan.scratch.bytes;
    const OverflowWatch overflow;
    if (problem.backward) {
      if (BackwardTask<Real>(call, task, static_cast<Real*>(scratch)).run()) overflowed.raise();
    } else {
      ForwardTask<Real>(call, task, static_cast<Real*>(scratch)).run();
    }
    if (overflow.noticed()) overflowed.raise();
  });
  clear_spare_tokens(call);

  for (int index = 0; index < plan.summed_count; ++index) {
    constexpr int64_t kRowsOfItem = 256;
    const delta::GradientParts& parts = plan.summed[index];
    const int64_t blocks = ceil_div(parts.rows, kRowsOfItem);
    const int64_t items = parts.kept.count() * parts.heads * blocks;
    for_each_item(call.threads, plan.workers, items, [&](int64_t /*worker*/, int64_t item) {
      const int64_t first = item % blocks * kRowsOfItem;
      sum_parts<Real>(call, parts, item / blocks / parts.heads, item / blocks % parts.heads,
                      {first, smaller(first + kRowsOfItem, parts.rows)});
    });
  }
  return overflowed.raised();
}

}  // namespace

bool run_delta_tasks(const DeltaCall& call) {
  return call.plan.in_float64 ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace attentile::cpu::ATTENTILE_ISA
