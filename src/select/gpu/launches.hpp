// The kernels that select keys.
#pragma once

#include <cstdint>

#include "select/gpu_tiles.hpp"
#include "select/problem.hpp"

namespace attentile::cuda::select_kernels {

// What the kernels that fill a slab with scores share.
struct Scoring {
  selection::Problem problem;
  selection::Slab slab;
  selection::HeadSlots slots;
  int padded_features;
  int splits;  // how many blocks share the keys of a tile
  int group;   // of each query's heads

  // Both hold the slab's queries, which are padded to whole tiles for each item, in the order of
  // their slots. The heads of a tile are reordered as column_of_slot says.
  void* heads;
  float* weights;

  // The slab's keys, in rows of whole, aligned vectors. The strides count elements.
  void* keys;
  int64_t key_item_stride;
  int64_t key_stride;

  uint32_t* ranks;  // [row of the slab][key of the slab]; see rank_of
  int rank_pitch;   // a whole number of tiles

  ATTENTILE_HOST_DEVICE int tiles() const { return slab.items * slab.tiles(slots); }
};

// Writes the heads and the weights.
void launch_preparation(const Scoring& scoring, void* stream);

void launch_hopper_scoring(const Scoring& scoring, void* stream);
void launch_portable_scoring(const Scoring& scoring, void* stream);

struct Search {
  enum class Step {
    whole,  // from a row of ranks to the result
    parts,  // from each part of such a row to its candidates
    join,   // from a row's candidates to the result
  };

  selection::Problem problem;
  selection::Slab slab;
  Step step;
  const uint32_t* ranks;
  int rank_pitch;
  int part_keys;
  int parts;  // of all slabs together
  // [row of the slab][part][candidate]. A part with too few keys is filled up with ranks of 0.
  uint32_t* candidate_ranks;
  int* candidate_keys;
  int candidate_pitch;

  ATTENTILE_HOST_DEVICE int blocks_of_row() const {
    return step == Step::parts ? ceil_div(slab.keys, part_keys) : 1;
  }
};

void launch_search(const Search& search, void* stream);

}  // namespace attentile::cuda::select_kernels
