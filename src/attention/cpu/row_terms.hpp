// The part of the softmax's derivative that a row's keys share (see score_gradients.hpp), and the
// gradient of the sinks, which needs nothing else.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/gain.hpp"
#include "attention/cpu/score_gradients.hpp"
#include "attention/cpu/totals.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// sums[row] += the row's weights, after dropout, dotted with their given gradients.
template <typename Real>
void add_weight_terms(const Block& block, int64_t worker, Real gain, Real* sums) {
  const AttentionCall& call = block.call();
  const TensorRows grad_weights = ATTENTILE_OPERAND(call, grad_weights, block.item());
  SavedWeights<Real> saved(block, all_keys(call), worker, TileUse::dots);
  Real* const scores = scratch_at<Real>(call, worker, call.plan.scratch.scores);
  const auto add_strip = [&](Strip<Real> strip) {
    saved.softmax.weigh(strip);
    if (saved.dropout.present()) saved.dropout.apply(strip);
    Vector<Real> sum{};
    block.for_each_column_of<Real>(
        grad_weights, strip.first_row, strip.keys, [&](int64_t key, Vector<Real> gradient) {
          sum = add_term<Gaps::left>(load(strip.at(key)), gradient * gain, sum);
        });
    store(sums + strip.first_row, load(sums + strip.first_row) + sum);
  };
  saved.for_each_panel(block.rows(), scores, [&](Strip<Real> panel) {
    saved.logits.compute(saved.key_tile, panel);
    for (int64_t vector = 0; vector < block.strips_from<Real>(panel.first_row); ++vector) {
      add_strip(panel.beside(vector));
    }
  });
}

// As add_output_terms below, from the diagonal of the very product that gives grad_out . value.
template <typename Real>
void add_paired_output_terms(const Block& block, int64_t worker, Real gain, Real* sums) {
  const AttentionCall& call = block.call();
  const CpuScratchLayout& scratch = call.plan.scratch;
  const int64_t features = call.problem.value_features;
  PairPanels grad_out;
  grad_out.read(block, ATTENTILE_OPERAND(call, grad_out, block.item()), features, gain,
                scratch_at<Pair>(call, worker, scratch.grad_out));
  PairTile out;
  out.use(call.plan.pairs, scratch_at<Pair>(call, worker, scratch.values), nullptr,
          call.plan.value_pitch);
  for (int64_t row = 0; row < block.rows(); row += kLanes<Real>) {
    const int64_t rows = smaller(kLanes<Real>, block.rows() - row);
    const Strip<Real> products{
        scratch_at<Real>(call, worker, scratch.scores), kLanes<Real>, row, {0, rows}};
    out.read(block, ATTENTILE_OPERAND(call, out, block.item()), features, {row, row + rows});
    grad_out.dot(out, 1, products, 1);
    for (int64_t index = 0; index < rows; ++index) sums[row + index] += products.at(index)[index];
  }
}

// The same for a decoding block.
template <typename Real>
void add_decode_output_terms(const Block& block, int64_t worker, Real gain, Real* sums) {
  const AttentionCall& call = block.call();
  const CpuAttentionPlan& plan = call.plan;
  const int64_t features = call.problem.value_features;
  const auto read = [&](const TensorRows& tensor, int64_t buffer, Real factor) {
    DecodeFactor<Real> rows;
    rows.read(block, tensor, features, scratch_at<Real>(call, worker, buffer),
              [=](int64_t /*row*/) { return factor; });
    return rows;
  };
  RowList out;
  out.assign(read(ATTENTILE_OPERAND(call, out, block.item()), plan.scratch.grad_out_rows, 1).tile(),
             {0, block.rows()});
  const Real one = 1;
  const Strip<Real> products{scratch_at<Real>(call, worker, plan.scratch.scores),
                             kCpuMaxListedDecodeRows, 0, out.keys};
  read(ATTENTILE_OPERAND(call, grad_out, block.item()), plan.scratch.grad_out, gain)
      .dot(out, out, &one, products);
  for (int64_t row = 0; row < block.rows(); ++row) sums[row] += products.at(row)[row];
}

// sums[row] += grad_out . out, which is the weighted sum of grad_out . value. It adds in the order
// of PanelFactor::dot, so that where one key has all the weight the two cancel exactly.
template <typename Real>
void add_output_terms(const Block& block, int64_t worker, Real gain, Real* sums) {
  if (block.call().plan.decode) return add_decode_output_terms(block, worker, gain, sums);
  if constexpr (kMayPair<Real>) {
    if (in_pairs(block.call())) return add_paired_output_terms(block, worker, gain, sums);
  }
  const TensorRows out = ATTENTILE_OPERAND(block.call(), out, block.item());
  const TensorRows grad_out = ATTENTILE_OPERAND(block.call(), grad_out, block.item());
  const int64_t features = block.call().problem.value_features;
  Vector<Real> gradients[kPiece];
  for (int64_t row = 0; row < block.rows(); row += kLanes<Real>) {
    for (int64_t first = 0; first < features; first += kPiece) {
      const Span piece{first, smaller(first + kPiece, features)};
      block.for_each_column_of<Real>(grad_out, row, piece, [&](int64_t feature, Vector<Real> x) {
        gradients[feature - first] = x * gain;
      });
      Vector<Real> sum{};
      block.for_each_column_of<Real>(out, row, piece, [&](int64_t feature, Vector<Real> x) {
        sum = multiply_add(x, gradients[feature - first], sum);
      });
      store(sums + row, load(sums + row) + sum);
    }
  }
}

// 0 for a row without a sink, and for a token outside every packed sequence.
template <typename Real>
Real sink_weight(Real sink, Run stats) {
  const Real log_sum = *stats.from(1).as<Real>();
  if (sink == -kInfinity<Real> || log_sum == -kInfinity<Real>) return 0;
  return VectorMath<Real>::exp((sink - *stats.as<Real>()) - log_sum);
}

// Also starts each row's CpuRowSums.
template <typename Real>
void find_row_terms(const AttentionCall& call, Real gain) {
  for_each_item(call.threads, call.plan.threads, call.plan.blocks, [&](int64_t worker, int64_t at) {
    const AmxScope amx(call);
    const Block block = Block::numbered(call, at);
    const TensorRows grad_lse = ATTENTILE_OPERAND(call, grad_lse, block.item());
    const TensorRows row_stats = ATTENTILE_OPERAND(call, row_stats, block.item());
    const TensorRows sinks = ATTENTILE_OPERAND(call, sinks, block.item());
    Real terms[kCpuMaxBlockRows] = {};
    add_output_terms(block, worker, gain, terms);
    if (call.problem.layouts.grad_weights.present()) add_weight_terms(block, worker, gain, terms);
    for (int64_t row = 0; row < block.rows(); ++row) {
      const Real of_lse = grad_lse.present() ? *block.row_of(grad_lse, row).as<Real>() * gain : 0;
      const Real term = terms[row] - of_lse;
      row_term_at<Real>(call, block.item(), block.head(row), block.query(row)) = term;

      // With the sink's, the gradients of the logits add up to that of the LSE.
      const Run stats = block.row_of(row_stats, row);
      CpuRowSums sums{};
      sums.residual = -of_lse;
      if (sinks.present()) {
        const auto sink = read_first<Real>(sinks.row(block.head(row), 0));
        sums.residual += Sink<Real>::gradient(sink_weight(sink, stats), term);
      }
      // The log-sum is 0 if one key has all the weight.
      sums.has_residual = !call.problem.partial_rows && *stats.from(1).as<Real>() > 0;
      row_sums_of(block, row) = sums;
    }
  });
}

// Whether the weights of any row are numbers.
template <typename Real>
bool any_row_has_weights(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  for (int64_t item = 0; item < problem.batch.count(); ++item) {
    const TensorRows stats = ATTENTILE_OPERAND(call, row_stats, item);
    for (int64_t row = 0; row < problem.query_heads * problem.queries; ++row) {
      const Run log_sum = stats.row(row / problem.queries, row % problem.queries, 1);
      if (!__builtin_isnan(*log_sum.as<Real>())) return true;
    }
  }
  return false;
}

template <typename Real>
double sink_gradient(const AttentionCall& call, int64_t head) {
  const auto sink = read_first<Real>(ATTENTILE_OPERAND(call, sinks, 0).row(head, 0));
  double sum = 0;
  for (int64_t item = 0; item < call.problem.batch.count(); ++item) {
    const TensorRows stats = ATTENTILE_OPERAND(call, row_stats, item);
    for (int64_t query = 0; query < call.problem.queries; ++query) {
      const double weight = sink_weight(sink, stats.row(head, query));
      if (weight != 0)
        sum += Sink<double>::gradient(weight, row_term_at<Real>(call, item, head, query));
    }
  }
  return sum;
}

template <typename Real>
void find_sink_gradients(const AttentionCall& call, BackwardAttempt<Real>& attempt) {
  const TensorRows grad_sinks = ATTENTILE_OPERAND(call, grad_sinks, 0);
  const int64_t heads = call.problem.query_heads;
  const int64_t sinks = grad_sinks.layout().head == 0 ? 1 : heads;
  for_each_item(call.threads, call.plan.threads, sinks, [&](int64_t /*worker*/, int64_t sink) {
    double sum = 0;
    for (int64_t head = sink; head < heads; head += sinks) sum += sink_gradient<Real>(call, head);
    attempt.write_sum(sum, grad_sinks.row(sink, 0));
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
