// Checks a call of attention over a cache, once for all back ends.
#pragma once

#include "attentile/attentile.h"
#include "attention/cached/problem.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"

namespace attentile {

// A call that is valid but for the values in its tensors. The constructor throws Failure on
// anything else, and allocates nothing otherwise.
class ValidatedCache {
 public:
  explicit ValidatedCache(const attentile_attention_with_cache_args* args);

  // memory() points into the object's own copy of the struct.
  ValidatedCache(const ValidatedCache&) = delete;
  ValidatedCache& operator=(const ValidatedCache&) = delete;

  const CacheProblem& problem() const { return problem_; }
  const CacheData& data() const { return data_; }
  DeviceId device() const { return device_; }
  const CallMemory& memory() const { return memory_; }

  Argument lengths() const { return {"cache_lengths", &args_.cache_lengths}; }
  Argument page_table() const { return {"page_table", &args_.page_table}; }
  Argument query_offsets() const { return {"query_offsets", &args_.query_offsets}; }

 private:
  attentile_attention_with_cache_args args_;
  CacheProblem problem_;
  CacheData data_;
  DeviceId device_;
  CallMemory memory_;
};

}  // namespace attentile
