// A call over a cache as the prefill kernels see it.
#pragma once

#include <cstddef>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/gpu/launch_arguments.hpp"
#include "attention/gpu/prefill/work_list.hpp"
#include "attention/plans/prefill_plan.hpp"
#include "base/divisor.hpp"

namespace attentile::cuda::prefill {

// q or a cache. A row's number is its offset in units, which one shuffle can pass to other lanes.
struct NumberedRows : RowUnits {
  const char* data;
  int features;

  ATTENTILE_HOST_DEVICE uint32_t number(uint32_t at_outer, uint32_t at_head,
                                        uint32_t at_row) const {
    return at_outer * outer + at_head * head + at_row * row;
  }
  ATTENTILE_HOST_DEVICE const char* at(uint32_t row_number) const {
    return data + uint64_t{row_number} * unit;
  }
};

// A part's weights are exp(logit - reference - log_sum).
struct alignas(8) PartStatistics {
  float reference;
  float log_sum;
};

struct Call {
  WorkList list;
  Tiling tiling;
  Divisor group_heads;
  Divisor page_size;  // the capacity, if the cache is contiguous
  Divisor heads_per_key_head;
  Divisor heads_per_value_head;

  ElementType type;
  bool float8;
  NumberedRows q;
  NumberedRows k;
  NumberedRows v;
  CacheIndex cache;
  uint32_t outer_count;  // of the caches: their pages, or else the sequences
  CacheScales scales;

  Band band;
  ScoreModifiers modifiers;
  bool modified;  // by softcap, ALiBi, or a scale that is not positive

  ResultRows out;
  Strided<float> lse;
  // A tile of each for every split work item. The results have the type of `out`.
  void* part_results;
  PartStatistics* part_statistics;
};

// For the prologue. Both take the workspace in which the plan's offsets count.
Listing listing_of(const AttentionProblem& problem, const PrefillPlan& plan,
                   const AttentionData& data, std::byte* workspace);
Call call_of(const AttentionProblem& problem, const PrefillPlan& plan, const AttentionData& data,
             std::byte* workspace);

void launch_hopper(const Call& call, const PrefillPlan& plan, void* stream);
void launch_portable(const Call& call, const PrefillPlan& plan, void* stream);

// They merge the parts of split tiles, and redo the results that are not finite.
void finish_hopper(const Call& call, const PrefillPlan& plan, void* stream);
void finish_portable(const Call& call, const PrefillPlan& plan, void* stream);

}  // namespace attentile::cuda::prefill
