// How a GPU selects keys. It scores one slab of queries and keys at a time into the workspace, and
// then finds the best keys of each row of that slab.
#pragma once

#include <cstdint>

#include "select/gpu_tiles.hpp"
#include "select/problem.hpp"

namespace attentile::selection {

struct GpuPlan {
  const char* hopper_objection = nullptr;
  const char* key_obstacle = nullptr;  // null if the kernels read k where it lies
  bool scores = false;                 // false if no query needs any

  HeadSlots slots;
  int tile_keys = 0;
  int padded_features = 0;
  int resident_blocks = 0;  // of the kernel that scores, on the whole card
  int64_t cached_keys = 0;  // so many stay in the L2 cache, in whatever order they are read
  int startup_tiles = 0;    // what starting such a block costs, in tiles of keys

  // The largest slab. Its items are neighbours on the last batch axis.
  int64_t slab_items = 1;
  int64_t slab_queries = 1;
  int64_t slab_keys = 0;  // a whole number of parts
  // With several parts, each part of a row leaves its best as candidates, which are then joined.
  int part_keys = 0;
  int parts = 1;
  int candidate_pitch = 0;

  int64_t heads_offset = 0;
  int64_t weights_offset = 0;
  int64_t ranks_offset = 0;
  int64_t keys_offset = 0;
  int64_t candidate_ranks_offset = 0;
  int64_t candidate_keys_offset = 0;
  int64_t workspace_bytes = 0;
};

Schedule schedule_for(const Problem& problem, const GpuPlan& plan, const Slab& slab);

}  // namespace attentile::selection
