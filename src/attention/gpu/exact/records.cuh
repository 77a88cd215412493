// The first step in redoing gradients: a QueryRecord for every query.
#pragma once

#include "attention/gpu/exact/dense_query.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::exact {

static_assert(QueryRecord::kGroup == kWarpThreads);

ATTENTILE_DEVICE int64_t number_of(const DenseQuery& query) {
  const AttentionProblem& problem = query.call.problem;
  return (query.item * problem.query_heads + query.head) * problem.queries + query.index;
}

ATTENTILE_DEVICE QueryRecord& record_of(const DenseQuery& query) {
  return query.call.records[number_of(query)];
}

// The keys that any query of this one's group sees.
ATTENTILE_DEVICE Range<int>& group_keys_of(const Call& call, int64_t item, int head, int query) {
  const int64_t groups = ceil_div<int64_t>(call.problem.queries, QueryRecord::kGroup);
  return call
      .group_keys[(item * call.problem.query_heads + head) * groups + query / QueryRecord::kGroup];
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
template <typename Query>
ATTENTILE_DEVICE QueryRecord exact_record(const Query& query) {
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

ATTENTILE_DEVICE bool sees(const DenseQuery& query, const QueryRecord& record, int key) {
  return record.keys.covers(key, 1) && shows(query, key);
}

// A quick look, which says that the gradient of some logit of the row is rightly NaN.
ATTENTILE_DEVICE bool is_truly_nan(const DenseQuery& query, const QueryRecord& record) {
  return isnan(record.delta) &&
         (sees(query, record, record.keys.begin) || sees(query, record, record.keys.end - 1));
}

// What one visible key of one query adds to the gradients.
class ScoreTerms {
 public:
  ATTENTILE_DEVICE ScoreTerms(const DenseQuery& query, const QueryRecord& record, int key)
      : query_(query), record_(record), key_(key), logit_(logit_of(query, key)) {}

  ATTENTILE_DEVICE double dropped_weight() const { return weight() * query_.dropout_gain(key_); }
  ATTENTILE_DEVICE double logit_gradient() const {
    return weight() * (weight_gradient(query_, key_) - record_.delta);
  }
  ATTENTILE_DEVICE double product_gradient() const {
    return logit_gradient() * logit_.derivative * query_.modifiers().exact_scale;
  }

 private:
  ATTENTILE_DEVICE double weight() const {
    return double{weight_of(logit_.logit, record_.reference)} * record_.normaliser;
  }

  const DenseQuery& query_;
  const QueryRecord& record_;
  int key_;
  Capped logit_;
};

// A slope has far too many terms for one lane, so each query's are added up here.
ATTENTILE_DEVICE void write_slope_share(const DenseQuery& query) {
  const QueryRecord record = record_of(query);
  double share = 0;
  if (!record.keys.empty()) {
    for_visible_keys(query, [&](int key, bool visible) {
      const double derivative = modifier::Alibi<double, DeviceMath>::slope_derivative(
          static_cast<double>(query.position() - key));
      if (visible) share += derivative * ScoreTerms(query, record, key).logit_gradient();
      return __any_sync(kWholeWarp, isnan(share)) != 0;
    });
  }
  share = warp_total(share);
  if (lane_index() == 0) query.call.slope_shares[number_of(query)] = share;
}

ATTENTILE_DEVICE void write_records(const Call& call, const RowRun& run) {
  const auto query_of = [&](int lane) {
    return DenseQuery{call, run.item, run.head, run.rows.begin + lane};
  };
  const DenseQuery own = query_of(lane_index());
  QueryRecord record = run.has_own_row() ? saved_record(own) : QueryRecord{};
  for_each_lane_with(needs_exact_record(own, record), [&](int lane) {
    const QueryRecord exact = exact_record(query_of(lane));
    if (lane == lane_index()) record = exact;
  });
  if (run.has_own_row()) record_of(own) = record;

  if (!own.grad_slope().present()) return;
  bool wants_share = run.has_own_row() && !isfinite(own.grad_slope()[0]);
  if (wants_share && is_truly_nan(own, record)) {
    call.slope_shares[number_of(own)] = NAN;
    wants_share = false;
  }
  __syncwarp();
  for_each_lane_with(wants_share, [&](int lane) { write_slope_share(query_of(lane)); });
}

ATTENTILE_DEVICE void write_records(const Call& call) {
  const AttentionProblem& problem = call.problem;
  const int64_t items = problem.batch.count();
  for_each_run(items, problem.query_heads, problem.queries,
               [&](const RowRun& run) { write_records(call, run); });
  for_each_run(items, problem.query_heads, problem.queries, QueryRecord::kGroup,
               [&](const RowRun& run) {
                 const DenseQuery own{call, run.item, run.head, run.own_row()};
                 const Range<int> keys = warp_bounding_range(own.keys());
                 if (lane_index() == 0) group_keys_of(call, run.item, run.head, own.index) = keys;
               });
}

}  // namespace attentile::cuda::exact
