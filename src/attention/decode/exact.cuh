// Sends the results of decoding that came out not finite along the exact route, in the kernel that
// wrote them: one more launch would cost a short call a tenth of its time.
#pragma once

#include "attention/decode/float8.cuh"
#include "attention/decode/task.cuh"
#include "attention/gpu/exact/softmax.cuh"

namespace attentile::cuda::decode {

// One row of a task, as exact/softmax.cuh wants it.
class ExactQuery {
 public:
  ATTENTILE_DEVICE ExactQuery(const Parameters& call, const Task& task, int row)
      : call_(call), item_(task.item), place_(task.place(call, row)) {
    const Sequence sequence(call, item_);
    keys_ = task.keys_of(call, sequence, row);
    position_ = sequence.query_offset() + place_.query;
    spoiled_ = sequence.spoiled() || has_bad_scale(call, place_.head);
  }

  ATTENTILE_DEVICE bool spoiled() const { return spoiled_; }
  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return call_.modifiers; }
  ATTENTILE_DEVICE Range<int> keys() const { return keys_; }
  ATTENTILE_DEVICE int64_t position() const { return position_; }

  ATTENTILE_DEVICE exact::FeatureRow q() const {
    return row_of(call_.q, call_.out.type, item_, place_.query);
  }
  ATTENTILE_DEVICE exact::FeatureRow key(int j) const { return cached_row(call_.k, j); }
  ATTENTILE_DEVICE exact::FeatureRow value(int j) const { return cached_row(call_.v, j); }
  ATTENTILE_DEVICE float key_scale() const { return key_scale_of(call_, place_.head); }
  ATTENTILE_DEVICE float value_scale() const { return value_scale_of(call_, place_.head); }
  ATTENTILE_DEVICE exact::FeatureRow out() const {
    const Numbers& out = call_.out;
    const int64_t bytes = out.offset(item_, place_.head, place_.query) * size_of(out.type);
    return {static_cast<char*>(out.data) + bytes, out.column, call_.v.features, out.type};
  }

  // The log-sum or the LSE; 0 if the call keeps no statistics.
  ATTENTILE_DEVICE float saved_logarithm() const {
    const auto [head, query] = place_;
    const auto& [lse, row_stats] = call_.statistics;
    if (row_stats.present()) return row_stats.at(item_, head, query, 1);
    return lse.present() ? lse.at(item_, head, query) : 0;
  }

  ATTENTILE_DEVICE void save(const exact::Softmax& softmax) const {
    call_.statistics.write(item_, place_.head, place_.query, softmax.reference, softmax.log_sum());
  }

  ATTENTILE_DEVICE bool masked(int j) const {
    return call_.mask.present() && call_.mask.at(item_, place_.head, place_.query, j) == 0;
  }
  ATTENTILE_DEVICE float bias(int j) const {
    const Numbers& bias = modifiers().bias;
    return bias.present() ? read_number(bias, bias.offset(item_, place_.head, place_.query, j)) : 0;
  }
  ATTENTILE_DEVICE float slope() const {
    return modifiers().alibi_slopes.present() ? alibi_slope(modifiers(), item_, place_.head) : 0;
  }
  ATTENTILE_DEVICE float sink() const { return sink_of(modifiers(), item_, place_.head); }
  ATTENTILE_DEVICE float dropout_gain(int) const { return 1; }

 private:
  ATTENTILE_DEVICE exact::FeatureRow row_of(const RowSource& source, ElementType type, int outer,
                                            int row) const {
    const int head = source.heads_served.divide(place_.head).quotient;
    return {const_cast<char*>(source.data) + source.strides.offset(outer, head, row), source.column,
            source.features, type};
  }

  ATTENTILE_DEVICE exact::FeatureRow cached_row(const RowSource& source, int j) const {
    if (!call_.cache.paged()) return row_of(source, call_.stored, item_, j);
    const auto [entry, row] = call_.page_size.divide(j);
    const int page = call_.cache.page(item_, entry);
    return row_of(source, call_.stored, page, row).only_if(call_.cache.exists(page));
  }

  const Parameters& call_;
  int item_;
  Task::Place place_;
  Range<int> keys_;
  int64_t position_;
  bool spoiled_;
};

// For a whole warp. Each lane that is a `writer` has written the four columns of its row from
// `column` on, and with the first of them the row's statistics.
ATTENTILE_DEVICE void redo_pieces(const Parameters& call, const Task& task, bool writer, int row,
                                  int column) {
  column += task.first_column;
  bool bad = false;
  bool bad_statistics = false;
  if (writer) {
    const ExactQuery own(call, task, row);
    const exact::FeatureRow out = own.out();
    bad = bad_statistics = column == 0 && isnan(own.saved_logarithm());
#pragma unroll
    for (int i = column; i < column + exact::ColumnSums::kWidth; ++i)
      bad |= i < out.size && !isfinite(out[i]);
    bad = bad && !own.spoiled() && !exact::is_plainly_nan(own);
  }
#pragma unroll 1
  for (unsigned lanes; (lanes = __ballot_sync(kWholeWarp, bad)) != 0;) {
    const int chosen = __shfl_sync(kWholeWarp, row, __ffs(lanes) - 1);
    const bool served = bad && row == chosen;
    const bool statistics = served && bad_statistics;
    const ExactQuery query(call, task, chosen);
    exact::ColumnSums sums(column, served ? call.v.features : 0);
    const exact::Softmax softmax = exact::attend(query, sums, __any_sync(kWholeWarp, statistics));
    sums.repair(query.out());
    if (statistics) query.save(softmax);
    bad &= !served;
  }
}

}  // namespace attentile::cuda::decode
