// What a block keeps in shared memory about each 64 of its queries.
#pragma once

#include "attention/gpu/modifiers.cuh"
#include "attention/portable/inputs.cuh"

namespace attentile::cuda::portable {

inline constexpr int kFactQueries = QueryBlock::kQueries;

// All that the forward pass needs of a QueryBlock.
struct alignas(16) KeyRuns {
  int32_t key_begin[kFactQueries];
  int32_t key_end[kFactQueries];
};

template <typename Block, bool kTakesModifiers>
struct QueryFacts : Block {
  static constexpr bool kGeneral = kTakesModifiers;
  alignas(8) DropoutRow<uint32_t> dropout[kGeneral ? kFactQueries : 1];
};

// Each of these is for a whole block, with at least a thread for each query.

template <typename Facts, int kCount>
ATTENTILE_DEVICE void draw_dropout_rows(Facts (&facts)[kCount], const Inputs& inputs,
                                        const RowSpan& rows) {
  if constexpr (Facts::kGeneral) {
    if (inputs.modifiers.dropout_seed != nullptr && threadIdx.x < kCount * kFactQueries) {
      facts[threadIdx.x / kFactQueries].dropout[threadIdx.x % kFactQueries] =
          dropout_row(inputs.modifiers, rows.item, rows.head, rows.first + threadIdx.x);
    }
  }
}

template <typename Facts, int kCount>
ATTENTILE_DEVICE void find_key_runs(Facts (&facts)[kCount], const Inputs& inputs,
                                    const RowSpan& rows) {
  const int row = threadIdx.x;
  if (row < kCount * kFactQueries) {
    const Range<int> keys = row < rows.count
                                ? inputs.geometry.keys_of(rows.item, rows.head, rows.first + row)
                                : Range<int>{};
    facts[row / kFactQueries].key_begin[row % kFactQueries] = keys.begin;
    facts[row / kFactQueries].key_end[row % kFactQueries] = keys.end;
  }
  draw_dropout_rows(facts, inputs, rows);
}

// Starts copying the QueryBlocks from `first_block` on, which holds the first row.
template <typename Facts, int kCount>
ATTENTILE_DEVICE void load_query_blocks(Facts (&facts)[kCount], const Inputs& inputs, RowSpan rows,
                                        int first_block) {
  const QueryBlock* const blocks = inputs.blocks + first_block;
  static_assert(sizeof(QueryBlock) / 16 <= kGroupThreads);
  if (threadIdx.x < sizeof(QueryBlock) / 16) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      copy_vector(shared_address(static_cast<QueryBlock*>(facts + i)) + threadIdx.x * 16,
                  reinterpret_cast<const uint4*>(blocks + i) + threadIdx.x);
    }
  }
  rows.first &= -kFactQueries;
  draw_dropout_rows(facts, inputs, rows);
}

}  // namespace attentile::cuda::portable
