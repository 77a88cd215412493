// Matrix products of bfloat16, whose neighbouring terms share 32 bits. For the AVX-512 build alone.
// The instructions are spelled out because that build must also run without them. They read a
// denormal as zero, flush denormal sums, and raise no flag.
#pragma once

#include <cstdint>

#include "base/cpu/simd/amx.hpp"
#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

using PairVector = VectorBits<float>;

// The pairs of a matrix. A pair holds two steps of a product's depth.
struct PairMatrix {
  const uint32_t* data;
  int64_t row_step;
  int64_t column_step = 1;
};

// The bfloat16 values nearest to the lanes of `first`, and then to those of `second`.
ATTENTILE_INLINE PairVector round_to_pairs(Vector<float> first, Vector<float> second) {
  PairVector pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

ATTENTILE_INLINE Vector<float> add_pairs(PairVector left, PairVector right, Vector<float> sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}

// [rows, depth] x [depth, kVectors vectors] by AVX512-BF16, from `row` on. Calls finish(row,
// vector, sum).
template <int kVectors, int kRows = 8, typename Finish>
ATTENTILE_INLINE void multiply_pairs_in_vectors(PairMatrix left, PairMatrix right, int64_t rows,
                                                int64_t depth, const Finish& finish,
                                                int64_t row = 0) {
  for (; row + kRows <= rows; row += kRows) {
    Vector<float> sums[kRows][kVectors] = {};
    const uint32_t* elements = left.data + row * left.row_step;
    const uint32_t* vectors = right.data;
    _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; ++step) {
      ATTENTILE_UNROLL
      for (int index = 0; index < kRows; ++index) {
        const PairVector element = PairVector{} + elements[index * left.row_step];
        ATTENTILE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[index][vector] =
              add_pairs(element, load(vectors + vector * kLanes<float>), sums[index][vector]);
        }
      }
      elements += left.column_step;
      vectors += right.row_step;
    }
    ATTENTILE_UNROLL
    for (int index = 0; index < kRows; ++index) {
      ATTENTILE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        finish(row + index, vector, sums[index][vector]);
      }
    }
  }
  if constexpr (kRows > 1) {
    multiply_pairs_in_vectors<kVectors, kRows / 2>(left, right, rows, depth, finish, row);
  }
}

// Writes kTiles x kVectors tiles of sums, as one matrix without padding.
template <int kTiles, int kVectors>
ATTENTILE_INLINE void multiply_tiles(PairMatrix left, PairMatrix right, int64_t depth,
                                     float* sums) {
  constexpr int64_t kPitch = kVectors * amx::kSide;
  const int64_t left_pitch = larger(left.row_step, left.column_step);
  amx::zero<0>();
  if constexpr (kVectors == 2) amx::zero<1>();
  if constexpr (kTiles == 2) amx::zero<2>();
  if constexpr (kTiles == 2 && kVectors == 2) amx::zero<3>();
  for (int64_t step = 0; step < depth; step += amx::kSide) {
    const uint32_t* const lefts = left.data + step * left.column_step;
    const uint32_t* const rights = right.data + step * right.row_step;
    amx::load<4>(lefts, left_pitch);
    amx::load<6>(rights, right.row_step);
    amx::add_product<0, 4, 6>();
    if constexpr (kVectors == 2) {
      amx::load<7>(rights + amx::kSide, right.row_step);
      amx::add_product<1, 4, 7>();
    }
    if constexpr (kTiles == 2) {
      amx::load<5>(lefts + amx::kSide * left.row_step, left_pitch);
      amx::add_product<2, 5, 6>();
      if constexpr (kVectors == 2) amx::add_product<3, 5, 7>();
    }
  }
  amx::store<0>(sums, kPitch);
  if constexpr (kVectors == 2) amx::store<1>(sums + amx::kSide, kPitch);
  if constexpr (kTiles == 2) amx::store<2>(sums + amx::kSide * kPitch, kPitch);
  if constexpr (kTiles == 2 && kVectors == 2)
    amx::store<3>(sums + amx::kSide * (kPitch + 1), kPitch);
}

// As multiply_pairs_in_vectors, by AMX. The depth is a multiple of 16, and `left` is read in
// squares of 16 x 16. If its row_step is 1, each square must have been transposed where it lies.
template <int kVectors, typename Finish>
ATTENTILE_INLINE void multiply_pairs_in_tiles(PairMatrix left, PairMatrix right, int64_t rows,
                                              int64_t depth, const Finish& finish) {
  constexpr int64_t kRows = 2 * amx::kSide;
  alignas(kCacheLineBytes) float sums[kRows * kVectors * amx::kSide];
  for (int64_t row = 0; row < rows; row += kRows) {
    const PairMatrix some{left.data + row * left.row_step, left.row_step, left.column_step};
    if (rows - row > amx::kSide) {
      multiply_tiles<2, kVectors>(some, right, depth, sums);
    } else {
      multiply_tiles<1, kVectors>(some, right, depth, sums);
    }
    for (int64_t index = 0; index < smaller(kRows, rows - row); ++index) {
      ATTENTILE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        finish(row + index, vector, load(sums + (index * kVectors + vector) * amx::kSide));
      }
    }
  }
}

// target = [rows, depth] x [depth, two vectors] with the same bits, for whole tiles of rows and a
// depth of 16 or 32. `right` then stays in the registers, which halves the loads.
inline void multiply_shallow_pairs_in_tiles(PairMatrix left, PairMatrix right, int64_t rows,
                                            int64_t depth, float* target, int64_t pitch) {
  const bool deeper = depth > amx::kSide;
  amx::load<4>(right.data, right.row_step);
  amx::load<5>(right.data + amx::kSide, right.row_step);
  if (deeper) {
    amx::load<6>(right.data + amx::kSide * right.row_step, right.row_step);
    amx::load<7>(right.data + amx::kSide * right.row_step + amx::kSide, right.row_step);
  }
  for (int64_t row = 0; row < rows; row += amx::kSide) {
    amx::zero<0>();
    amx::zero<1>();
    amx::load<2>(left.data + row * left.row_step, left.row_step);
    amx::add_product<0, 2, 4>();
    amx::add_product<1, 2, 5>();
    if (deeper) {
      amx::load<3>(left.data + row * left.row_step + amx::kSide, left.row_step);
      amx::add_product<0, 3, 6>();
      amx::add_product<1, 3, 7>();
    }
    amx::store<0>(target + row * pitch, pitch);
    amx::store<1>(target + row * pitch + amx::kSide, pitch);
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
