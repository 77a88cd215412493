// What packed sequences need in the workspace, on either kind of device. All offsets are into it.
// See docs/internals/softmax-attention.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/packed/tile_map.hpp"
#include "attention/problem.hpp"

namespace attentile {

// The CPU runs one dense problem, in which each row is given what belongs to its sequence. Its
// kernels ignore every hidden key, whatever that holds, so their tiles may span sequences.
struct PackedRowsPlan {
  AttentionProblem dense;
  int64_t key_ranges = 0;
  int64_t query_offsets = 0;  // this and the next two only for ALiBi
  int64_t slopes = 0;
  int64_t slope_gradients = 0;
  int64_t bytes = 0;
};

PackedRowsPlan plan_packed_rows(const AttentionProblem& problem);

struct TileMapPlan {
  struct Side {
    int tile_rows = 1;
    int tiles = 0;
    int64_t owners = 0;
  };

  int64_t sequences = 0;
  Side queries;
  Side keys;
  int64_t bytes = 0;

  varlen::PackedTileMap bind(std::byte* workspace) const;
};

TileMapPlan plan_tile_map(const AttentionProblem& problem, int query_tile_rows, int key_tile_rows);

}  // namespace attentile
