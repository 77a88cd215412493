// The exact route for listed keys. It redoes what came out not finite, from the keys that a row
// both lists and sees, and it makes the rows NaN whose list has an entry past the last key.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/exact/forward.cuh"
#include "attention/gpu/exact/gradients.cuh"
#include "attention/sparse/gpu/passes.hpp"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"

namespace attentile::cuda::exact {
namespace {  // Hopper compiles its own forward kernel

using listed::Lists;

// The batch strides of the lists and of their inverse are those of the two layouts.
struct ListedCall : Call {
  Lists lists;
  Layout indices;
  listed::InverseLists inverse;
  Layout runs;
  int group_heads;

  ATTENTILE_DEVICE int64_t list_of(int64_t item, int head, int query_block) const {
    return indices.batch_offset(problem.batch, item) + lists.list_of(0, head, query_block);
  }
  ATTENTILE_DEVICE int block_of(int query) const {
    return lists.block_queries.divide(query).quotient;
  }
};

struct ListedQuery : DenseQuery {
  ATTENTILE_DEVICE ListedQuery(const ListedCall& whole, int64_t at_item, int at_head, int query)
      : DenseQuery{whole, at_item, at_head, query} {}

  ATTENTILE_DEVICE const ListedCall& whole() const { return static_cast<const ListedCall&>(call); }

  // What such a call never has.
  ATTENTILE_DEVICE float bias(int) const { return 0; }
  ATTENTILE_DEVICE float slope() const { return 0; }
  ATTENTILE_DEVICE float dropout_gain(int) const { return 1; }
  ATTENTILE_DEVICE FeatureRow weights() const { return {}; }
};

// The softmax finds this one for a ListedQuery, and so follows its list.
template <typename Visit>
ATTENTILE_DEVICE void for_visible_keys(const ListedQuery& query, Visit visit) {
  const ListedCall& call = query.whole();
  const Range<int> keys = query.keys();
  const int64_t list = call.list_of(query.item, query.head, call.block_of(query.index));
#pragma unroll 1
  for (int first = 0; first < call.lists.positions(); first += kWarpThreads) {
    const int position = first + lane_index();
    const int key =
        position < call.lists.positions() ? call.lists.key_at(list, position) : Lists::kVoid;
    const bool visible = keys.covers(key, 1) && !query.masked(key);
    if (__any_sync(kWholeWarp, visible) && visit(visible ? key : 0, visible)) return;
  }
}

// For the whole warp: whether this lane's row has a list with an entry past the last key.
ATTENTILE_DEVICE bool has_bad_list(const ListedCall& call, const RowRun& run) {
  bool own = false;
#pragma unroll 1
  for (int block = call.block_of(run.rows.begin); block <= call.block_of(run.rows.end - 1);
       ++block) {
    const int64_t list = call.list_of(run.item, run.head, block);
    bool bad = false;
#pragma unroll 2
    for (int entry = lane_index(); entry < call.lists.entries; entry += kWarpThreads)
      bad |= call.lists.block_at(list, entry) == Lists::kPastTheEnd;
    bad = __any_sync(kWholeWarp, bad);
    own |= bad && block == call.block_of(run.own_row());
  }
  return own && run.has_own_row();
}

__device__ __attribute__((noinline)) void spoil(FeatureRow row) {
#pragma unroll 1
  for (int i = 0; row.present() && i < row.size; ++i) row.write(i, NAN);
}

ATTENTILE_DEVICE void redo_listed_outputs(const ListedCall& call, const RowRun& run) {
  const ListedQuery own(call, run.item, run.head, run.own_row());
  const bool spoilt = has_bad_list(call, run);
  if (spoilt) {
    spoil(own.out());
    spoil(own.lse());
    spoil(own.row_stats());
  }
  // With no values, only the statistics can show a fault.
  const bool bad =
      run.has_own_row() && !spoilt && (call.problem.value_features == 0 || !is_finite(own.out()));
  for_each_lane_with(bad, [&](int lane) {
    redo_output(ListedQuery(call, run.item, run.head, run.rows.begin + lane));
  });
}

ATTENTILE_DEVICE void write_listed_records(const ListedCall& call, const RowRun& run) {
  const ListedQuery own(call, run.item, run.head, run.own_row());
  QueryRecord record = run.has_own_row() ? saved_record(own) : QueryRecord{};
  if (has_bad_list(call, run)) {
    record.normaliser = NAN;
    record.delta = NAN;
    spoil(own.grad_q());
  }
  for_each_lane_with(needs_exact_record(own, record), [&](int lane) {
    const QueryRecord exact =
        exact_record(ListedQuery(call, run.item, run.head, run.rows.begin + lane));
    if (lane == lane_index()) record = exact;
  });
  if (run.has_own_row()) record_of(own) = record;
}

ATTENTILE_DEVICE void add_query_terms(const ListedQuery& query, ColumnSums& sums) {
  const QueryRecord record = record_of(query);
  if (isnan(record.normaliser)) return sums.multiply(NAN);
  if (record.keys.empty()) return;
  for_visible_keys(query, [&](int key, bool visible) {
    const double factor = visible ? ScoreTerms(query, record, key).product_gradient() : 0;
    sums.add(query.key(key).only_if(visible), factor);
    return sums.all_nan();
  });
}

// From the rows of one group of heads that list the key, a lane to each.
ATTENTILE_DEVICE void add_key_terms(const ListedCall& call, bool of_keys, int64_t item,
                                    int first_head, int key, ColumnSums& sums) {
  const Lists& lists = call.lists;
  const Range<int64_t> run = (&call.inverse.runs.at(
      0, lists.heads_served.divide(first_head).quotient,
      lists.block_keys.divide(key).quotient))[call.runs.batch_offset(call.problem.batch, item)];
  const int list_rows = call.group_heads * lists.block_queries.value();
  const int64_t rows = run.size() * list_rows;
#pragma unroll 1
  for (int64_t first = 0; first < rows && !sums.all_nan(); first += kWarpThreads) {
    const int64_t number = smaller(first + lane_index(), rows - 1);
    const auto row = static_cast<int>(number % list_rows);
    const int block = call.inverse.query_blocks[run.begin + number / list_rows];
    const ListedQuery query(call, item, first_head + row % call.group_heads,
                            block * lists.block_queries.value() + row / call.group_heads);
    const bool exists = first + lane_index() < rows && query.exists();
    const QueryRecord record = exists ? record_of(query) : QueryRecord{};
    const bool visible = record.keys.covers(key, 1) && !query.masked(key);
    double factor = 0;
    if (visible) {
      const ScoreTerms terms(query, record, key);
      factor = of_keys ? terms.product_gradient() : terms.dropped_weight();
    }
    sums.add((of_keys ? query.q() : query.grad_out()).only_if(visible), factor);
  }
}

// Redoes the rows of a gradient that are not finite. add(item, head, row, sums) adds the terms of
// one batch item.
template <typename Add>
ATTENTILE_DEVICE void redo_rows(const Call& call, void* data, const Layout& layout, int64_t heads,
                                int64_t rows, int64_t columns, Add add) {
  if (!layout.present()) return;
  const SharedItems items(call, layout);
  for_each_run(items.matrices(), heads, rows, [&](const RowRun& run) {
    const auto target = [&](int row) {
      return row_of(call, data, layout, items.item(run.item, 0), run.head, row, columns);
    };
    for_each_lane_with(run.has_own_row() && !is_finite(target(run.own_row())), [&](int lane) {
      const int row = run.rows.begin + lane;
      compute_row(target(row), [&](ColumnSums& sums) {
#pragma unroll 1
        for (int64_t term = 0; term < items.terms() && !sums.all_nan(); ++term)
          add(items.item(run.item, term), run.head, row, sums);
      });
    });
  });
}

ATTENTILE_DEVICE void redo_listed_gradients(const ListedCall& call) {
  const AttentionProblem& problem = call.problem;
  const AttentionLayouts& layouts = problem.layouts;
  redo_rows(call, call.data.grad_q, layouts.grad_q, problem.query_heads, problem.queries,
            problem.key_features, [&](int64_t item, int head, int query, ColumnSums& sums) {
              add_query_terms(ListedQuery(call, item, head, query), sums);
            });
#pragma unroll 1
  for (int tensor = 0; tensor < 2; ++tensor) {
    const bool of_keys = tensor == 0;
    const int64_t heads = of_keys ? problem.key_heads : problem.value_heads;
    const int served = static_cast<int>(problem.query_heads) / static_cast<int>(heads);
    redo_rows(call, of_keys ? call.data.grad_k : call.data.grad_v,
              of_keys ? layouts.grad_k : layouts.grad_v, heads, problem.keys,
              of_keys ? problem.key_features : problem.value_features,
              [&](int64_t item, int head, int key, ColumnSums& sums) {
#pragma unroll 1
                for (int first = 0; first < served; first += call.group_heads)
                  add_key_terms(call, of_keys, item, head * served + first, key, sums);
              });
  }
  if (layouts.grad_sinks.present()) redo_sink_gradient(call);
}

enum class Step { outputs, records, gradients };

template <Step kStep, typename = MaySpill>
__global__ void __launch_bounds__(kThreads, CommonGpuPlan::kExactBlocksPerMultiprocessor)
    sparse_exact(const __grid_constant__ ListedCall call) {
  let_next_kernel_start();
  prefetch_line(call.alarm.word, threadIdx.x == 0);
  wait_for_earlier_kernels();
  if (!(kStep == Step::records ? is_raised(call.alarm) : answer(call.alarm))) return;
  if constexpr (kStep == Step::gradients) {
    redo_listed_gradients(call);
  } else {
    const AttentionProblem& problem = call.problem;
    for_each_run(
        problem.batch.count(), problem.query_heads, problem.queries, [&](const RowRun& run) {
          kStep == Step::outputs ? redo_listed_outputs(call, run) : write_listed_records(call, run);
        });
  }
}

template <Step kStep>
void launch_step(const listed::Arguments& whole, bool early) {
  const LaunchArguments& dense = whole.dense;
  Call dense_call{};
  dense_call.problem = dense.problem;
  dense_call.data = dense.data;
  dense_call.modifiers = dense.modifiers();
  dense_call.alarm = dense.alarm();
  dense_call.records = dense.scratch<QueryRecord>(dense.plan.records_offset);
  const ListedCall call{dense_call,
                        whole.lists,
                        whole.problem.lists.indices,
                        whole.inverse,
                        whole.plan.inverse.runs,
                        static_cast<int>(whole.problem.group_heads())};
  // A step of decoding has few rows, and would wait for blocks that have none.
  const AttentionProblem& problem = dense.problem;
  int64_t blocks = dense.plan.exact_blocks;
  if (kStep == Step::outputs) {
    const int64_t rows = problem.batch.count() * problem.query_heads * problem.queries;
    blocks = smaller(blocks, ceil_div<int64_t>(rows, kThreads / kWarpThreads));
  }
  launch_kernel<sparse_exact<kStep>>({.blocks = blocks, .threads = kThreads, .early = early},
                                     dense.stream, call);
}

}  // namespace
}  // namespace attentile::cuda::exact
