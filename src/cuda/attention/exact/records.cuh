// The first step in redoing gradients: a QueryRecord for every query.
#pragma once

#include "cuda/attention/exact/dense_query.cuh"
#include "cuda/tile/warp_ranges.cuh"

namespace attentile::cuda::exact {

static_assert(QueryRecord::kGroup == kWarpThreads);

ATTENTILE_DEVICE int64_t head_number(const DenseQuery& query) {
  return query.item * query.call.problem.query_heads + query.head;
}

ATTENTILE_DEVICE QueryRecord& record_of(const DenseQuery& query) {
  return query.call.records[head_number(query) * query.call.problem.queries + query.index];
}

// The keys that any query of this one's group sees.
ATTENTILE_DEVICE Range<int>& group_keys_of(const DenseQuery& query) {
  const int64_t groups = ceil_div<int64_t>(query.call.problem.queries, QueryRecord::kGroup);
  return query.call.group_keys[head_number(query) * groups + query.index / QueryRecord::kGroup];
}

// The gradient of a weight before dropout.
ATTENTILE_DEVICE double weight_gradient(const DenseQuery& query, int key) {
  const FeatureRow given = query.grad_weights();
  const double gradient =
      dot(query.grad_out(), query.value(key)) + (given.present() ? given[key] : 0);
  return gradient * query.dropout_gain(key);
}

ATTENTILE_DEVICE float lse_gradient(const DenseQuery& query) {
  return query.grad_lse().present() ? query.grad_lse()[0] : 0;
}

ATTENTILE_DEVICE QueryRecord saved_record(const DenseQuery& query) {
  if (!query.in_a_sequence()) return {};
  const FeatureRow stats = query.row_stats();
  if (stats[1] == -kInfinity) return {};
  QueryRecord record{query.keys(), stats[0], expf(-stats[1]), NAN};
  if (!isnan(record.normaliser)) {
    record.delta =
        (record.keys.empty() ? 0 : dot(query.out(), query.grad_out())) - lse_gradient(query);
  }
  return record;
}

// From this route's own logits and weights, so that what should cancel does. For a whole warp.
ATTENTILE_DEVICE QueryRecord exact_record(const DenseQuery& query) {
  double total = 0;
  const Softmax softmax = sweep(query, [&](int key, bool visible, float weight, float correction) {
    total = total * correction + (visible ? weight * weight_gradient(query, key) : 0);
    return false;
  });
  return {query.keys(), softmax.reference, static_cast<float>(softmax.normaliser()),
          warp_total(total) * softmax.normaliser() - lse_gradient(query)};
}

// Saved statistics serve where the query's own gradient shows that they did in the fast kernels.
ATTENTILE_DEVICE bool needs_exact_record(const DenseQuery& query, const QueryRecord& saved) {
  if (saved.keys.empty() || !isfinite(saved.delta) || query.call.problem.partial_rows) return false;
  return query.grad_weights().present() || !query.grad_q().present() || !is_finite(query.grad_q());
}

ATTENTILE_DEVICE void write_records(const Call& call) {
  const AttentionProblem& problem = call.problem;
  for_each_run_of_rows(problem.batch.count(), problem.query_heads, problem.queries,
                       [&](int64_t item, int head, int first) {
                         const DenseQuery own{call, item, head, first + lane_index()};
                         QueryRecord record = saved_record(own);
                         for_each_lane_with(needs_exact_record(own, record), [&](int lane) {
                           const QueryRecord exact = exact_record({call, item, head, first + lane});
                           if (lane == lane_index()) record = exact;
                         });
                         if (own.exists()) record_of(own) = record;
                         const Range<int> keys = warp_hull(record.keys);
                         if (lane_index() == 0) group_keys_of(own) = keys;
                       });
}

}  // namespace attentile::cuda::exact
