#include <algorithm>
#include <cstring>

#include "attention/cpu/passes.hpp"
#include "attention/packed/bind.hpp"
#include "base/cpu/simd/run.hpp"

namespace attentile::cpu {
namespace {

void describe_keys(const varlen::Sequences& sequences, const Band& band, Range<int>* ranges) {
  std::fill_n(ranges, sequences.queries.tokens, Range<int>{});
  for (int index = 0; index < sequences.count; ++index) {
    const auto [queries, keys, position] = sequences.at(index);
    for (int query = 0; query < queries.size(); ++query) {
      const Range<int64_t> own = band.keys_of(position + query, keys.size());
      ranges[queries.begin + query] = {keys.begin + static_cast<int>(own.begin),
                                       keys.begin + static_cast<int>(own.end)};
    }
  }
}

// The dense problem adds the position that all sequences have. An offset that is clamped puts
// every key on one side of the query still, so the weights do not change.
void describe_positions(const varlen::Sequences& sequences, int32_t* offsets) {
  std::fill_n(offsets, sequences.queries.tokens, 0);
  for (int index = 0; index < sequences.count; ++index) {
    const auto [queries, keys, position] = sequences.at(index);
    const int64_t offset = position - sequences.position + keys.begin - queries.begin;
    std::fill_n(offsets + queries.begin, queries.size(),
                static_cast<int32_t>(clamped<int64_t>(offset, INT32_MIN, INT32_MAX)));
  }
}

void describe_slopes(const varlen::Sequences& sequences, const Layout& layout, const void* given,
                     int64_t heads, std::byte* slopes) {
  const int64_t bytes = size_of(layout.type);
  std::fill_n(slopes, sequences.queries.tokens * heads * bytes, std::byte{});
  for (int index = 0; index < sequences.count; ++index) {
    const Range<int> queries = sequences.at(index).queries;
    for (int64_t at = queries.begin * heads; at < queries.end * heads; ++at) {
      const int64_t offset = index * layout.batch[0] + at % heads * layout.head;
      std::memcpy(slopes + at * bytes, static_cast<const std::byte*>(given) + offset * bytes,
                  static_cast<size_t>(bytes));
    }
  }
}

// `shares` is [tokens, heads].
template <typename Wide>
void add_up_slopes(const varlen::Sequences& sequences, const void* shares, int64_t heads,
                   const Layout& layout, void* gradient) {
  const baseline::Run elements{static_cast<std::byte*>(gradient), layout.type, 1};
  for (int index = 0; index < sequences.count; ++index) {
    const Range<int> queries = sequences.at(index).queries;
    for (int64_t head = 0; head < heads; ++head) {
      double sum = 0;
      for (int64_t query = queries.begin; query < queries.end; ++query)
        sum += static_cast<const Wide*>(shares)[query * heads + head];
      baseline::write_first(static_cast<Wide>(sum),
                            elements.from(index * layout.batch[0] + head * layout.head));
    }
  }
}

}  // namespace

AttentionData describe_packed_rows(const AttentionProblem& problem, const AttentionData& data,
                                   const PackedRowsPlan& plan, std::byte* workspace) {
  const varlen::Sequences sequences = sequences_of(problem, data);
  const AttentionLayouts& layouts = plan.dense.layouts;
  AttentionData dense = data;
  dense.key_ranges = workspace + plan.key_ranges;
  describe_keys(sequences, problem.band, static_cast<Range<int>*>(dense.key_ranges));
  dense.query_offsets = nullptr;
  if (layouts.query_offsets.present()) {
    dense.query_offsets = workspace + plan.query_offsets;
    describe_positions(sequences, static_cast<int32_t*>(dense.query_offsets));
  }
  if (layouts.alibi_slopes.row != 0) {
    dense.alibi_slopes = workspace + plan.slopes;
    describe_slopes(sequences, problem.layouts.alibi_slopes, data.alibi_slopes, problem.query_heads,
                    workspace + plan.slopes);
  }
  if (layouts.grad_alibi_slopes.row != 0)
    dense.grad_alibi_slopes = workspace + plan.slope_gradients;
  return dense;
}

void finish_packed_results(const AttentionProblem& problem, const AttentionData& data,
                           const PackedRowsPlan& plan, const std::byte* workspace) {
  const varlen::SpareRows spare = spare_rows_of(problem, data);
  spare.fill(spare.sequences.count, {});
  const Layout& shares = plan.dense.layouts.grad_alibi_slopes;
  if (shares.row == 0) return;
  const auto add_up =
      shares.type == ElementType::float64 ? add_up_slopes<double> : add_up_slopes<float>;
  add_up(spare.sequences, workspace + plan.slope_gradients, shares.row,
         problem.layouts.grad_alibi_slopes, data.grad_alibi_slopes);
}

}  // namespace attentile::cpu
