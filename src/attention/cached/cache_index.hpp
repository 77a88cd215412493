// Where each sequence's keys lie in a cache. The values are the caller's, and may be anything.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "base/host_device.hpp"

namespace attentile {

// A default one is absent: every sequence then has all the keys of the call.
struct CacheIndex {
  const int32_t* lengths = nullptr;  // before the append
  int64_t lengths_stride = 0;
  const int32_t* page_table = nullptr;
  int64_t table_item_stride = 0;
  int64_t table_page_stride = 0;

  int64_t capacity = 0;  // of one sequence
  int64_t appended = 0;
  int64_t page_size = 0;  // 0 if the cache is contiguous or holds nothing
  int64_t pages = 0;
  bool places_queries = false;  // each sequence's last query sits at its last key

  ATTENTILE_HOST_DEVICE bool present() const { return lengths != nullptr; }
  ATTENTILE_HOST_DEVICE bool paged() const { return page_size != 0; }

  ATTENTILE_HOST_DEVICE int64_t length(int64_t item) const {
    return lengths[item * lengths_stride];
  }
  ATTENTILE_HOST_DEVICE int64_t keys(int64_t item) const { return length(item) + appended; }
  ATTENTILE_HOST_DEVICE bool fits(int64_t item) const {
    return length(item) >= 0 && keys(item) <= capacity;
  }

  ATTENTILE_HOST_DEVICE int32_t page(int64_t item, int64_t index) const {
    return page_table[item * table_item_stride + index * table_page_stride];
  }
  ATTENTILE_HOST_DEVICE bool exists(int32_t page) const { return page >= 0 && page < pages; }

  // The indices of a key on the cache's first and third axes.
  struct Slot {
    int64_t outer;
    int64_t row;
  };

  ATTENTILE_HOST_DEVICE Slot slot(int64_t item, int64_t key) const {
    return paged() ? Slot{page(item, key / page_size), key % page_size} : Slot{item, key};
  }
};

inline CacheIndex cache_index(const AttentionProblem& problem, const AttentionData& data) {
  if (!problem.has_cache()) return {};
  return {.lengths = static_cast<const int32_t*>(data.cache_lengths),
          .lengths_stride = problem.layouts.cache_lengths.batch[0],
          .page_table = static_cast<const int32_t*>(data.page_table),
          .table_item_stride = problem.layouts.page_table.batch[0],
          .table_page_stride = problem.layouts.page_table.head,
          .capacity = problem.keys,
          .appended = problem.new_keys,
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
