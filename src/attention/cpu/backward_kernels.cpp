// The backward pass. No two workers ever add to the same sum at once, and every sum is taken in an
// order that the plan fixes, so the bits are the same on every run. See docs/internals/cpu.md.
#include <cstdint>

#include "attention/cpu/backward_block.hpp"
#include "attention/cpu/batch_split.hpp"
#include "attention/cpu/bias_gradient.hpp"
#include "attention/cpu/gain.hpp"
#include "attention/cpu/kernels.hpp"
#include "attention/cpu/residual.hpp"
#include "attention/cpu/row_terms.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// A gradient group's sums for the gradient of q, k or v: [batch slot][head][row][feature].
template <typename Real>
struct GradientSums {
  const Layout& layout;
  void* result;
  Real* sums;
  int64_t query_heads_per_head;
  int64_t rows;
  int64_t features;
  int64_t pitch;
  double scale;
};

// The batch items and heads that add to the same gradients of q, k or v.
template <typename Real>
class GradientGroup {
 public:
  // `buffer` picks one of the plan's sets of sums.
  GradientGroup(const AttentionCall& call, BackwardAttempt<Real>& attempt, int64_t index,
                int64_t buffer)
      : call_(call),
        attempt_(attempt),
        problem_(call.problem),
        group_(call.plan.gradient_group),
        batch_(problem_.batch, [this](int axis) { return group_.shares_axis[axis]; }),
        outer_(index * group_.query_heads / problem_.query_heads),
        first_head_(index * group_.query_heads % problem_.query_heads),
        gradients_{{problem_.layouts.grad_q, call.data.grad_q, sums_in(buffer, group_.grad_q), 1,
                    problem_.queries, problem_.key_features, call.plan.key_pitch, problem_.scale},
                   {problem_.layouts.grad_k, call.data.grad_k, sums_in(buffer, group_.grad_k),
                    problem_.query_heads / problem_.key_heads, problem_.keys, problem_.key_features,
                    call.plan.key_pitch, problem_.scale},
                   {problem_.layouts.grad_v, call.data.grad_v, sums_in(buffer, group_.grad_v),
                    problem_.query_heads / problem_.value_heads, problem_.keys,
                    problem_.value_features, call.plan.value_pitch, 1}} {}

  void clear(int64_t part) const {
    for_each_share(part,
                   [](const Gradient& /*gradient*/, AddTo<Real> sums, int64_t rows, Run /*first*/) {
                     fill_zeros(sums.data, rows * sums.pitch);
                     if (sums.errors != 0) fill_zeros(sums.data + sums.errors, rows * sums.pitch);
                   });
  }

  void accumulate(int64_t worker, int64_t query_part, int64_t key_part) const {
    for_each_block(query_part, [&](const Block& block, const BlockSums<Real>& sums) {
      BackwardBlock<Real>(block, worker, sums, attempt_.gain()).run(key_part);
    });
  }

  // Once the part's blocks have met all the keys.
  void correct(int64_t worker, int64_t query_part) const {
    if (!problem_.layouts.grad_q.present()) return;
    for_each_block(query_part, [&](const Block& block, const BlockSums<Real>& sums) {
      ResidualCorrection<Real>(call_, worker, sums.grad_q).run(block);
    });
  }

  void write(int64_t part) const {
    for_each_share(part, [&](const Gradient& gradient, AddTo<Real> sums, int64_t rows, Run first) {
      const Run column{first.data, first.type, gradient.layout.row};
      if (!all_finite(sums.data, rows, gradient.features, sums.pitch)) attempt_.report_overflow();
      const SplitScale<Real> scale(gradient.scale, -attempt_.exponent());
      Real factor = scale.of_queries * scale.of_sums;
      if (!__builtin_isnormal(factor)) {  // then it takes two steps
        factor = scale.of_sums;
        scale_row(sums.data, rows * sums.pitch, scale.of_queries);
      }
      for (int64_t row = 0; row < rows; ++row) {
        attempt_.write(sums.at(row, 0).data, gradient.features, factor,
                       {column.from(row).data, first.type, first.stride});
      }
    });
  }

 private:
  using Gradient = GradientSums<Real>;

  // Calls visit(block, sums). Blocks are dealt to the parts by where their gradient of q lies, so
  // parts never share one.
  template <typename Visit>
  void for_each_block(int64_t query_part, const Visit& visit) const {
    const CpuAttentionPlan& plan = call_.plan;
    for (int64_t member = 0; member < batch_.inner_count(); ++member) {
      const int64_t slot = batch_.slot(problem_.layouts.grad_q, member).index;
      for (int64_t head = 0; head < group_.query_heads; head += plan.folded_heads) {
        const int64_t fold = (slot * group_.query_heads + head) / plan.folded_heads;
        const auto if_wanted = [&](const Gradient& gradient) {
          return gradient.layout.present() ? sums_of(gradient, member, head) : AddTo<Real>{};
        };
        const BlockSums<Real> sums{if_wanted(gradients_[0]), if_wanted(gradients_[1]),
                                   if_wanted(gradients_[2])};
        for (int64_t index = 0; index < plan.query_blocks; ++index) {
          if ((fold * plan.query_blocks + index) % group_.parts != query_part) continue;
          visit(Block(call_, batch_.item(outer_, member), first_head_ + head, index), sums);
        }
      }
    }
  }

  Real* sums_in(int64_t buffer, int64_t offset) const {
    return workspace_at<Real>(call_, call_.plan.group_sums + buffer * group_.bytes + offset);
  }

  // `head` is a query head, counted from the gradient group's first.
  AddTo<Real> sums_of(const Gradient& gradient, int64_t member, int64_t head) const {
    const int64_t slot = batch_.slot(gradient.layout, member).index;
    const int64_t matrix = (slot * group_.query_heads + head) / gradient.query_heads_per_head;
    const int64_t errors = group_.errors / static_cast<int64_t>(sizeof(Real));
    return {gradient.sums + matrix * gradient.rows * gradient.pitch, gradient.pitch, errors};
  }

  // Calls visit(gradient, sums, rows, first row of the result) for a part's share of each matrix.
  template <typename Visit>
  void for_each_share(int64_t part, const Visit& visit) const {
    for (const Gradient& gradient : gradients_) {
      if (!gradient.layout.present()) continue;
      const Span rows{gradient.rows * part / group_.parts,
                      gradient.rows * (part + 1) / group_.parts};
      const int64_t step = gradient.query_heads_per_head;
      for (int64_t member = 0; member < batch_.inner_count(); ++member) {
        if (!batch_.slot(gradient.layout, member).first) continue;
        const TensorRows result(gradient.layout, gradient.result, problem_.batch,
                                batch_.item(outer_, member));
        for (int64_t head = 0; head < group_.query_heads; head += step) {
          visit(gradient, sums_of(gradient, member, head).at(rows.begin, 0), rows.size(),
                result.row((first_head_ + head) / step, rows.begin));
        }
      }
    }
  }

  const AttentionCall& call_;
  BackwardAttempt<Real>& attempt_;
  const AttentionProblem& problem_;
  const GradientGroupLayout& group_;
  BatchSplit batch_;
  int64_t outer_;
  int64_t first_head_;
  Gradient gradients_[3];  // of q, k and v
};

template <typename Real>
void run_whole_groups(const AttentionCall& call, BackwardAttempt<Real>& attempt) {
  const CpuAttentionPlan& plan = call.plan;
  for_each_item(call.threads, plan.threads, plan.gradient_group.count,
                [&](int64_t worker, int64_t index) {
                  const AmxScope amx(call);
                  const GradientGroup<Real> group(call, attempt, index, worker);
                  group.clear(0);
                  group.accumulate(worker, 0, 0);
                  group.correct(worker, 0);
                  group.write(0);
                });
}

// In round r, part p takes its own queries and the keys of part p + r. The parts of a round touch
// different sums, and the rounds together cover every pair.
template <typename Real>
void run_groups_in_rounds(const AttentionCall& call, BackwardAttempt<Real>& attempt) {
  const int64_t parts = call.plan.gradient_group.parts;
  const auto for_each_part = [&](const auto& body) {
    for_each_item(call.threads, call.plan.threads, call.plan.gradient_group.count * parts,
                  [&](int64_t worker, int64_t at) {
                    body(GradientGroup<Real>(call, attempt, at / parts, at / parts), worker,
                         at % parts);
                  });
  };
  for_each_part([](const GradientGroup<Real>& group, int64_t /*worker*/, int64_t part) {
    group.clear(part);
  });
  for (int64_t round = 0; round < parts; ++round) {
    for_each_part([&](const GradientGroup<Real>& group, int64_t worker, int64_t part) {
      const AmxScope amx(call);
      group.accumulate(worker, part, (part + round) % parts);
      if (round == parts - 1) group.correct(worker, part);
    });
  }
  for_each_part([](const GradientGroup<Real>& group, int64_t /*worker*/, int64_t part) {
    group.write(part);
  });
}

// Returns whether any sum was not finite.
template <typename Real>
bool run_attempt(const AttentionCall& call, Attempt which) {
  const auto& layouts = call.problem.layouts;
  BackwardAttempt<Real> attempt(which);
  find_row_terms(call, attempt.gain());
  if (layouts.grad_q.present() || layouts.grad_k.present() || layouts.grad_v.present() ||
      layouts.grad_alibi_slopes.present()) {
    call.plan.gradient_group.parts == 1 ? run_whole_groups(call, attempt)
                                        : run_groups_in_rounds(call, attempt);
  }
  if (layouts.grad_bias.present()) BiasGradient<Real>(call, attempt).run();
  if (layouts.grad_alibi_slopes.present()) write_slope_gradient(call, attempt);
  if (layouts.grad_sinks.present()) find_sink_gradients(call, attempt);
  return attempt.needs_repair();
}

}  // namespace

void attention_backward(const AttentionCall& call) {
  with_wide_type(call.problem.layouts.q.type, [&]<typename Real>() {
    if (run_attempt<Real>(call, Attempt::first) && any_row_has_weights<Real>(call)) {
      run_attempt<Real>(call, Attempt::repair);
    }
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
