#include "attention/cached/values.hpp"

#include <algorithm>
#include <compare>
#include <vector>

#include "base/failure.hpp"

namespace attentile {
namespace {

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

}  // namespace

KeysInSight check_values(const AttentionProblem& problem, const CacheIndex& index,
                         const void* query_offsets) {
  KeysInSight sight;
  for (int64_t item = 0; item < problem.batch.sizes[0]; ++item) {
    check_length(index, item);
    const int64_t keys = index.keys(item);
    check_pages(index, item, {index.length(item), keys});
    if (problem.queries == 0) continue;

    int64_t offset = index.places_queries ? keys - problem.queries : problem.query_offset;
    if (query_offsets != nullptr) {
      offset =
          static_cast<const int32_t*>(query_offsets)[item * problem.layouts.query_offsets.batch[0]];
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

}  // namespace attentile
