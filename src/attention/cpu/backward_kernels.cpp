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
  AddTo<Real> sums;
  int64_t query_heads_per_head;
  int64_t rows;
  int64_t features;
  double scale;
  bool of_keys;
};

void write_zeros(const TensorRows& matrix, Span rows, int64_t features) {
  const Layout& layout = matrix.layout();
  const int64_t together = layout.column == 1 ? features : 1;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < features; column += together) {
      fill_zeros(matrix.at(row, column).data, together * size_of(layout.type));
    }
  }
}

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
        slots_(call, buffer),
        gradients_{{problem_.layouts.grad_q, call.data.grad_q,
                    sums_in(buffer, group_.grad_q, call.plan.key_pitch), 1, problem_.queries,
                    problem_.key_features, problem_.scale, false},
                   {problem_.layouts.grad_k, call.data.grad_k,
                    sums_in(buffer, group_.grad_k, call.plan.key_pitch),
                    problem_.query_heads / problem_.key_heads, group_.key_rows,
                    problem_.key_features, problem_.scale, true},
                   {problem_.layouts.grad_v, call.data.grad_v,
                    sums_in(buffer, group_.grad_v, call.plan.value_pitch),
                    problem_.query_heads / problem_.value_heads, group_.key_rows,
                    problem_.value_features, 1, true}} {}

  void clear(int64_t part) const {
    if (part == 0 && slots_.present()) fill_slots();
    for_each_matrix([&](const Gradient& gradient, AddTo<Real> all, const TensorRows& result) {
      const Span rows = share_of(gradient.rows, part);
      for (int64_t copy = 0; copy < copies_of(gradient); ++copy) {
        const AddTo<Real> sums = in_copy(all, copy).at(rows.begin, 0);
        fill_zeros(sums.data, rows.size() * sums.pitch);
        // TileSums clears the errors of listed keys.
        if (sums.errors != 0 && !(gradient.of_keys && call_.lists != nullptr))
          fill_zeros(sums.data + sums.errors, rows.size() * sums.pitch);
      }
      if (gradient.of_keys && slots_.present() && attempt_.first())
        write_zeros(result, share_of(problem_.keys, part), gradient.features);
    });
  }

  void accumulate(int64_t worker, int64_t query_part, int64_t key_part) const {
    for_each_block(query_part, [&](const Block& block, const BlockSums<Real>& sums) {
      BackwardBlock<Real>(block, key_part, worker, sums, attempt_.gain()).run();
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
    for_each_matrix([&](const Gradient& gradient, AddTo<Real> all, const TensorRows& result) {
      const Span rows = share_of(gradient.rows, part);
      const AddTo<Real> sums = all.at(rows.begin, 0);
      for (int64_t copy = 1; copy < copies_of(gradient); ++copy) {
        const Real* const more = in_copy(sums, copy).data;
        for (int64_t at = 0; at < rows.size() * sums.pitch; at += kLanes<Real>) {
          store(sums.data + at, load(sums.data + at) + load(more + at));
        }
      }
      if (!all_finite(sums.data, rows.size(), gradient.features, sums.pitch))
        attempt_.report_overflow();
      const SplitScale<Real> scale(gradient.scale, -attempt_.exponent());
      Real factor = scale.of_queries * scale.of_sums;
      if (!__builtin_isnormal(factor)) {  // then it takes two steps
        factor = scale.of_sums;
        scale_row(sums.data, rows.size() * sums.pitch, scale.of_queries);
      }
      write_rows(gradient, all, rows, factor, result);
    });
  }

 private:
  using Gradient = GradientSums<Real>;

  Span share_of(int64_t rows, int64_t part) const {
    return {rows * part / group_.parts, rows * (part + 1) / group_.parts};
  }

  int64_t copies_of(const Gradient& gradient) const {
    return gradient.of_keys ? group_.parts / group_.key_parts : 1;
  }

  AddTo<Real> in_copy(AddTo<Real> sums, int64_t copy) const {
    return sums.at(0, copy * group_.copy_bytes / int64_t{sizeof(Real)});
  }

  // Flattened, because a Run that went through memory would wait for the stores of the row before.
  [[gnu::flatten]] void write_rows(const Gradient& gradient, AddTo<Real> sums, Span rows,
                                   Real factor, const TensorRows& result) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t token = gradient.of_keys ? slots_.key_of(row) : row;
      if (token >= 0)
        attempt_.write(sums.at(row, 0).data, gradient.features, factor, result.at(token));
    }
  }

  void fill_slots() const {
    slots_.fill([&](const auto& visit) {
      for (int64_t member = 0; member < batch_.inner_count(); ++member) {
        for (int64_t head = 0; head < group_.query_heads; head += call_.plan.folded_heads) {
          visit(batch_.item(outer_, member), first_head_ + head);
        }
      }
    });
  }

  // Calls visit(block, sums). Blocks are dealt to the parts by where their gradient of q lies, so
  // parts never share one.
  template <typename Visit>
  void for_each_block(int64_t query_part, const Visit& visit) const {
    const CpuAttentionPlan& plan = call_.plan;
    const int64_t copy = query_part / group_.key_parts;
    for (int64_t member = 0; member < batch_.inner_count(); ++member) {
      const int64_t slot = batch_.slot(problem_.layouts.grad_q, member).index;
      for (int64_t head = 0; head < group_.query_heads; head += plan.folded_heads) {
        const int64_t fold = (slot * group_.query_heads + head) / plan.folded_heads;
        const auto if_wanted = [&](const Gradient& gradient) {
          if (!gradient.layout.present()) return AddTo<Real>{};
          return in_copy(sums_of(gradient, member, head), gradient.of_keys ? copy : 0);
        };
        const BlockSums<Real> sums{if_wanted(gradients_[0]), if_wanted(gradients_[1]),
                                   if_wanted(gradients_[2]), slots_};
        for (int64_t index = 0; index < plan.query_blocks; ++index) {
          if ((fold * plan.query_blocks + index) % group_.parts != query_part) continue;
          visit(Block(call_, batch_.item(outer_, member), first_head_ + head, index), sums);
        }
      }
    }
  }

  AddTo<Real> sums_in(int64_t buffer, CpuSumsLayout layout, int64_t pitch) const {
    const int64_t offset = call_.plan.group_sums + buffer * group_.bytes + layout.offset;
    return {workspace_at<Real>(call_, offset), pitch, layout.errors / int64_t{sizeof(Real)}};
  }

  // `head` is a query head, counted from the gradient group's first.
  AddTo<Real> sums_of(const Gradient& gradient, int64_t member, int64_t head) const {
    const int64_t slot = batch_.slot(gradient.layout, member).index;
    const int64_t matrix = (slot * group_.query_heads + head) / gradient.query_heads_per_head;
    return gradient.sums.at(matrix * gradient.rows, 0);
  }

  // Calls visit(gradient, sums, result) for each head of each batch item of each gradient.
  template <typename Visit>
  void for_each_matrix(const Visit& visit) const {
    for (const Gradient& gradient : gradients_) {
      const Layout& layout = gradient.layout;
      if (!layout.present()) continue;
      const int64_t step = gradient.query_heads_per_head;
      for (int64_t member = 0; member < batch_.inner_count(); ++member) {
        if (!batch_.slot(layout, member).first) continue;
        const int64_t item = layout.batch_offset(problem_.batch, batch_.item(outer_, member));
        for (int64_t head = 0; head < group_.query_heads; head += step) {
          visit(gradient, sums_of(gradient, member, head),
                TensorRows(layout, gradient.result,
                           item + (first_head_ + head) / step * layout.head));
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
  KeySlots slots_;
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
  const int64_t rounds = call.plan.gradient_group.key_parts;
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
  for (int64_t round = 0; round < rounds; ++round) {
    for_each_part([&](const GradientGroup<Real>& group, int64_t worker, int64_t part) {
      const AmxScope amx(call);
      group.accumulate(worker, part, (part + round) % rounds);
      if (round == rounds - 1) group.correct(worker, part);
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
