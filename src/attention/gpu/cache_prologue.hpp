// Launches the kernel that cached/prologue.hpp describes, if it has anything to do.
#pragma once

#include <cstddef>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/cached/prologue.hpp"
#include "attention/gpu/prefill/work_list.hpp"
#include "attention/packed/spare_rows.hpp"

namespace attentile::cuda::cache {

// k or v, and its cache.
struct Append {
  Layout from;
  const void* source;
  Layout to;
  void* target;
  CacheScale scale;
  int heads;
  int features;
  bool in_vectors;
};

struct PrologueParameters {
  GivenCacheIndex index;
  int64_t items;
  Append appends[2];
  int tensors;     // that are appended
  int64_t tokens;  // in each of them
  varlen::SpareRows spare;
  int32_t* cu_seqlens;
  int32_t* lengths;
  int32_t* page_table;
  int64_t table_width;
  prefill::Listing listing;
};

void launch_prologue(const PrologueParameters& call, void* stream);

// Nothing is appended to a sequence with a bad offset or length, to a page that does not exist, or
// to a head with a bad scale.
void launch_prologue(const AttentionProblem& problem, const CachePrologue& plan,
                     const prefill::Listing& listing, const AttentionData& data,
                     std::byte* workspace, void* stream);

}  // namespace attentile::cuda::cache
