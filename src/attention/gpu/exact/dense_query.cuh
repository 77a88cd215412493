// One query of a dense call, as softmax.cuh wants it.
#pragma once

#include "attention/gpu/exact/call.hpp"
#include "attention/gpu/exact/softmax.cuh"
#include "attention/gpu/good_sequences.cuh"
#include "base/cuda/runtime/grid_loops.cuh"

namespace attentile::cuda::exact {

inline constexpr int kWarps = kThreads / kWarpThreads;

// `item` numbers the whole batch.
ATTENTILE_DEVICE FeatureRow row_of(const Call& call, void* data, const Layout& layout, int64_t item,
                                   int head, int row, int64_t size) {
  const int64_t offset =
      layout.batch_offset(call.problem.batch, item) + head * layout.head + row * layout.row;
  return {layout.present() ? static_cast<char*>(data) + offset * size_of(layout.type) : nullptr,
          layout.column, static_cast<int>(size), layout.type};
}

// Neighbouring rows of one head, a lane to each.
struct RowRun {
  int64_t item;
  int head;
  Range<int> rows;

  ATTENTILE_DEVICE int own_row() const { return rows.begin + lane_index(); }
  ATTENTILE_DEVICE bool has_own_row() const { return own_row() < rows.end; }
};

template <typename Visit>
ATTENTILE_DEVICE void for_each_run(int64_t items, int64_t heads, int64_t rows, int length,
                                   Visit visit) {
  const int64_t runs = ceil_div<int64_t>(rows, length);
  for_each_warp_task(items * heads * runs, [&](int64_t task) {
    const int64_t matrix = task / runs;
    const auto first = static_cast<int>(task % runs * length);
    visit(RowRun{matrix / heads,
                 static_cast<int>(matrix % heads),
                 {first, smaller(first + length, static_cast<int>(rows))}});
  });
}

// A warp redoes its rows one after another, so runs are short where that keeps more warps busy.
template <typename Visit>
ATTENTILE_DEVICE void for_each_run(int64_t items, int64_t heads, int64_t rows, Visit visit) {
  const int64_t share = items * heads * rows / (2 * kWarps * gridDim.x);
  for_each_run(items, heads, rows, static_cast<int>(clamped<int64_t>(share, 1, kWarpThreads)),
               visit);
}

// The sequence that a query belongs to. In a dense call that is its whole batch item.
struct Owner : varlen::Sequence {
  int64_t number = 0;
};

// It has no queries if the token lies outside every sequence that is run.
inline __device__ __attribute__((noinline)) Owner packed_owner(const varlen::Sequences& sequences,
                                                               int token) {
  const int number = sequences.queries.owner_of(token, good_sequences());
  return number < good_sequences() ? Owner{sequences.at(number), number} : Owner{};
}

ATTENTILE_DEVICE Owner owner_of(const Call& call, int64_t item, int query) {
  if (call.sequences.present()) return packed_owner(call.sequences, query);
  const AttentionProblem& problem = call.problem;
  const FeatureRow own =
      row_of(call, call.data.query_offsets, problem.layouts.query_offsets, item, 0, 0, 1);
  return {{{0, static_cast<int>(problem.queries)},
           {0, static_cast<int>(problem.keys)},
           own.present() ? *static_cast<const int32_t*>(own.data) : problem.query_offset},
          item};
}

#define ATTENTILE_QUERY_ROW(name, size) \
  row_of(call, call.data.name, call.problem.layouts.name, item, head, index, size)

struct DenseQuery {
  const Call& call;
  int64_t item;
  int head;
  int index;
  Owner owner = owner_of(call, item, index);

  ATTENTILE_DEVICE bool exists() const { return index < call.problem.queries; }
  ATTENTILE_DEVICE bool in_a_sequence() const { return owner.queries.covers(index, 1); }
  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return call.modifiers; }

  // Its own rows, which are absent if their tensor is.
  ATTENTILE_DEVICE FeatureRow q() const { return ATTENTILE_QUERY_ROW(q, key_features()); }
  ATTENTILE_DEVICE FeatureRow grad_q() const { return ATTENTILE_QUERY_ROW(grad_q, key_features()); }
  ATTENTILE_DEVICE FeatureRow out() const { return ATTENTILE_QUERY_ROW(out, value_features()); }
  ATTENTILE_DEVICE FeatureRow grad_out() const {
    return ATTENTILE_QUERY_ROW(grad_out, value_features());
  }
  ATTENTILE_DEVICE FeatureRow lse() const { return ATTENTILE_QUERY_ROW(lse, 1); }
  ATTENTILE_DEVICE FeatureRow grad_lse() const { return ATTENTILE_QUERY_ROW(grad_lse, 1); }
  ATTENTILE_DEVICE FeatureRow grad_slope() const {
    return row_of(call, call.data.grad_alibi_slopes, call.problem.layouts.grad_alibi_slopes,
                  owner.number, head, 0, 1);
  }
  ATTENTILE_DEVICE FeatureRow row_stats() const { return ATTENTILE_QUERY_ROW(row_stats, 2); }
  ATTENTILE_DEVICE FeatureRow weights() const {
    return ATTENTILE_QUERY_ROW(weights, call.problem.keys);
  }
  ATTENTILE_DEVICE FeatureRow grad_weights() const {
    return ATTENTILE_QUERY_ROW(grad_weights, call.problem.keys);
  }

  ATTENTILE_DEVICE FeatureRow key(int j) const {
    return shared_row(call.data.k, call.problem.layouts.k, call.problem.key_heads, j,
                      key_features());
  }
  ATTENTILE_DEVICE FeatureRow value(int j) const {
    return shared_row(call.data.v, call.problem.layouts.v, call.problem.value_heads, j,
                      value_features());
  }

  ATTENTILE_DEVICE Range<int> keys() const {
    if (!in_a_sequence()) return {};
    const Range<int64_t> band =
        call.problem.band.keys_of(position() - owner.keys.begin, owner.keys.size());
    Range<int> range{owner.keys.begin + static_cast<int>(band.begin),
                     owner.keys.begin + static_cast<int>(band.end)};
    if (const FeatureRow given = ATTENTILE_QUERY_ROW(key_ranges, 2); given.present()) {
      const auto* const ends = static_cast<const int32_t*>(given.data);
      range = range.intersect({ends[0], ends[given.step]});
    }
    const auto narrow = [&](const Strided<const Range<int>>& bounding_ranges) {
      if (bounding_ranges.present())
        range = range.intersect(bounding_ranges.at(static_cast<int>(item), head, index));
    };
    narrow(call.mask_bounding_ranges);
    narrow(call.bias_bounding_ranges);
    return range.empty() ? Range<int>{} : range;
  }

  ATTENTILE_DEVICE int64_t position() const {
    return owner.position + (index - owner.queries.begin) + owner.keys.begin;
  }

  ATTENTILE_DEVICE bool masked(int j) const {
    if (!call.problem.layouts.mask.present()) return false;
    const FeatureRow mask = ATTENTILE_QUERY_ROW(mask, call.problem.keys);
    return static_cast<const uint8_t*>(mask.data)[j * mask.step] == 0;
  }

  ATTENTILE_DEVICE float bias(int j) const {
    return !call.problem.layouts.bias.present() ? 0
                                                : ATTENTILE_QUERY_ROW(bias, call.problem.keys)[j];
  }
  ATTENTILE_DEVICE float slope() const {
    const Layout& slopes = call.problem.layouts.alibi_slopes;
    if (!slopes.present()) return 0;
    return row_of(call, call.data.alibi_slopes, slopes, owner.number, head, 0, 1)[0];
  }
  ATTENTILE_DEVICE float sink() const { return sink_of(modifiers(), 0, head); }

  ATTENTILE_DEVICE float dropout_gain(int j) const {
    const ScoreModifiers& given = modifiers();
    if (given.dropout_seed == nullptr) return 1;
    const auto row = attentile::dropout_row(*given.dropout_seed, owner.number, head,
                                            index - owner.queries.begin);
    return given.dropout.apply(1.0F, given.dropout.keeps(row, dropout_key(j - owner.keys.begin)));
  }

 private:
  ATTENTILE_DEVICE int64_t key_features() const { return call.problem.key_features; }
  ATTENTILE_DEVICE int64_t value_features() const { return call.problem.value_features; }

  ATTENTILE_DEVICE FeatureRow shared_row(void* data, const Layout& layout, int64_t heads, int j,
                                         int64_t size) const {
    const int own_head =
        head / (static_cast<int>(call.problem.query_heads) / static_cast<int>(heads));
    const PageTable& pages = call.pages;
    if (!pages.present()) return row_of(call, data, layout, item, own_head, j, size);
    const auto [entry, row] = pages.page_size.divide(j);
    const int page = pages.pages.at(static_cast<int>(item), 0, 0, entry);
    return row_of(call, data, layout, page, own_head, row, size)
        .only_if(page >= 0 && page < pages.pool);
  }
};

#undef ATTENTILE_QUERY_ROW

}  // namespace attentile::cuda::exact
