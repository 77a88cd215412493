// The gradient of a bias that sequences share. Each run of sequences has float32 sums of its own in
// the workspace, in the order of the threads' registers, so that no two threads add to one number.
#pragma once

#include <cstdint>

#include "attention/hopper/short/block.cuh"
#include "base/cuda/ptx/vector_add.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::hopper::short_rows {

struct BiasSums {
  static constexpr int kTileVectors = kTile * kTile / 4;

  float4* data = nullptr;
  int heads = 0;
  int query_tiles = 0;
  int key_tiles = 0;

  BiasSums(const LaunchArguments& args, const ShortPlan& plan) {
    if (!plan.bias_sums_offset) return;
    data = args.scratch<float4>(*plan.bias_sums_offset);
    heads = args.query_heads();
    query_tiles = ceil_div(static_cast<int>(args.problem.queries), kTile);
    key_tiles = plan.key_tiles;
  }

  ATTENTILE_HOST_DEVICE int64_t head_vectors() const {
    return int64_t{query_tiles} * key_tiles * kTileVectors;
  }

  // A vector is two neighbouring keys of a thread's two queries. This gives the first of each.
  struct Corner {
    int query;
    int key;
  };

  ATTENTILE_DEVICE Corner corner_of(int vector) const {
    const int thread = vector % kGroupThreads;
    const int columns = vector / kGroupThreads;  // of eight keys
    const int row_columns = key_tiles * kTile / 8;
    return {columns / row_columns * kTile + thread / kWarpThreads * 16 + thread % kWarpThreads / 4,
            columns % row_columns * 8 + thread % 4 * 2};
  }

  // For a thread that has a query. The first sequence of a run sets the sums.
  template <int kKeys>
  ATTENTILE_DEVICE void add(const Accumulator<kKeys>& terms, int run, bool first, int head,
                            int query, int first_key, int keys) const {
    float4* const own = data + (int64_t{run} * heads + head) * head_vectors() +
                        (query / kTile * key_tiles * kTile + first_key) / 8 * kGroupThreads +
                        query % kTile / kShortSlab * kWarpThreads +
                        fresh_thread_index() % kWarpThreads;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      if (first_key + i * 8 >= keys) break;
      const float* const four = terms.values + 4 * i;
      const float4 vector{four[0], four[1], four[2], four[3]};
      if (first) {
        own[i * kGroupThreads] = vector;
      } else {
        add_to_global(own + i * kGroupThreads, vector);
      }
    }
  }
};

}  // namespace attentile::cuda::hopper::short_rows
