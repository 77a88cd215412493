// Dropout on a tile of 64 by 64 weights, for kernels that have time to spare while products run.
#pragma once

#include <cstdint>

#include "attention/gpu/modifiers.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::hopper {

// The random state of this thread's two queries. Without dropout it is unused.
struct QueryDropout {
  DropoutRow<uint32_t> rows[kThreadRows] = {};

  QueryDropout() = default;
  ATTENTILE_DEVICE QueryDropout(const ScoreModifiers& modifiers, const RowSpan& queries) {
    if (modifiers.dropout_seed == nullptr) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      rows[r] = dropout_row(modifiers, queries.item, queries.head, queries.first + thread_row(r));
  }
};

// A bit for each of a thread's weights, so that they can be drawn before the scores are there.
class KeptWeights {
 public:
  using Tile = Accumulator<QueryBlock::kQueries>;

  // For a tile whose rows are queries.
  ATTENTILE_DEVICE void draw(const Dropout& dropout, const QueryDropout& queries, int first_key) {
    const int key = first_key + thread_first_column();
    fill([&](int r, int column) {
      return dropout.keeps(queries.rows[r], dropout_key(key + column));
    });
  }

  // For a tile whose rows are keys. `table` has the entries of all QueryBlocks.
  ATTENTILE_DEVICE void draw(const Dropout& dropout, const DropoutRow<uint32_t>* table, int block,
                             int first_key) {
    struct alignas(16) Pair {
      DropoutRow<uint32_t> rows[2];
    };
    const auto* const pairs = reinterpret_cast<const Pair*>(
        table + int64_t{block} * QueryBlock::kQueries + thread_first_column());
    const int key = first_key + thread_row(0);
    const DropoutKey keys[kThreadRows] = {dropout_key(key), dropout_key(key + 8)};
    fill([&](int r, int column) {
      const Pair pair = pairs[column / 2];
      return dropout.keeps(pair.rows[column % 2], keys[r]);
    });
  }

  ATTENTILE_DEVICE bool at(int r, int column) const { return (bits_ & bit_of(r, column)) != 0; }

  // Multiplies the kept entries by `gain`, and the others by zero.
  ATTENTILE_DEVICE void apply(Tile& tile, float gain) const {
    tile.for_each([&](float& value, int r, int column) { value *= at(r, column) ? gain : 0; });
  }

 private:
  static ATTENTILE_DEVICE uint32_t bit_of(int r, int column) {
    return 1U << (column / 8 * 4 + r * 2 + column % 2);
  }

  template <typename Keeps>
  ATTENTILE_DEVICE void fill(Keeps keeps) {
    bits_ = 0;
    Tile().for_each([&](float&, int r, int column) {
      if (keeps(r, column)) bits_ |= bit_of(r, column);
    });
    pin(bits_);  // or the work would sink to where the bits are used
  }

  uint32_t bits_ = 0;
};

}  // namespace attentile::cuda::hopper
