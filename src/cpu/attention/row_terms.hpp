// The part of the softmax's derivative that a row's keys share (see score_gradients.hpp), and the
// gradient of the sinks, which needs nothing else.
#pragma once

#include <cstdint>

#include "cpu/attention/block.hpp"
#include "cpu/attention/score_gradients.hpp"
#include "cpu/attention/totals.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// sums[row] += the row's weights, after dropout, dotted with their given gradients.
template <typename Real>
void add_weight_terms(const Block& block, int64_t worker, Real* sums) {
  const AttentionCall& call = block.call();
  const Operand grad_weights = ATTENTILE_OPERAND(call, grad_weights, block.item());
  const SavedWeights<Real> saved(block, {0, call.problem.keys}, worker);
  Real* const scores = scratch_at<Real>(call, worker, call.plan.scratch.scores);
  const auto add_strip = [&](Strip<Real> strip) {
    const auto weight_of = saved.softmax.weights(strip.first_row);
    strip.transform(strip.keys, [&](int64_t /*key*/, Vector<Real> x) { return weight_of(x); });
    if (saved.dropout.present()) saved.dropout.apply(strip);
    Vector<Real> sum{};
    block.for_each_column_of<Real>(grad_weights, strip.first_row, strip.keys,
                                   [&](int64_t key, Vector<Real> gradient) {
                                     sum = add_term<Gaps::left>(load(strip.at(key)), gradient, sum);
                                   });
    store(sums + strip.first_row, load(sums + strip.first_row) + sum);
  };

  const Span tiles = tiles_of(saved.visibility.keys());
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Span keys = keys_of_tiles({tile, tile + 1}).intersect(saved.visibility.keys());
    const Tile key_tile = saved.key_reader.copy(keys);
    for (int64_t row = 0; row < block.rows(); row += kPanelRows<Real>) {
      const Strip<Real> panel{scores, kPanelRows<Real>, row,
                              saved.visibility.keys_of_panel(row, keys)};
      if (panel.keys.empty()) continue;
      saved.logits.compute(key_tile, panel);
      for (int64_t vector = 0; vector < block.strips_from<Real>(row); ++vector) {
        add_strip(panel.beside(vector));
      }
    }
  }
}

// sums[row] += grad_out . out, which is the weighted sum of grad_out . value. It adds in the order
// of dot_with_panel, so that where one key has all the weight the two cancel exactly.
template <typename Real>
void add_output_terms(const Block& block, Real* sums) {
  const Operand out = ATTENTILE_OPERAND(block.call(), out, block.item());
  const Operand grad_out = ATTENTILE_OPERAND(block.call(), grad_out, block.item());
  const int64_t features = block.call().problem.value_features;
  Vector<Real> gradients[kPiece];
  for (int64_t row = 0; row < block.rows(); row += kLanes<Real>) {
    for (int64_t first = 0; first < features; first += kPiece) {
      const Span piece{first, smaller(first + kPiece, features)};
      block.for_each_column_of<Real>(grad_out, row, piece, [&](int64_t feature, Vector<Real> x) {
        gradients[feature - first] = x;
      });
      Vector<Real> sum{};
      block.for_each_column_of<Real>(out, row, piece, [&](int64_t feature, Vector<Real> x) {
        sum = multiply_add(x, gradients[feature - first], sum);
      });
      store(sums + row, load(sums + row) + sum);
    }
  }
}

template <typename Real>
void find_row_terms(const AttentionCall& call) {
  for_each_item(call.threads, call.plan.threads, call.plan.blocks, [&](int64_t worker, int64_t at) {
    const Block block = Block::numbered(call, at);
    const Operand grad_lse = ATTENTILE_OPERAND(call, grad_lse, block.item());
    Real terms[kCpuMaxBlockRows] = {};
    add_output_terms(block, terms);
    if (call.problem.layouts.grad_weights.present()) add_weight_terms(block, worker, terms);
    for (int64_t row = 0; row < block.rows(); ++row) {
      Real term = terms[row];
      if (grad_lse.present()) term -= *block.row_of(grad_lse, row).as<Real>();
      row_term_at<Real>(call, block.item(), block.head(row), block.query(row)) = term;
      if (call.problem.layouts.grad_alibi_slopes.present()) {
        slope_term_at(call, block.item(), block.head(row), block.query(row)) = 0;
      }
    }
  });
}

// A sink is a logit with no value, so its gradient is weight * (0 - row_term).
template <typename Real>
double sink_gradient(const AttentionCall& call, int64_t head) {
  const auto sink = read_first<Real>(ATTENTILE_OPERAND(call, sinks, 0).row(head, 0));
  if (sink == -kInfinity<Real>) return 0;
  double sum = 0;
  for (int64_t item = 0; item < call.problem.batch.count(); ++item) {
    const Operand stats = ATTENTILE_OPERAND(call, row_stats, item);
    for (int64_t query = 0; query < call.problem.queries; ++query) {
      const Real reference = *stats.row(head, query, 0).as<Real>();
      const Real log_sum = *stats.row(head, query, 1).as<Real>();
      if (log_sum == -kInfinity<Real>) continue;  // a token outside every packed sequence
      sum -= exp_of((sink - reference) - log_sum) * row_term_at<Real>(call, item, head, query);
    }
  }
  return sum;
}

template <typename Real>
void find_sink_gradients(const AttentionCall& call) {
  const Operand grad_sinks = ATTENTILE_OPERAND(call, grad_sinks, 0);
  const int64_t heads = call.problem.query_heads;
  const int64_t sinks = grad_sinks.layout().head == 0 ? 1 : heads;
  for_each_item(call.threads, call.plan.threads, sinks, [&](int64_t /*worker*/, int64_t sink) {
    double sum = 0;
    for (int64_t head = sink; head < heads; head += sinks) sum += sink_gradient<Real>(call, head);
    write_first(static_cast<Real>(sum), grad_sinks.row(sink, 0));
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
