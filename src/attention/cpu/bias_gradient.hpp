// The gradients of the bias and of ALiBi's slopes. Each work item owns a patch of a gradient and
// visits every score that the patch was broadcast to, so no sum is shared or larger than a patch.
#pragma once

#include <cstdint>

#include "attention/cpu/batch_split.hpp"
#include "attention/cpu/block.hpp"
#include "attention/cpu/gain.hpp"
#include "attention/cpu/score_gradients.hpp"
#include "base/cpu/runtime/float_mode.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// One axis of the scores, in `steps` pieces. Where the bias broadcasts, one patch takes them all.
struct BiasAxis {
  bool own;
  int64_t steps;

  int64_t patches() const { return own ? steps : 1; }

  // Removes this axis's digit from a patch's number, and returns the pieces that it stands for.
  Span take(int64_t& patch) const {
    const int64_t index = patch % patches();
    patch /= patches();
    return own ? Span{index, index + 1} : Span{0, steps};
  }
};

template <typename Real>
class BiasGradient {
 public:
  BiasGradient(const AttentionCall& call, BackwardAttempt<Real>& attempt)
      : call_(call),
        attempt_(attempt),
        layout_(call.problem.layouts.grad_bias),
        batch_(call.problem.batch, [this](int axis) { return layout_.batch[axis] == 0; }),
        groups_{layout_.head != 0, call.problem.query_heads / call.plan.folded_heads},
        query_blocks_{layout_.row != 0, call.plan.query_blocks},
        key_runs_{layout_.column != 0, ceil_div(call.problem.keys, kCpuBiasKeys)} {}

  void run() const {
    const int64_t patches =
        batch_.outer_count() * groups_.patches() * query_blocks_.patches() * key_runs_.patches();
    for_each_item(call_.threads, call_.plan.threads, patches,
                  [this](int64_t worker, int64_t patch) { run_patch(worker, patch); });
  }

 private:
  void run_patch(int64_t worker, int64_t patch) const {
    const AmxScope amx(call_);
    const Span key_runs = key_runs_.take(patch);
    const Span query_blocks = query_blocks_.take(patch);
    const Span groups = groups_.take(patch);
    const Span keys{key_runs.begin * kCpuBiasKeys,
                    smaller(key_runs.end * kCpuBiasKeys, call_.problem.keys)};
    const int64_t folded = call_.plan.folded_heads;
    const Block first(call_, batch_.item(patch, 0), groups.begin * folded, query_blocks.begin);

    auto* const sums = scratch_at<double>(call_, worker, call_.plan.scratch.bias_sums);
    fill_zeros(sums, first.rows() * kCpuBiasKeys);
    for (int64_t inner = 0; inner < batch_.inner_count(); ++inner) {
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        for (int64_t block = query_blocks.begin; block < query_blocks.end; ++block) {
          add_block(Block(call_, batch_.item(patch, inner), group * folded, block), keys, worker,
                    sums);
        }
      }
    }
    write(first, keys, sums);
  }

  // The row whose sums a block's row adds to: the first that has the same bias.
  int64_t sum_row(int64_t row) const {
    const int64_t head = row % call_.plan.folded_heads;
    return (query_blocks_.own ? row - head : 0) + (groups_.own ? head : 0);
  }

  void add_block(const Block& block, Span keys, int64_t worker, double* sums) const {
    ScoreGradients<Real> scores(block, {keys}, worker, GradientOf::logits, attempt_.gain());
    const FloatMode mode(Denormals::flushed);
    const Span tiles = tiles_of(scores.keys());
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      if (!scores.start_tile(tile)) continue;
      for (int64_t row = 0; row < block.rows(); row += kPanelRows<Real>) {
        const Span seen = scores.compute_panel(row);
        if (seen.empty()) continue;
        double* const columns = sums + (key_runs_.own ? seen.begin - keys.begin : 0);
        block.for_each_row_of(scores.gradients(row, seen), [&](int64_t at, const Real* gradients) {
          add_row(gradients, seen.size(), columns + sum_row(at) * kCpuBiasKeys);
        });
      }
    }
  }

  void add_row(const Real* gradients, int64_t count, double* sums) const {
    int64_t key = 0;
    for (; key_runs_.own && key + kLanes<double> <= count; key += kLanes<double>) {
      store(sums + key, load(sums + key) + load_widened<double>(gradients + key));
    }
    for (; key < count; ++key) sums[key_runs_.own ? key : 0] += gradients[key];
  }

  void write(const Block& block, Span keys, const double* sums) const {
    const TensorRows grad_bias = ATTENTILE_OPERAND(call_, grad_bias, block.item());
    const int64_t count = key_runs_.own ? keys.size() : 1;
    Real rounded[kCpuBiasKeys] = {};
    const double inverse_gain = 1 / double{attempt_.gain()};
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (sum_row(row) != row) continue;
      if (!all_finite(sums + row * kCpuBiasKeys, 1, count, 0)) attempt_.report_overflow();
      for (int64_t key = 0; key < count; key += kLanes<double>) {
        store_narrowed<double>(rounded + key, load(sums + row * kCpuBiasKeys + key) * inverse_gain);
      }
      attempt_.write(rounded, count, 1, block.row_of(grad_bias, row, keys.begin));
    }
  }

  const AttentionCall& call_;
  BackwardAttempt<Real>& attempt_;
  const Layout& layout_;
  BatchSplit batch_;
  BiasAxis groups_;
  BiasAxis query_blocks_;
  BiasAxis key_runs_;
};

// Adds up what the pass over q, k and v left for each row, less the share of its residual.
template <typename Real>
void write_slope_gradient(const AttentionCall& call, BackwardAttempt<Real>& attempt) {
  const Layout& layout = call.problem.layouts.grad_alibi_slopes;
  const BatchSplit batch(call.problem.batch, [&](int axis) { return layout.batch[axis] == 0; });
  const BiasAxis all_heads{layout.head != 0, call.problem.query_heads};
  const BiasAxis all_queries{layout.row != 0, call.problem.queries};
  for (int64_t index = 0; index < batch.outer_count() * all_heads.patches() * all_queries.patches();
       ++index) {
    int64_t patch = index;
    const Span queries = all_queries.take(patch);
    const Span heads = all_heads.take(patch);
    double sum = 0;
    for (int64_t inner = 0; inner < batch.inner_count(); ++inner) {
      const int64_t item = batch.item(patch, inner);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        for (int64_t query = queries.begin; query < queries.end; ++query) {
          const CpuRowSums& sums = row_sums_at(call, item, head, query);
          sum += sums.slope + (sums.has_residual ? sums.residual * sums.mean_distance : 0);
        }
      }
    }
    const TensorRows result = ATTENTILE_OPERAND(call, grad_alibi_slopes, batch.item(patch, 0));
    attempt.write_sum(sum, result.row(heads.begin, queries.begin));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
