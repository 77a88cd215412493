// Redoes the gradients that came out not finite, from the queries' records.
#pragma once

#include "attention/gpu/exact/records.cuh"

namespace attentile::cuda::exact {

// The batch items that add to each matrix of a gradient.
class SharedItems {
 public:
  ATTENTILE_DEVICE SharedItems(const Call& call, const Layout& gradient)
      : batch_(call.problem.batch), gradient_(gradient) {}

  ATTENTILE_DEVICE int64_t matrices() const { return count_along(false); }
  ATTENTILE_DEVICE int64_t terms() const { return count_along(true); }

  ATTENTILE_DEVICE int64_t item(int64_t matrix, int64_t term) const {
    int64_t item = 0;
    int64_t step = 1;
#pragma unroll 1
    for (int axis = batch_.axes - 1; axis > 0; --axis) {
      const int64_t size = batch_.sizes[axis];
      const bool shared = gradient_.batch[axis] == 0;
      item += (shared ? term : matrix) % size * step;
      term /= shared ? size : 1;
      matrix /= shared ? 1 : size;
      step *= size;
    }
    return item + (matrix + term) * step;
  }

 private:
  ATTENTILE_DEVICE int64_t count_along(bool shared) const {
    int64_t count = 1;
#pragma unroll 1
    for (int axis = 0; axis < batch_.axes; ++axis)
      count *= (gradient_.batch[axis] == 0) == shared ? batch_.sizes[axis] : 1;
    return count;
  }

  const BatchShape& batch_;
  const Layout& gradient_;
};

ATTENTILE_DEVICE void redo_query_gradients(const Call& call) {
  const AttentionProblem& problem = call.problem;
  const SharedItems items(call, problem.layouts.grad_q);
  const auto redo = [&](int64_t matrix, int head, int index) {
    const DenseQuery first{call, items.item(matrix, 0), head, index};
    compute_row(first.grad_q(), [&](ColumnSums& sums) {
#pragma unroll 1
      for (int64_t term = 0; term < items.terms() && !sums.all_nan(); ++term) {
        const DenseQuery query{call, items.item(matrix, term), head, index};
        const QueryRecord record = record_of(query);
        if (record.keys.empty()) continue;
        for_visible_keys(query, [&](int key, bool visible) {
          sums.add(query.key(key).only_if(visible),
                   visible ? ScoreTerms(query, record, key).product_gradient() : 0);
          return sums.all_nan();
        });
      }
    });
  };
  for_each_run(items.matrices(), problem.query_heads, problem.queries, [&](const RowRun& run) {
    const DenseQuery own{call, items.item(run.item, 0), run.head, run.own_row()};
    const bool bad =
        run.has_own_row() && !is_truly_nan(own, record_of(own)) && !is_finite(own.grad_q());
    for_each_lane_with(bad, [&](int lane) { redo(run.item, run.head, run.rows.begin + lane); });
  });
}

// The gradient of k, or else of v.
class KeyGradients {
 public:
  ATTENTILE_DEVICE KeyGradients(const Call& call, bool of_keys)
      : call_(call),
        of_keys_(of_keys),
        layout_(of_keys ? call.problem.layouts.grad_k : call.problem.layouts.grad_v),
        items_(call, layout_) {}

  ATTENTILE_DEVICE void redo() const {
    for_each_run(items_.matrices(), heads(), call_.problem.keys, [&](const RowRun& run) {
      const bool bad = run.has_own_row() && !is_finite(row(run.item, run.head, run.own_row()));
      for_each_lane_with(without_true_nans(bad, run),
                         [&](int lane) { redo_row(run.item, run.head, run.rows.begin + lane); });
    });
  }

 private:
  ATTENTILE_DEVICE int heads() const {
    return static_cast<int>(of_keys_ ? call_.problem.key_heads : call_.problem.value_heads);
  }

  ATTENTILE_DEVICE FeatureRow row(int64_t matrix, int head, int key) const {
    return row_of(call_, of_keys_ ? call_.data.grad_k : call_.data.grad_v, layout_,
                  items_.item(matrix, 0), head, key,
                  of_keys_ ? call_.problem.key_features : call_.problem.value_features);
  }

  // Calls visit(query, record), with a query for each lane, for every group that may see any of
  // `keys`, until that returns true.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_group(int64_t matrix, int head, Range<int> keys,
                                       Visit visit) const {
    const int served = static_cast<int>(call_.problem.query_heads) / heads();
#pragma unroll 1
    for (int64_t term = 0; term < items_.terms() * served; ++term) {
      const int64_t item = items_.item(matrix, term / served);
      const int query_head = head * served + static_cast<int>(term % served);
#pragma unroll 1
      for (int base = 0; base < call_.problem.queries; base += kWarpThreads * QueryRecord::kGroup) {
        const int leader = base + lane_index() * QueryRecord::kGroup;
        const bool near = leader < call_.problem.queries &&
                          !group_keys_of(call_, item, query_head, leader).intersect(keys).empty();
#pragma unroll 1
        for (unsigned groups = __ballot_sync(kWholeWarp, near); groups != 0; groups &= groups - 1) {
          const DenseQuery query{call_, item, query_head,
                                 base + (__ffs(groups) - 1) * QueryRecord::kGroup + lane_index()};
          if (visit(query, query.exists() ? record_of(query) : QueryRecord{})) return;
        }
      }
    }
  }

  // A key that a query with NaN weights sees is rightly NaN, which takes no arithmetic to find.
  ATTENTILE_DEVICE bool without_true_nans(bool bad, const RowRun& run) const {
    const int first = run.rows.begin;
    unsigned left = __ballot_sync(kWholeWarp, bad);
    if (left == 0) return false;
    for_each_group(run.item, run.head, run.rows,
                   [&](const DenseQuery& query, const QueryRecord& record) {
                     unsigned spoiled = 0;
                     if (of_keys_ ? isnan(record.delta) : isnan(record.normaliser)) {
#pragma unroll 1
                       for (unsigned keys = left; keys != 0; keys &= keys - 1) {
                         if (sees(query, record, first + __ffs(keys) - 1)) spoiled |= keys & -keys;
                       }
                     }
                     left &= ~__reduce_or_sync(kWholeWarp, spoiled);
                     return left == 0;
                   });
    return (left >> lane_index() & 1) != 0;
  }

  ATTENTILE_DEVICE void redo_row(int64_t matrix, int head, int key) const {
    compute_row(row(matrix, head, key), [&](ColumnSums& sums) {
      for_each_group(matrix, head, {key, key + 1},
                     [&](const DenseQuery& query, const QueryRecord& record) {
                       const bool visible = sees(query, record, key);
                       if (!__any_sync(kWholeWarp, visible)) return false;
                       double factor = 0;
                       if (visible) {
                         const ScoreTerms terms(query, record, key);
                         factor = of_keys_ ? terms.product_gradient() : terms.dropped_weight();
                       }
                       sums.add((of_keys_ ? query.q() : query.grad_out()).only_if(visible), factor);
                       return sums.all_nan();
                     });
    });
  }

  const Call& call_;
  bool of_keys_;
  const Layout& layout_;
  SharedItems items_;
};

// The gradient of a tensor that broadcasts to [..., Hq, L, columns]. A lane takes one element at a
// time, and adds up term(query, record, column) over all that shares it.
template <typename Term>
ATTENTILE_DEVICE void redo_elements(const Call& call, void* data, const Layout& layout,
                                    int64_t columns, Term term) {
  const AttentionProblem& problem = call.problem;
  const SharedItems items(call, layout);
  const auto split = [](int64_t stride, int64_t size) {
    struct {
      int own, shared;
    } parts{stride == 0 ? 1 : static_cast<int>(size), stride == 0 ? static_cast<int>(size) : 1};
    return parts;
  };
  const auto heads = split(layout.head, problem.query_heads);
  const auto rows = split(layout.row, problem.queries);
  const auto keys = split(layout.column, columns);
  for_each_warp_task(items.matrices() * heads.own * rows.own, [&](int64_t task) {
    const int64_t matrix = task / rows.own / heads.own;
    const auto head = static_cast<int>(task / rows.own % heads.own);
    const auto row = static_cast<int>(task % rows.own);
    const FeatureRow target =
        row_of(call, data, layout, items.item(matrix, 0), head, row, keys.own);
#pragma unroll 1
    for (int column = lane_index(); column < keys.own; column += kWarpThreads) {
      if (isfinite(target[column])) continue;
      double sum = 0;
#pragma unroll 1
      for (int64_t i = 0; i < items.terms() && !isnan(sum); ++i) {
#pragma unroll 1
        for (int h = head; h < head + heads.shared && !isnan(sum); ++h) {
#pragma unroll 1
          for (int r = row; r < row + rows.shared && !isnan(sum); ++r) {
            const DenseQuery query{call, items.item(matrix, i), h, r};
            const QueryRecord record = record_of(query);
#pragma unroll 1
            for (int c = column; c < column + keys.shared; ++c) sum += term(query, record, c);
          }
        }
      }
      target.write(column, static_cast<float>(sum));
    }
  });
}

// For slopes that belong to packed sequences. A warp takes one at a time.
ATTENTILE_DEVICE void redo_sequence_slopes(const Call& call) {
  const AttentionProblem& problem = call.problem;
  const Layout& layout = problem.layouts.grad_alibi_slopes;
  const int heads = layout.head == 0 ? 1 : static_cast<int>(problem.query_heads);
  for_each_warp_task(int64_t{good_sequences()} * heads, [&](int64_t task) {
    const auto sequence = static_cast<int>(task / heads);
    const auto first_head = static_cast<int>(task % heads);
    const FeatureRow target =
        row_of(call, call.data.grad_alibi_slopes, layout, sequence, first_head, 0, 1);
    if (isfinite(target[0])) return;
    const Range<int> queries = call.sequences.queries.tokens_of({sequence, sequence + 1});
    double sum = 0;
#pragma unroll 1
    for (int head = first_head; head < problem.query_heads; head += heads) {
#pragma unroll 1
      for (int query = queries.begin + lane_index(); query < queries.end; query += kWarpThreads)
        sum += call.slope_shares[head * problem.queries + query];
    }
    sum = warp_total(sum);
    if (lane_index() == 0) target.write(0, static_cast<float>(sum));
  });
}

ATTENTILE_DEVICE void redo_sink_gradient(const Call& call) {
  redo_elements(call, call.data.grad_sinks, call.problem.layouts.grad_sinks, 1,
                [](const DenseQuery& query, const QueryRecord& record, int) {
                  if (record.delta == 0) return 0.0;
                  return modifier::Sink<double, DeviceMath>::gradient(
                             weight_of(query.sink(), record.reference), record.delta) *
                         record.normaliser;
                });
}

ATTENTILE_DEVICE void redo_gradients(const Call& call) {
  const AttentionOperands<Layout>& layouts = call.problem.layouts;
  if (layouts.grad_q.present()) redo_query_gradients(call);
#pragma unroll 1
  for (int of_keys = 0; of_keys < 2; ++of_keys) {
    if ((of_keys ? layouts.grad_k : layouts.grad_v).present())
      KeyGradients(call, of_keys != 0).redo();
  }
  if (layouts.grad_bias.present()) {
    redo_elements(call, call.data.grad_bias, layouts.grad_bias, call.problem.keys,
                  [](const DenseQuery& query, const QueryRecord& record, int key) {
                    if (!sees(query, record, key)) return 0.0;
                    return isnan(record.delta) ? record.delta
                                               : ScoreTerms(query, record, key).logit_gradient();
                  });
  }
  if (call.sequences.present() && layouts.grad_alibi_slopes.batch[0] != 0) {
    redo_sequence_slopes(call);
  } else if (layouts.grad_alibi_slopes.present()) {
    redo_elements(call, call.data.grad_alibi_slopes, layouts.grad_alibi_slopes, 1,
                  [](const DenseQuery& query, const QueryRecord&, int) {
                    return query.call.slope_shares[number_of(query)];
                  });
  }
  if (layouts.grad_sinks.present()) redo_sink_gradient(call);
}

}  // namespace attentile::cuda::exact
