// A block of rows, and the shapes that its scores are handled in.
#pragma once

#include <cstdint>

#include "attention/cpu/operands.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The rows that one pass of the micro-kernel covers.
template <typename Real>
inline constexpr int64_t kPanelRows = kProductVectors* kLanes<Real>;

// Products of a single strip pay for their code only where a panel is this wide.
template <typename Real>
inline constexpr bool kMayTakeOneStrip = kPanelRows<Real> >= 32;

static_assert(kCpuRowGranule % kPanelRows<float> == 0 && kPanelRows<double> >= kCpuMaxDecodeRows);
static_assert(kPanelRows<float> >= kCpuMaxListedDecodeRows);
static_assert(kCpuFeatureGranule % kLanes<float> == 0);

// Scores are kept transposed: a vector holds one key's scores for consecutive rows, so the softmax
// never works across lanes. A strip is one such vector for each key of a range.
template <typename Real>
struct Strip {
  Real* data;
  int64_t pitch;
  int64_t first_row;
  Span keys;

  Real* at(int64_t key) const { return data + (key - keys.begin) * pitch; }

  // A panel is kProductVectors strips side by side, and is named by the first.
  Strip beside(int64_t vector) const {
    return {data + vector * kLanes<Real>, pitch, first_row + vector * kLanes<Real>, keys};
  }

  // Replaces each vector with change(key, vector).
  template <typename Change>
  ATTENTILE_INLINE void transform(Span some_keys, const Change& change) const {
    for (int64_t key = some_keys.begin; key < some_keys.end; ++key) {
      store(at(key), change(key, load(at(key))));
    }
  }
};

// Of numbers that are not negative, and that fill whole vectors. It passes over NaN.
template <typename Real>
Real largest_of(const Real* sizes, int64_t count) {
  Vector<Real> lanes{};
  for (int64_t at = 0; at < count; at += kLanes<Real>) lanes = at_least(lanes, load(sizes + at));
  Real largest = 0;
  for (int64_t lane = 0; lane < kLanes<Real>; ++lane) largest = larger<Real>(largest, lanes[lane]);
  return largest;
}

// Consecutive queries of heads that share a key head and a value head. The head varies fastest, so
// that neighbouring rows see the same keys. A decoding block may hold several such groups, one
// after another. Rows that pad a vector repeat the last real row.
class Block {
 public:
  Block(const AttentionCall& call, int64_t item, int64_t first_head, int64_t query_block)
      : Block(call, item, first_head, queries_of(call, query_block)) {}

  Block(const AttentionCall& call, int64_t item, int64_t first_head, Span queries)
      : call_(call), item_(item), first_head_(first_head), queries_(queries) {
    const int64_t group = call.plan.folded_heads / call.plan.folded_groups;
    for (int64_t first = 0; first < call.plan.folded_heads; first += group) {
      for (int64_t query = 0; query < queries_.size(); ++query) {
        for (int64_t head = first; head < first + group; ++head) {
          places_[rows_++] = {static_cast<uint8_t>(head), static_cast<uint8_t>(query)};
        }
      }
    }
    for (int64_t row = rows_; row < round_up(rows_, kCpuRowGranule); ++row) {
      places_[row] = places_[rows_ - 1];
    }
  }

  // A head's blocks are consecutive, so its keys stay in the cache. Its last queries come first,
  // as under a causal mask they take the longest.
  static Block numbered(const AttentionCall& call, int64_t index) {
    const CpuAttentionPlan& plan = call.plan;
    const int64_t head = index / plan.query_blocks * plan.folded_heads;
    return {call, plan.first_item + head / call.problem.query_heads,
            head % call.problem.query_heads, plan.query_blocks - 1 - index % plan.query_blocks};
  }

  Block part(Span some_queries) const { return {call_, item_, first_head_, some_queries}; }

  const AttentionCall& call() const { return call_; }
  int64_t item() const { return item_; }
  int64_t rows() const { return rows_; }
  Span queries() const { return queries_; }
  int64_t head(int64_t row) const { return first_head_ + places_[row].head; }
  int64_t query(int64_t row) const { return queries_.begin + places_[row].query; }

  // A row's place in an array of [folded head][query].
  int64_t row_among_heads(int64_t row) const {
    return places_[row].head * call_.problem.queries + query(row);
  }

  // The head that serves this block's first group, among a tensor's `heads`.
  int64_t shared_head(int64_t heads) const {
    return first_head_ / (call_.problem.query_heads / heads);
  }

  // What a float8 cache's numbers are multiplied by, for one row. Among `heads` as above.
  float cache_scale(const CacheScale& scale, int64_t heads, int64_t row) const {
    if (scale.of_heads == nullptr) return scale.uniform;
    return scale.given(head(row) / (call_.problem.query_heads / heads));
  }

  Run row_of(const TensorRows& tensor, int64_t row, int64_t first_column = 0) const {
    return tensor.row(head(row), query(row), first_column);
  }

  // Of the panel that starts at `first_row`, the strips that hold a real row.
  template <typename Real>
  int64_t strips_from(int64_t first_row) const {
    return ceil_div(smaller(rows_ - first_row, kPanelRows<Real>), kLanes<Real>);
  }

  // Calls visit(column, vector) with the tensor's elements for one vector of rows.
  template <typename Real, bool kBoolean = false, typename Visit>
  void for_each_column_of(const TensorRows& tensor, int64_t first_row, Span columns,
                          const Visit& visit) const {
    Run runs[kLanes<Real>];
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      runs[lane] = row_of(tensor, first_row + lane, columns.begin);
    }
    const auto shifted = [&](int64_t index, Vector<Real> column) {
      visit(columns.begin + index, column);
    };
    if constexpr (kBoolean) {
      for_each_column_as<Real, Boolean>(runs, columns.size(), shifted);
    } else {
      for_each_column<Real>(runs, columns.size(), shifted);
    }
  }

  // Calls visit(row, scores) for each real row of a panel, with its scores side by side.
  template <typename Real, typename Visit>
  void for_each_row_of(Strip<Real> panel, const Visit& visit) const {
    Real rows[kLanes<Real>][kCpuTileKeys];
    for (int64_t vector = 0; vector < strips_from<Real>(panel.first_row); ++vector) {
      const Strip<Real> strip = panel.beside(vector);
      for_each_lane(strip.data, strip.pitch, strip.keys.size(),
                    [&](int64_t lane, int64_t key, Vector<Real> x) { store(rows[lane] + key, x); });
      for (int64_t lane = 0; lane < smaller(kLanes<Real>, rows_ - strip.first_row); ++lane) {
        visit(strip.first_row + lane, rows[lane]);
      }
    }
  }

  // Writes tensor * factor as [panel][feature][row of the panel].
  template <typename Real>
  void pack_panels(const TensorRows& tensor, int64_t features, Real factor, Real* target) const {
    const int64_t rows = round_up(rows_, kMayTakeOneStrip<Real> ? kLanes<Real> : kPanelRows<Real>);
    for (int64_t row = 0; row < rows; row += kLanes<Real>) {
      Real* const strip = target + strip_offset<Real>(row, features);
      for_each_column_of<Real>(tensor, row, {0, features}, [=](int64_t feature, Vector<Real> x) {
        store(strip + feature * kPanelRows<Real>, x * factor);
      });
    }
  }

  // The rows' weighted sums lie in such panels too, but when decoding as rows that are `pitch`
  // apart.
  template <typename Real>
  void clear_sums(Real* sums, int64_t features, int64_t pitch) const {
    fill_zeros(sums,
               call_.plan.decode ? rows_ * pitch : round_up(rows_, kPanelRows<Real>) * features);
  }

  // Calls visit(row, feature, vector) with the features from that one on.
  template <typename Real, typename Visit>
  void unpack_sums(const Real* sums, int64_t features, int64_t pitch, const Visit& visit) const {
    if (call_.plan.decode) {
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t feature = 0; feature < features; feature += kLanes<Real>) {
          visit(row, feature, load(sums + row * pitch + feature));
        }
      }
      return;
    }
    for (int64_t row = 0; row < rows_; row += kLanes<Real>) {
      for_each_lane(sums + strip_offset<Real>(row, features), kPanelRows<Real>, features,
                    [&](int64_t lane, int64_t feature, Vector<Real> x) {
                      if (row + lane < rows_) visit(row + lane, feature, x);
                    });
    }
  }

  template <typename Real>
  TileReader<Real> key_reader(int64_t worker) const {
    const AttentionProblem& problem = call_.problem;
    return TileReader<Real>(
        call_, problem.layouts.k, call_.data.k, item_, shared_head(problem.key_heads),
        problem.key_features, scratch_at<Real>(call_, worker, call_.plan.scratch.keys),
        call_.plan.key_pitch, scratch_at<BFloat16>(call_, worker, call_.plan.scratch.bfloat16_keys),
        listed_keys_of(call_, worker));
  }

  template <typename Real>
  TileReader<Real> value_reader(int64_t worker) const {
    const AttentionProblem& problem = call_.problem;
    return TileReader<Real>(call_, problem.layouts.v, call_.data.v, item_,
                            shared_head(problem.value_heads), problem.value_features,
                            scratch_at<Real>(call_, worker, call_.plan.scratch.values),
                            call_.plan.value_pitch,
                            scratch_at<BFloat16>(call_, worker, call_.plan.scratch.bfloat16_values),
                            listed_keys_of(call_, worker));
  }

 private:
  struct Place {
    uint8_t head;
    uint8_t query;
  };
  static_assert(kCpuMaxBlockRows <= 256);

  // A block ends where the queries of its list do, unless it merges lists.
  static Span queries_of(const AttentionCall& call, int64_t query_block) {
    Span all = call.plan.queries;
    if (call.lists != nullptr && !call.lists->plan.merged) {
      const int64_t size = call.lists->shape.block_queries;
      const int64_t list = query_block / call.lists->plan.blocks_per_list;
      all = all.intersect({list * size, (list + 1) * size});
      query_block %= call.lists->plan.blocks_per_list;
    }
    const int64_t first = all.begin + query_block * call.plan.block_queries;
    return all.intersect({first, first + call.plan.block_queries});
  }

  template <typename Real>
  static int64_t strip_offset(int64_t row, int64_t features) {
    const int64_t within = row % kPanelRows<Real>;
    return (row - within) * features + within;
  }

  const AttentionCall& call_;
  int64_t item_;
  int64_t first_head_;
  Span queries_;
  int64_t rows_ = 0;
  Place places_[kCpuMaxBlockRows] = {};
};

inline int64_t key_count_of(const AttentionCall& call, int64_t item) {
  return call.cache.present() ? call.cache.keys(item) : call.problem.keys;
}

// What is added to a query's index to give its position.
inline int64_t query_offset_of(const AttentionCall& call, int64_t item, int64_t query = 0) {
  if (call.cache.places_queries) return call.cache.keys(item) - call.plan.queries.end;
  const TensorRows offsets = ATTENTILE_OPERAND(call, query_offsets, item);
  const int64_t first = call.cache.present() ? call.plan.queries.begin : 0;
  return call.problem.query_offset - first +
         (offsets.present() ? *offsets.row(0, query).as<int32_t>() : 0);
}

}  // namespace attentile::cpu::ATTENTILE_ISA
