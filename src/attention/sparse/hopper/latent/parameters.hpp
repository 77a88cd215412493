// A call of attention to listed keys as the latent kernels see it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "attention/hopper/latent/parameters.hpp"
#include "attention/sparse/gpu/key_terms.hpp"
#include "attention/sparse/latent_plan.hpp"

namespace attentile::cuda::hopper::latent {

// One query, and a group of heads that share their keys and their list.
struct ListOwner {
  int item;
  int group;
  int query;
  int first_head;
  int key_head;
  int value_head;
};

// What says which keys each ListOwner sees.
struct ListedKeys {
  listed::Lists lists;
  int64_t first_entry = 0;  // that `lists` holds, if it has only some of them
  Geometry geometry;
  Strided<const uint8_t> mask;
  RowSource k;
  RowSource v;
  Divisor queries;
  Divisor groups;
  Divisor key_head_groups;
  Divisor value_head_groups;
  int group_heads;

  ATTENTILE_HOST_DEVICE ListOwner owner(int item, int group, int query) const {
    return {item,
            group,
            query,
            group * group_heads,
            key_head_groups.divide(group).quotient,
            value_head_groups.divide(group).quotient};
  }

  // Neighbouring queries are neighbours in this order, as they tend to list the same keys.
  ATTENTILE_HOST_DEVICE ListOwner owner(int number) const {
    const auto [matrix, query] = queries.divide(number);
    const auto [item, group] = groups.divide(matrix);
    return owner(item, group, query);
  }
};

// It stands in for Parameters.
struct ListedForward {
  static constexpr bool kListed = true;
  static constexpr bool float8 = false;
  static constexpr bool batch_invariant = false;

  ListedForwardPlan plan;
  Divisor team_blocks;
  Divisor list_tasks;
  Divisor group_heads;
  int value_features;
  bool modified;

  RowSource q;
  RowSource k;
  ListedKeys keys;
  ScoreModifiers modifiers;

  Numbers out;
  RowStatistics statistics;
  Alarm alarm;

  std::byte* reports;
  float* partials;
};

// Some lists of one chunk.
struct ListedBackward {
  // A tile of 64 heads by 64 keys for each list of the chunk, each Parked of each block of rows,
  // and each tile of the list.
  CUtensorMap parked;
  enum Parked : int { kGradScores, kWeights, kParkedKinds };

  ListedBackwardPlan plan;
  int first_of_chunk;
  Range<int> lists;  // of this launch

  RowSource q;
  RowSource grad_out;
  ListedKeys keys;
  ScoreModifiers modifiers;
  const QueryBlock* query_blocks;
  BlockNumbering numbering;

  ResultRows grad_q;
  listed::KeySums sums;
  listed::KeyTerms terms;  // if present, the terms go here and not to the sums
};

struct ListSorting {
  ListedKeys keys;
  int key_count;
  Range<int> lists;
  int32_t* sorted;  // a row of positions for each of those
  Alarm alarm;
};

void launch_sorting(const ListSorting& job, void* stream);
void launch_forward(const ListedForward& call, void* stream);
void launch_query_gradient(const ListedBackward& call, ElementType type, void* stream);
void launch_key_gradients(const ListedBackward& call, ElementType type, void* stream);

}  // namespace attentile::cuda::hopper::latent
