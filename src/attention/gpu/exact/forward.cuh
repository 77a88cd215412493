// Redoes the rows of a forward call that came out not finite.
#pragma once

#include "attention/gpu/exact/dense_query.cuh"

namespace attentile::cuda::exact {

// Good statistics are kept: they match the logits that the fast backward kernels will compute.
ATTENTILE_DEVICE bool has_bad_statistics(const DenseQuery& query) {
  const FeatureRow stats = query.row_stats();
  const FeatureRow lse = query.lse();
  return !((stats.present() ? stats[0] + stats[1] : lse.present() ? lse[0] : 0) < kInfinity);
}

ATTENTILE_DEVICE void write_weights(const DenseQuery& query, const Softmax& softmax) {
  const FeatureRow weights = query.weights();
  const Range<int> keys = query.keys();
  const double normaliser = softmax.normaliser();
#pragma unroll 1
  for (int key = lane_index(); key < weights.size; key += kWarpThreads) {
    double weight = 0;
    if (keys.covers(key, 1) && shows(query, key)) {
      weight = weight_of(logit_of(query, key).logit, softmax.reference) * normaliser *
               query.dropout_gain(key);
    }
    weights.write(key, static_cast<float>(weight));
  }
}

template <typename Query>
ATTENTILE_DEVICE void redo_output(const Query& query) {
  const bool wants_statistics = __any_sync(kWholeWarp, has_bad_statistics(query));
  const bool wants_weights = query.weights().present();
  Softmax softmax;
  compute_row(query.out(), [&](ColumnSums& sums) {
    softmax = attend(query, sums, wants_statistics || wants_weights);
  });
  if (wants_weights) write_weights(query, softmax);
  if (!wants_statistics || lane_index() != 0) return;
  if (query.lse().present()) query.lse().write(0, softmax.reference + softmax.log_sum());
  if (query.row_stats().present()) {
    query.row_stats().write(0, softmax.reference);
    query.row_stats().write(1, softmax.log_sum());
  }
}

ATTENTILE_DEVICE void redo_outputs(const Call& call) {
  const AttentionProblem& problem = call.problem;
  for_each_run(problem.batch.count(), problem.query_heads, problem.queries, [&](const RowRun& run) {
    const DenseQuery own{call, run.item, run.head, run.own_row()};
    // With no values, only the statistics and the weights can show a fault.
    const bool bad = run.has_own_row() && own.in_a_sequence() && !is_plainly_nan(own) &&
                     (problem.value_features == 0 || !is_finite(own.out()));
    for_each_lane_with(bad, [&](int lane) {
      redo_output(DenseQuery{call, run.item, run.head, run.rows.begin + lane});
    });
  });
}

}  // namespace attentile::cuda::exact
