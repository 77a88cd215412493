#include "attention/values.hpp"

#include <algorithm>
#include <cmath>
#include <compare>
#include <vector>

#include "attention/cached/cache_scales.hpp"
#include "attention/packed/bind.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

// `side` is "q" or "k".
void check_offsets(const AttentionProblem& problem, const AttentionData& data,
                   const Operand& tensor, const char* side, int64_t tokens, int64_t longest) {
  const varlen::Offsets offsets = offsets_in(tensor, problem, data);
  const int64_t sequences = problem.has_cache() ? problem.batch.count() : problem.packed_sequences;
  for (int64_t index = 0; index <= sequences; ++index) {
    const int64_t before = index == 0 ? 0 : offsets[index - 1];
    const int64_t offset = offsets[index];
    if (offset < before || offset > tokens) {
      fail(Fault::invalid_argument, tensor.name, "[", index, "] is ", offset, "; expected ", before,
           " to ", tokens, ", the tokens of ", side);
    }
    if (index > 0 && offset - before > longest) {
      fail(Fault::invalid_argument, "sequence ", index - 1, " has ", offset - before, " tokens in ",
           side, "; max_seqlen_", side, " is ", longest);
    }
  }
}

void check_length(const GivenCacheIndex& index, int64_t item) {
  if (index.fits(item)) return;
  const int64_t length = index.length(item);
  if (length < 0 || length > index.capacity) {
    fail(Fault::invalid_argument, "cache_lengths[", item, "] is ", length, "; expected 0 to ",
         index.capacity, ", the capacity");
  }
  fail(Fault::invalid_argument, "the cache is full: cache_lengths[", item, "] is ", length,
       " and k has ", index.appended(item), " tokens; expected at most ", index.capacity,
       ", the capacity, in all");
}

void check_pages(const GivenCacheIndex& index, int64_t item, Range<int64_t> keys) {
  if (!index.paged() || keys.empty()) return;
  const int64_t end = ceil_div(keys.end, index.page_size);
  for (int64_t at = keys.begin / index.page_size; at < end; ++at) {
    if (index.exists(index.page(item, at))) continue;
    fail(Fault::invalid_argument, "page_table[", item, ", ", at, "] is ", index.page(item, at),
         "; expected one of the cache's ", index.pages, " pages, counted from 0");
  }
}

// The rows of one page that a sequence appends to.
struct Append {
  int64_t page;
  int64_t begin;
  int64_t end;
  int64_t item;

  auto operator<=>(const Append&) const = default;
};

// For lengths and pages that are valid. A contiguous cache has rows of its own for each sequence.
void check_appends_differ(const GivenCacheIndex& index, int64_t sequences) {
  if (!index.paged() || index.new_keys == 0) return;
  std::vector<Append> appends;
  appends.reserve(static_cast<size_t>(sequences));
  for (int64_t item = 0; item < sequences; ++item) {
    for (int64_t key = index.length(item); key < index.keys(item);) {
      const auto [page, row] = index.slot(item, key);
      const int64_t count = smaller(index.page_size - row, index.keys(item) - key);
      appends.push_back({page, row, row + count, item});
      key += count;
    }
  }
  std::ranges::sort(appends);
  const auto clash = std::ranges::adjacent_find(appends, [](const Append& a, const Append& b) {
    return a.page == b.page && b.begin < a.end;
  });
  if (clash == appends.end()) return;
  const Append& later = clash[1];
  fail(Fault::invalid_argument, "page_table makes sequences ", smaller(clash->item, later.item),
       " and ", larger(clash->item, later.item), " both append to slot ", later.begin, " of page ",
       later.page, "; expected a slot for each token");
}

void check_scales(const char* name, const CacheScale& scale, int64_t heads) {
  for (int64_t head = 0; scale.of_heads != nullptr && head < heads; ++head) {
    if (!std::isnan(scale.at(head))) continue;
    fail(Fault::invalid_argument, name, "[", head, "] is ", scale.given(head),
         "; expected a finite number above 0");
  }
}

void check_cache(const AttentionProblem& problem, const AttentionData& data) {
  const auto index = cache_index<GivenCacheIndex>(problem, data);
  if (!index.present()) return;
  const CacheScales scales = cache_scales(problem, data);
  check_scales("k_scale", scales.k, problem.key_heads);
  check_scales("v_scale", scales.v, problem.value_heads);
  for (int64_t item = 0; item < problem.batch.sizes[0]; ++item) {
    check_length(index, item);
    check_pages(index, item, {index.length(item), index.keys(item)});
    check_pages(index, item, keys_in_sight(problem, data, index, item));
  }
  check_appends_differ(index, problem.batch.sizes[0]);
}

}  // namespace

Range<int64_t> keys_in_sight(const AttentionProblem& problem, const AttentionData& data,
                             const GivenCacheIndex& index, int64_t item) {
  const int64_t queries = index.query_tokens(item).size();
  const int64_t keys = index.keys(item);
  if (queries == 0) return {};
  int64_t offset = index.places_queries ? keys - queries : problem.query_offset;
  if (const auto* const own = static_cast<const int32_t*>(data.query_offsets))
    offset = own[item * problem.layouts.query_offsets.batch[0]];
  return {problem.band.keys_of(offset, keys).begin,
          problem.band.keys_of(offset + queries - 1, keys).end};
}

void check_values(const AttentionProblem& problem, const AttentionData& data) {
  if (problem.query_layout == QueryLayout::packed) {
    check_offsets(problem, data, operand::kCuSeqlensQ, "q", problem.queries,
                  problem.longest_queries);
  }
  if (problem.key_source == KeySource::packed) {
    check_offsets(problem, data, offsets_of_keys(problem), "k", problem.keys, problem.longest_keys);
  }
  check_cache(problem, data);
}

}  // namespace attentile
