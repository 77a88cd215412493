// The kernels that select keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "select/gpu_tiles.hpp"
#include "select/problem.hpp"

namespace attentile::cuda::select_kernels {

// A problem whose items and queries count from a slab's first. The items lie on one axis, which
// spares the kernels a division for each of the others.
class SlabProblem : private selection::Problem {
 public:
  SlabProblem(const Problem& whole, const selection::Slab& slab)
      : Problem(whole), first_query_(slab.first_query) {
    for (selection::Operand* of : {&q, &weights, &indices, &query_offsets, &key_ranges}) {
      if (!of->layout.present()) continue;
      of->data = static_cast<std::byte*>(of->data) +
                 whole.offset(*of, slab.first_item, slab.first_query) * size_of(of->layout.type);
      of->layout.batch[0] = of->layout.batch[batch.axes - 1];
    }
  }

  using Problem::features, Problem::heads, Problem::scale_exponent, Problem::top_k;
  using Problem::indices, Problem::q, Problem::weights;
  using Problem::needs_scores, Problem::scored, Problem::sign, Problem::type;

  static ATTENTILE_HOST_DEVICE int64_t offset(const selection::Operand& of, int item, int query) {
    return item * of.layout.batch[0] + query * of.layout.row;
  }

  ATTENTILE_HOST_DEVICE Range<int> visible(int item, int query) const {
    return visible_at(offset(query_offsets, item, 0), offset(key_ranges, item, query),
                      first_query_ + query);
  }

 private:
  int64_t first_query_;
};

// What the kernels that fill a slab with scores share.
struct Scoring {
  SlabProblem problem;
  selection::Slab slab;
  selection::HeadSlots slots;
  int padded_features;
  selection::Schedule schedule;
  int group;  // of each query's heads

  // For the portable kernel, both hold the slab's queries, which are padded to whole tiles for each
  // item, in the order of their slots. The heads of a tile are reordered as column_of_slot says.
  void* heads;
  float* weights;

  // The slab's keys, in rows of whole, aligned vectors. The strides count elements.
  void* keys;
  int64_t key_item_stride;
  int64_t key_stride;

  uint32_t* ranks;  // [row of the slab][key of the slab]; see rank_of
  int rank_pitch;   // a whole number of tiles

  ATTENTILE_HOST_DEVICE int tiles() const { return slab.items * slab.tiles(slots); }
  int blocks() const { return schedule.chains(tiles()) * schedule.shares; }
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

  SlabProblem problem;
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
