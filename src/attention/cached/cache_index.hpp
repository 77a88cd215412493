// Where each sequence's queries lie, and its keys in a cache. The values are the caller's, and may
// be anything.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/problem.hpp"
#include "base/host_device.hpp"

namespace attentile {

// The caller's int32 or int64 numbers.
struct AnyIntegers {
  const void* data = nullptr;
  bool wide = false;

  ATTENTILE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  ATTENTILE_HOST_DEVICE int64_t operator[](int64_t at) const {
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

// The indices of a key on a cache's first and third axes.
struct CacheSlot {
  int64_t outer;
  int64_t row;
};

// A default one is absent: every sequence then has all the queries and keys of the call.
template <typename Integers>
struct BasicCacheIndex {
  Integers lengths{};  // before the append
  int64_t lengths_stride = 0;
  Integers page_table{};
  int64_t table_item_stride = 0;
  int64_t table_page_stride = 0;
  Integers cu_seqlens{};  // if the queries are packed
  int64_t cu_seqlens_stride = 0;

  int64_t queries = 0;    // of each sequence, or of all if they are packed
  int64_t new_keys = 0;   // likewise
  int64_t capacity = 0;   // of one sequence
  int64_t page_size = 0;  // 0 if the cache is contiguous or holds nothing
  int64_t pages = 0;
  bool places_queries = false;  // each sequence's last query sits at its last key

  ATTENTILE_HOST_DEVICE bool present() const { return static_cast<bool>(lengths); }
  ATTENTILE_HOST_DEVICE bool paged() const { return page_size != 0; }
  ATTENTILE_HOST_DEVICE bool packed() const { return static_cast<bool>(cu_seqlens); }

  // A sequence's rows on the token axis of q, the results, a mask, a bias and the key ranges.
  ATTENTILE_HOST_DEVICE Range<int64_t> query_tokens(int64_t item) const {
    if (!packed()) return {0, queries};
    return {cu_seqlens[item * cu_seqlens_stride], cu_seqlens[(item + 1) * cu_seqlens_stride]};
  }
  // The same for k and v.
  ATTENTILE_HOST_DEVICE Range<int64_t> new_tokens(int64_t item) const {
    return packed() && new_keys != 0 ? query_tokens(item) : Range<int64_t>{0, new_keys};
  }
  ATTENTILE_HOST_DEVICE int64_t appended(int64_t item) const { return new_tokens(item).size(); }

  ATTENTILE_HOST_DEVICE int64_t length(int64_t item) const {
    return lengths[item * lengths_stride];
  }
  ATTENTILE_HOST_DEVICE bool fits(int64_t item) const {
    return length(item) >= 0 && length(item) <= capacity - appended(item);
  }
  // After the append, of a sequence that fits.
  ATTENTILE_HOST_DEVICE int64_t keys(int64_t item) const { return length(item) + appended(item); }

  ATTENTILE_HOST_DEVICE auto page(int64_t item, int64_t index) const {
    return page_table[item * table_item_stride + index * table_page_stride];
  }
  template <typename Page>
  ATTENTILE_HOST_DEVICE bool exists(Page page) const {
    return page >= 0 && page < pages;
  }

  ATTENTILE_HOST_DEVICE CacheSlot slot(int64_t item, int64_t key) const {
    return paged() ? CacheSlot{page(item, key / page_size), key % page_size} : CacheSlot{item, key};
  }
};

// As the caller gave it.
using GivenCacheIndex = BasicCacheIndex<AnyIntegers>;
// As the GPU's attention kernels take it, after the prologue (prologue.hpp). Its offsets rise and
// lie within q, but its lengths and pages may still be bad.
using CacheIndex = BasicCacheIndex<const int32_t*>;

template <typename Index = CacheIndex>
Index cache_index(const AttentionProblem& problem, const AttentionData& data) {
  if (!problem.has_cache()) return {};
  const AttentionLayouts& layouts = problem.layouts;
  const auto integers = [](const void* elements, [[maybe_unused]] const Layout& layout) {
    if constexpr (std::is_same_v<Index, CacheIndex>) {
      return static_cast<const int32_t*>(elements);
    } else {
      return AnyIntegers{elements, layout.type == ElementType::int64};
    }
  };
  return {.lengths = integers(data.cache_lengths, layouts.cache_lengths),
          .lengths_stride = layouts.cache_lengths.batch[0],
          .page_table = integers(data.page_table, layouts.page_table),
          .table_item_stride = layouts.page_table.batch[0],
          .table_page_stride = layouts.page_table.head,
          .cu_seqlens = integers(data.cu_seqlens_q, layouts.cu_seqlens_q),
          .cu_seqlens_stride = layouts.cu_seqlens_q.head,
          .queries = problem.queries,
          .new_keys = problem.new_keys,
          .capacity = problem.keys,
          .page_size = problem.page_size,
          .pages = problem.pages,
          .places_queries = problem.aligns_ends};
}

// A sequence as the GPU's tiled kernels take it: a key range and a query offset.
struct PrefillSequence {
  int32_t key_begin;
  int32_t key_end;
  int32_t query_offset;
};

}  // namespace attentile
