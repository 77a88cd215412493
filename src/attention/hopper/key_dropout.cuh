// Dropout on a tile of 64 keys by 64 queries.
#pragma once

#include <cstdint>

#include "attention/gpu/modifiers.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::hopper {

// A bit for each of a thread's weights, so that they can be drawn before the scores are there.
class KeptWeights {
 public:
  // `rows` is the table of all QueryBlocks' entries.
  ATTENTILE_DEVICE void draw(const Dropout& dropout, const DropoutRow<uint32_t>* rows, int block,
                             int first_key) {
    struct alignas(16) Pair {
      DropoutRow<uint32_t> rows[2];
    };
    const auto* const pairs = reinterpret_cast<const Pair*>(
        rows + int64_t{block} * QueryBlock::kQueries + thread_first_column());
    const int key = first_key + thread_row(0);
    const DropoutKey keys[kThreadRows] = {dropout_key(key), dropout_key(key + 8)};
    bits_ = 0;
    Accumulator<QueryBlock::kQueries>().for_each([&](float&, int r, int column) {
      const Pair pair = pairs[column / 2];
      if (dropout.keeps(pair.rows[column % 2], keys[r])) bits_ |= bit_of(r, column);
    });
  }

  ATTENTILE_DEVICE bool at(int r, int column) const { return (bits_ & bit_of(r, column)) != 0; }

 private:
  static ATTENTILE_DEVICE uint32_t bit_of(int r, int column) {
    return 1U << (column / 8 * 4 + r * 2 + column % 2);
  }

  uint32_t bits_ = 0;
};

}  // namespace attentile::cuda::hopper
