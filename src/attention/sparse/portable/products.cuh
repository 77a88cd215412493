// One warp's products over its slice of the features: 16 kept rows with 16 passing ones, and
// weights with those passing rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/sparse/portable_plan.hpp"
#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::listed::portable {

inline constexpr int kRows = GatherBlock::kRows;
inline constexpr int kSlicePanels = GatherBlock::kSlicePanels;
inline constexpr int kSliceBytes = kSlicePanels * kPanelRowBytes;
inline constexpr int kPanelBytes = GatherBlock::kPanelBytes;

template <typename Element>
inline constexpr bool kIsFloat32 = std::is_same_v<Element, float>;
template <typename Element>
inline constexpr int kSliceFeatures = kSliceBytes / sizeof(Element);

using Scores = Accumulator<kRows>;
template <typename Element>
using SliceSums = Accumulator<kSliceFeatures<Element>>;

template <typename T>
ATTENTILE_DEVICE T* in_shared(int offset) {
  return reinterpret_cast<T*>(&dynamic_shared_memory<char>() + offset);
}

// A warp's panels of a step's rows, swizzled in shared memory. It may have none.
struct PassingSlice {
  int offset;
  int panels;
};

// float32 as a rounded TF32 number and what that leaves. The rest is scaled up, or the tensor cores
// would drop the bits that it has below the smallest normal number.
template <int kCount>
struct Tf32Parts {
  static constexpr float kRestGain = 0x1p11F;
  uint32_t high[kCount];
  uint32_t rest[kCount];

  ATTENTILE_DEVICE explicit Tf32Parts(const uint32_t* words) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = (words[i] + 0x1000) & 0xffffe000U;
      rest[i] = __float_as_uint((__uint_as_float(words[i]) - __uint_as_float(high[i])) * kRestGain);
    }
  }
};

// The three products that give float32's accuracy. kSwapped orders them so that b x a would round
// the same way.
template <bool kSwapped>
ATTENTILE_DEVICE void multiply_parts(float* large, float* small, const Tf32Parts<4>& a,
                                     const Tf32Parts<2>& b) {
  multiply_add_tf32(small, kSwapped ? a.high : a.rest, kSwapped ? b.rest : b.high);
  multiply_add_tf32(large, a.high, b.high);
  multiply_add_tf32(small, kSwapped ? a.rest : a.high, kSwapped ? b.high : b.rest);
}

inline constexpr float kRestUnit = 1 / Tf32Parts<1>::kRestGain;

// A slab's slice in registers. A sum may take its terms in any order, so each of a row's four
// threads takes two whole vectors of a panel, of the kept rows and of the passing ones alike.
template <typename Element>
class KeptSlice {
 public:
  // This thread's r-th row, of which `bytes` are left from `row` on. The rest become zeros.
  ATTENTILE_DEVICE void load(int r, const char* row, int bytes) {
#pragma unroll
    for (int i = 0; i < 2 * kSlicePanels; ++i) {
      const int byte = i / 2 * kPanelRowBytes + (thread_first_column() + i % 2) * 16;
      const uint4 vector = byte < bytes ? *reinterpret_cast<const uint4*>(row + byte) : uint4{};
      words_[i][r] = vector.x;
      words_[i][r + 2] = vector.y;
      words_[i][r + 4] = vector.z;
      words_[i][r + 6] = vector.w;
    }
  }

  template <bool kSwapped = false>
  ATTENTILE_DEVICE Scores times(PassingSlice passing) {
    const int first =
        passing.offset + swizzled_offset(kRows, lane_index() / 4, thread_first_column());
    Scores scores{};
#pragma unroll
    for (int panel = 0; panel < kSlicePanels; ++panel) {
      if (panel >= passing.panels) break;
      // The tensor cores truncate their sums, so float32 starts afresh in each panel.
      Scores large{};
      Scores small{};
#pragma unroll
      for (int vector = 0; vector < 2; ++vector) {
        const auto* const rows =
            in_shared<const uint4>((first ^ vector * 16) + panel * kPanelBytes);
        const uint4 upper = rows[0];
        const uint4 lower = rows[8 * kPanelRowBytes / 16];
        const uint32_t right[2][4] = {{upper.x, upper.y, lower.x, lower.y},
                                      {upper.z, upper.w, lower.z, lower.w}};
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t* const left = words_[2 * panel + vector] + 4 * step;
          if constexpr (kIsFloat32<Element>) {
            // Or their parts would be made once, and take twice the registers.
#pragma unroll
            for (int i = 0; i < 4; ++i) pin(left[i]);
            const Tf32Parts<4> parts(left);
            multiply_parts<kSwapped>(large.values, small.values, parts, Tf32Parts<2>(right[step]));
            multiply_parts<kSwapped>(large.values + 4, small.values + 4, parts,
                                     Tf32Parts<2>(right[step] + 2));
          } else {
            multiply_add<Element>(scores.values, left, right[step]);
            multiply_add<Element>(scores.values + 4, left, right[step] + 2);
          }
        }
      }
      if constexpr (kIsFloat32<Element>) {
        scores.for_each([&](float& score, int r, int column) {
          score += fmaf(small.at(r, column), kRestUnit, large.at(r, column));
        });
      }
    }
    return scores;
  }

 private:
  uint32_t words_[2 * kSlicePanels][8];
};

// sums += weights x passing.
template <typename Element>
requires(!kIsFloat32<Element>) ATTENTILE_DEVICE
    void add_rows(SliceSums<Element>& sums, const Scores& weights, PassingSlice passing) {
  Fragments<Element, kRows> left;
  left.round_from(weights);
  const uint32_t first = shared_address(in_shared<char>(0)) + passing.offset +
                         swizzled_offset(kRows, lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int panel = 0; panel < kSlicePanels; ++panel) {
    if (panel >= passing.panels) break;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t right[4];
      load_transposed_matrices(right, (first ^ step * 32) + panel * kPanelBytes);
      float* const values = sums.values + (4 * panel + step) * 8;
      multiply_add<Element>(values, left.words, right);
      multiply_add<Element>(values + 4, left.words, right + 2);
    }
  }
}

// A thread's two terms of each eight are the rows that it already has the weights of.
template <typename Element>
requires kIsFloat32<Element> ATTENTILE_DEVICE void add_rows(SliceSums<Element>& sums,
                                                            const Scores& weights,
                                                            PassingSlice passing) {
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = __float_as_uint(weights.at(i % 2, i / 4 * 8 + i / 2 % 2));
  const Tf32Parts<4> left[2] = {Tf32Parts<4>(words), Tf32Parts<4>(words + 4)};
  const int first = passing.offset + lane_index() / 4 % 4 * 4 +
                    swizzled_offset(kRows, thread_first_column(), lane_index() / 16);
#pragma unroll
  for (int panel = 0; panel < kSlicePanels; ++panel) {
    if (panel >= passing.panels) break;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      float large[4] = {};
      float small[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int rows = panel * kPanelBytes + half * 8 * kPanelRowBytes;
        const uint32_t right[2] = {
            *in_shared<const uint32_t>((first ^ step * 32) + rows),
            *in_shared<const uint32_t>((first ^ (step * 32 + 16)) + rows + kPanelRowBytes)};
        multiply_parts<false>(large, small, left[half], Tf32Parts<2>(right));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.values[(4 * panel + step) * 4 + i] += fmaf(small[i], kRestUnit, large[i]);
    }
  }
}

}  // namespace attentile::cuda::listed::portable
