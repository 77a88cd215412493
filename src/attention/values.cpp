#include "attention/values.hpp"

#include <algorithm>
#include <compare>
#include <vector>

#include "attention/cached/cache_index.hpp"
#include "attention/packed/bind.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

// `side` is "q" or "k".
void check_offsets(const AttentionProblem& problem, const AttentionData& data,
                   const Operand& tensor, const char* side, int64_t tokens, int64_t longest) {
  const varlen::Offsets offsets = offsets_in(tensor, problem, data);
  for (int64_t index = 0; index <= problem.packed_sequences; ++index) {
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

void check_length(const CacheIndex& index, int64_t item) {
  if (index.fits(item)) return;
  const int64_t length = index.length(item);
  if (length < 0 || length > index.capacity) {
    fail(Fault::invalid_argument, "cache_lengths[", item, "] is ", length, "; expected 0 to ",
         index.capacity, ", the capacity");
  }
  fail(Fault::invalid_argument, "the cache is full: cache_lengths[", item, "] is ", length,
       " and k has ", index.appended, " tokens; expected at most ", index.capacity,
       ", the capacity, in all");
}

void check_pages(const CacheIndex& index, int64_t item, Range<int64_t> keys) {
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
void check_appends_differ(const CacheIndex& index, int64_t sequences) {
  if (!index.paged() || index.appended == 0) return;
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

KeysInSight check_cache(const AttentionProblem& problem, const AttentionData& data) {
  const CacheIndex index = cache_index(problem, data);
  if (!index.present()) return {};
  const auto* const query_offsets = static_cast<const int32_t*>(data.query_offsets);
  KeysInSight sight;
  for (int64_t item = 0; item < problem.batch.sizes[0]; ++item) {
    check_length(index, item);
    const int64_t keys = index.keys(item);
    check_pages(index, item, {index.length(item), keys});
    if (problem.queries == 0) continue;

    int64_t offset = index.places_queries ? keys - problem.queries : problem.query_offset;
    if (query_offsets != nullptr) {
      offset = query_offsets[item * problem.layouts.query_offsets.batch[0]];
    }
    const Range<int64_t> seen = {problem.band.keys_of(offset, keys).begin,
                                 problem.band.keys_of(offset + problem.queries - 1, keys).end};
    check_pages(index, item, seen);
    sight.longest = larger(sight.longest, seen.size());
    sight.total += static_cast<double>(seen.size());
  }
  check_appends_differ(index, problem.batch.sizes[0]);
  return sight;
}

}  // namespace

KeysInSight check_values(const AttentionProblem& problem, const AttentionData& data) {
  if (problem.query_layout == QueryLayout::packed) {
    check_offsets(problem, data, operand::kCuSeqlensQ, "q", problem.queries,
                  problem.longest_queries);
  }
  if (problem.key_source == KeySource::packed) {
    check_offsets(problem, data, offsets_of_keys(problem), "k", problem.keys, problem.longest_keys);
  }
  return check_cache(problem, data);
}

}  // namespace attentile
