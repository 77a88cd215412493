// Matrices of 64 x 64 as sums of bfloat16 pieces: one for bfloat16, two for float16 and three for
// float32. A product takes those pairs of pieces that matter to the type's precision.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "linear/tiles.hpp"

namespace attentile::cuda::linear_kernels {

inline constexpr int kSide = kPanelColumns;

template <typename Element>
inline constexpr ElementType kTypeOf = std::is_same_v<Element, float>     ? ElementType::float32
                                       : std::is_same_v<Element, Float16> ? ElementType::float16
                                                                          : ElementType::bfloat16;

using Square = Accumulator<kSide>;

ATTENTILE_DEVICE int group_thread() { return threadIdx.x % kGroupThreads; }

// Rounds a pair to bfloat16, and leaves in it what the rounding missed.
ATTENTILE_DEVICE uint32_t take_piece(float& first, float& second) {
  const uint32_t word = pack_pair<BFloat16>(first, second);
  const float2 taken = unpack_pair<BFloat16>(word);
  first -= taken.x;
  second -= taken.y;
  return word;
}

// Of a vector with one element for each column: this thread's two in the n-th eight.
ATTENTILE_DEVICE float2 column_pair(const float* vector, int n) {
  return *reinterpret_cast<const float2*>(vector + n * 8 + thread_first_column());
}

template <int kPieces>
struct SplitPanel {
  SharedTile<kSide, kSide> pieces[kPieces];
};

// The address that a lane gives ldmatrix for the square of 16 x 16 at (row, column). Its quarters
// arrive top left first, and then either the one below or the one beside.
template <bool kDownFirst>
ATTENTILE_DEVICE uint32_t quarter_address(const SharedTile<kSide, kSide>& tile, int row,
                                          int column) {
  const int second = lane_index() / 8 % 2;
  const int third = lane_index() / 16;
  const int offset = swizzled_offset(kSide, lane_index() % 8 + (kDownFirst ? second : third) * 8,
                                     kDownFirst ? third : second);
  return tile.address() + row * kPanelRowBytes + (offset ^ column * 2);
}

// The left operand of a product, in a warpgroup's registers.
template <int kPieces>
struct SplitFragments {
  static constexpr int kWords = kSide / 4;
  Fragments<BFloat16, kSide> pieces[kPieces];

  ATTENTILE_DEVICE void load(const SplitPanel<kPieces>& panel) {
    for_each_step([&](uint32_t* four, int piece, int warp_row, int depth) {
      load_matrices(four, quarter_address<true>(panel.pieces[piece], warp_row, depth));
    });
  }

  ATTENTILE_DEVICE void load_transposed(const SplitPanel<kPieces>& panel) {
    for_each_step([&](uint32_t* four, int piece, int warp_row, int depth) {
      load_transposed_matrices(four, quarter_address<false>(panel.pieces[piece], depth, warp_row));
    });
  }

  ATTENTILE_DEVICE void split(const Square& source) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) set(i, source.values[2 * i], source.values[2 * i + 1]);
  }

  ATTENTILE_DEVICE void store(SplitPanel<kPieces>& panel) const {
    const int first = swizzled_offset(kSide, thread_row(0), 0) + thread_first_column() * 2;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int offset = (first ^ i / 2 * 16) + i % 2 * 8 * kPanelRowBytes;
        *reinterpret_cast<uint32_t*>(panel.pieces[piece].panels[0] + offset) =
            pieces[piece].words[i];
      }
    }
  }

  // Hopper and later.
  ATTENTILE_DEVICE void store_transposed(SplitPanel<kPieces>& panel) {
    for_each_step([&](uint32_t* four, int piece, int warp_row, int depth) {
      store_transposed_matrices(quarter_address<false>(panel.pieces[piece], depth, warp_row), four);
    });
  }

  ATTENTILE_DEVICE void scale_columns(const float* factors) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float2 value = get(i);
      const float2 factor = column_pair(factors, i / 2);
      set(i, value.x * factor.x, value.y * factor.y);
    }
  }

  // Adds this thread's share of the matrix times a vector. row_total() completes it.
  ATTENTILE_DEVICE void add_times(const float* vector, float (&sums)[kThreadRows]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float2 value = get(i);
      const float2 factor = column_pair(vector, i / 2);
      sums[i % 2] = fmaf(value.y, factor.y, fmaf(value.x, factor.x, sums[i % 2]));
    }
  }

  // The pair that a Square holds at 2 i.
  ATTENTILE_DEVICE float2 get(int i) const {
    float2 sum = unpack_pair<BFloat16>(pieces[0].words[i]);
#pragma unroll
    for (int piece = 1; piece < kPieces; ++piece) {
      const float2 more = unpack_pair<BFloat16>(pieces[piece].words[i]);
      sum = {sum.x + more.x, sum.y + more.y};
    }
    return sum;
  }

 private:
  ATTENTILE_DEVICE void set(int i, float first, float second) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      pieces[piece].words[i] = take_piece(first, second);
  }

  template <typename Visit>
  ATTENTILE_DEVICE void for_each_step(Visit visit) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int step = 0; step < kSide / 16; ++step) {
        visit(pieces[piece].words + 4 * step, piece, group_thread() / kWarpThreads * 16, step * 16);
      }
    }
  }
};

// Which side of the right operand a product runs over: a b, or a b^T.
enum class Over { rows, columns };

// Calls visit(right piece, step of 16, first left piece, end of the left pieces), the largest term
// last: the tensor cores round towards zero, so every step taken while the sum is large adds to a
// bias. For the same reason a product is only 64 deep, and products are summed outside them.
template <int kPieces, typename Visit>
ATTENTILE_DEVICE void for_each_term(Visit visit) {
  const auto take = [&](int right, int first_left, int end_left) {
#pragma unroll
    for (int step = 0; step < kSide / 16; ++step) visit(right, step, first_left, end_left);
  };
#pragma unroll
  for (int right = kPieces - 1; right > 0; --right) take(right, 0, kPieces - right);
  if constexpr (kPieces > 1) take(0, 1, kPieces);
  take(0, 0, 1);
}

ATTENTILE_DEVICE void add(Square& sum, const Square& term) {
#pragma unroll
  for (int i = 0; i < Square::kValues; ++i) sum.values[i] += term.values[i];
}

}  // namespace attentile::cuda::linear_kernels
