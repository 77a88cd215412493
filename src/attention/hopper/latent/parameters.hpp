// A call as the latent kernels see it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/latent_plan.hpp"
#include "base/divisor.hpp"
#include "base/strided.hpp"

namespace attentile::cuda::hopper::latent {

// q or k.
struct RowSource {
  const char* data;
  RowStrides strides;  // in bytes
  int row_bytes;
};

RowSource row_source(const LaunchArguments& args, const Layout& layout, const void* data,
                     int64_t features);

struct Parameters {
  static constexpr bool kListed = false;
  static constexpr bool kOwnValues = false;

  CUtensorMap key_map;  // if the plan has boxes
  LatentPlan plan;
  Divisor team_blocks;
  Divisor group_heads;
  Divisor page_size;    // without pages, all the keys
  unsigned outer_size;  // k's pages or batch items, as far as an int32 can name them
  int items;
  int groups;
  int queries;       // of each sequence, or of all if they are packed
  int new_keys;      // likewise
  int task_queries;  // how many a task's rows span, at most
  int keys;
  int key_features;
  int value_features;
  bool float8;
  bool batch_invariant;
  bool modified;  // by softcap, ALiBi or a scale that is not positive

  RowSource q;
  RowSource k;
  CacheIndex cache;
  CacheScales scales;

  Band band;
  int64_t query_offset;  // added to each sequence's own
  Strided<const int32_t> query_offsets;
  ScoreModifiers modifiers;

  Numbers out;
  RowStatistics statistics;

  std::byte* reports;
  float* partials;
};

void launch(const AttentionProblem& problem, const LatentPlan& plan, const AttentionData& data,
            std::byte* workspace, void* stream);

void launch_attend(const Parameters& parameters, void* stream);
void launch_join(const Parameters& parameters, void* stream);

}  // namespace attentile::cuda::hopper::latent
