// A call as the decode kernels see it.
#pragma once

#include <cstdint>

#include "attention/cached/cache_index.hpp"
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
  Divisor blocks;
  Divisor item_blocks;  // if tasks have clusters
  Divisor row_tiles;
  Divisor group_heads;
  Divisor page_size;
  int items;
  int queries;
  int keys;
  int longest;  // that a sequence may be before the append
  int cluster;
  bool evicts_first;
  bool modified;  // by softcap, a bias, ALiBi or a mask

  RowSource q;
  RowSource k;
  RowSource v;
  CacheIndex cache;

  Band band;
  int64_t query_offset;  // added to each sequence's own, or to its keys if the cache places queries
  Strided<const int32_t> query_offsets;
  Strided<const int32_t> key_ranges;
  Strided<const uint8_t> mask;
  ScoreModifiers modifiers;

  Numbers out;
  bool out_in_vectors;
  RowStatistics statistics;

  float* partials;

  ATTENTILE_HOST_DEVICE bool hides_within_ranges() const {
    return mask.present() || modifiers.bias.present();
  }
};

// Enqueues the forward pass of a dense call or of one over a cache.
void launch(const AttentionProblem& problem, const GpuDecodePlan& plan, const AttentionData& data,
            std::byte* workspace, void* stream);

void launch_portable(const Parameters& parameters, ElementType type, const GpuDecodePlan& plan,
                     void* stream);
void launch_hopper(const Parameters& parameters, ElementType type, const GpuDecodePlan& plan,
                   void* stream);

}  // namespace attentile::cuda::decode
