// A call as the decode kernels see it.
#pragma once

#include <cstdint>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/decode_plan.hpp"
#include "base/divisor.hpp"
#include "base/strided.hpp"

namespace attentile::cuda::decode {

// q, k or v.
struct RowSource {
  const char* data;
  RowStrides strides;  // in bytes
  int64_t column;      // in elements
  int features;
  Divisor heads_served;  // how many query heads use each of its heads
  bool in_vectors;
};

struct Parameters {
  DecodeTiles tiles;
  DecodeChunks chunks;
  Divisor blocks;
  Divisor item_blocks;  // if tasks have clusters
  Divisor group_heads;
  Divisor page_size;  // the capacity, if the keys are contiguous
  unsigned pages;     // or the sequences
  bool paged;
  int items;
  int queries;
  int most_queries;  // of a sequence that the kernel takes
  int keys;
  int new_keys;
  int cluster;
  int unit_shift;
  int multiprocessors;
  const int* busy_multiprocessors;
  bool evicts_first;
  bool modified;  // by softcap, a bias, ALiBi or a mask

  RowSource q;
  RowSource k;
  RowSource v;
  ElementType stored;  // of k and v
  CacheIndex cache;
  CacheScales scales;

  Band band;
  int64_t query_offset;  // added to each sequence's own, unless the cache places the queries
  Strided<const int32_t> query_offsets;
  Strided<const int32_t> key_ranges;
  Strided<const uint8_t> mask;
  ScoreModifiers modifiers;

  Numbers out;
  bool out_in_vectors;
  RowStatistics statistics;

  float* partials;
  int slots;  // of each block, in those

  ATTENTILE_HOST_DEVICE bool hides_within_ranges() const {
    return mask.present() || modifiers.bias.present();
  }
};

// Enqueues the forward pass of a dense call or of one over a cache.
//
// With `busy_multiprocessors`, it runs beside the kernel before it in the stream, which holds that
// many of them. That kernel must let it start only once the number and all its inputs are written.
void launch(const AttentionProblem& problem, const GpuDecodePlan& plan, const AttentionData& data,
            std::byte* workspace, void* stream, const int* busy_multiprocessors = nullptr);

void launch_portable(const Parameters& parameters, const GpuDecodePlan& plan, void* stream);
void launch_hopper(const Parameters& parameters, const GpuDecodePlan& plan, void* stream);

// The card's own limit. A kernel is given it only once, so it must not follow ATTENTILE_SHARED_KB.
size_t most_shared_bytes();

}  // namespace attentile::cuda::decode
