// One step of a warpgroup. The left factor passes through registers, where it is mapped, cut to its
// triangle and split with no write to shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/wgmma.cuh"
#include "base/cuda/tile/feature_maps.cuh"
#include "products/hopper/block.cuh"

namespace attentile::cuda::products_kernels {

// A warp's 16 rows of a step, in four slices of 32 bytes: one product of the tensor cores each.
template <typename Element>
struct LeftFragments {
  static constexpr int kSlices = 4;
  static constexpr int kTerms = products::terms_in_step(sizeof(Element));
  static constexpr bool kFloat32 = std::is_same_v<Element, float>;

  uint32_t words[4 * kSlices];

  // Zeroes all but the step's first `terms`, and those with lowest <= term - row <= highest.
  ATTENTILE_DEVICE void cut(int terms, int lowest, int highest) {
    constexpr int kInWord = 4 / sizeof(Element);
    const int lane = fresh_thread_index() % kWarpThreads;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = lane / 4 + r * 8;
      const int begin = row + lowest - lane % 4 * kInWord;
      const int end = smaller(row + highest + 1, terms) - lane % 4 * kInWord;
      const auto kept = [&](int term, uint32_t bits) {
        return term >= begin && term < end ? bits : 0;
      };
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        const int term = i * 4 * kInWord;
        words[2 * i + r] &=
            kFloat32 ? kept(term, ~0U) : kept(term, 0xffffU) | kept(term + 1, 0xffff0000U);
      }
    }
  }

  ATTENTILE_DEVICE void pin_all() {
#pragma unroll
    for (uint32_t& word : words) pin(word);
  }
};

// Reads a warp's rows of a band in either order, and applies ReLU if that is the map. Both are
// data, so that the steps need no branch for them.
template <typename Element>
class LeftReader {
 public:
  using Left = LeftFragments<Element>;

  ATTENTILE_DEVICE LeftReader(const HopperParameters& parameters, int first_row)
      : transposed_(parameters.left.transposed),
        floor_(
            unhoisted(word_of<Element>(parameters.left.map == FeatureMap::relu ? 0 : -kInfinity))) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Left::kSlices; ++i) {
      // ldmatrix moves words as they are, so rows of float32 pass for rows of twice as many halves.
      int offset = swizzled_offset(0, first_row + lane % 16, 2 * i + lane / 16);
      if (transposed_ && Left::kFloat32) {
        // It cannot transpose those. These are the places of the first slice's words.
        const int row = first_row + lane / 4 + i % 2 * 8;
        offset = swizzled_offset(Left::kTerms, lane % 4 + i / 2 * 4, row / 4) + row % 4 * 4;
      } else if (transposed_) {
        offset =
            swizzled_offset(0, 16 * i + lane % 8 + lane / 16 * 8, first_row / 8 + lane / 8 % 2);
      }
      offsets_[i] = unhoisted(static_cast<uint32_t>(offset));
    }
  }

  ATTENTILE_DEVICE Left read(const Band& band) const {
    Left left;
    const uint32_t address = shared_address(band.bytes);
    uint32_t places[Left::kSlices];
#pragma unroll
    for (int i = 0; i < Left::kSlices; ++i) places[i] = address + offsets_[i];
    if (!transposed_) {
#pragma unroll
      for (int i = 0; i < Left::kSlices; ++i) load_matrices(left.words + 4 * i, places[i]);
    } else if constexpr (Left::kFloat32) {
#pragma unroll
      for (int i = 0; i < 4 * Left::kSlices; ++i) {
        const unsigned char* const word = band.bytes + offsets_[i % 4] + i / 4 * 8 * kPanelRowBytes;
        left.words[i] = *reinterpret_cast<const uint32_t*>(word);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Left::kSlices; ++i)
        load_transposed_matrices(left.words + 4 * i, places[i]);
    }
#pragma unroll
    for (uint32_t& word : left.words) word = raised_to<Element>(word, floor_);
    return left;
  }

 private:
  bool transposed_;
  uint32_t floor_;
  uint32_t offsets_[Left::kSlices];
};

template <bool kRightTransposed, typename Element, int kColumns>
ATTENTILE_DEVICE void add_step(Accumulator<kColumns>& sums, LeftFragments<Element>& left,
                               const Band* right, bool accumulate) {
  const SharedOperand<kBandSize, kPanelColumns, kRightTransposed> operand{shared_address(right)};
  sums.pin_all();
  left.pin_all();
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < left.kSlices; ++slice) {
    Wgmma<kColumns>::template from_registers<Element, kRightTransposed>(
        sums.values, left.words + 4 * slice, operand.descriptor(slice), accumulate || slice > 0);
  }
  wgmma_commit();
  sums.finish();
}

// Sets the sums to the product of the steps' first kSlices.
template <bool kRightTransposed, int kSlices, typename Element, int kColumns>
ATTENTILE_DEVICE void multiply_two_steps(Accumulator<kColumns>& sums,
                                         LeftFragments<Element> (&left)[2],
                                         const Band* const (&right)[2]) {
  constexpr int kInStep = LeftFragments<Element>::kSlices;
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    const SharedOperand<kBandSize, kPanelColumns, kRightTransposed> operand{
        shared_address(right[i / kInStep])};
    Wgmma<kColumns>::template from_registers<Element, kRightTransposed>(
        sums.values, left[i / kInStep].words + 4 * (i % kInStep), operand.descriptor(i % kInStep),
        i > 0);
  }
  wgmma_commit();
  sums.finish();
}

// The tensor cores truncate their sums, so a step starts from zero, smallest products first, and
// ordinary arithmetic adds it to the total, always.
template <bool kRightTransposed>
ATTENTILE_DEVICE void add_step(Accumulator<kBandSize>& sums, LeftFragments<float>& high,
                               const Band* right, bool /*accumulate*/) {
  static_assert(!kRightTransposed);
  using Operand = SharedOperand<kBandSize, kPanelColumns, false>;
  LeftFragments<float> low;
#pragma unroll
  for (int i = 0; i < 4 * high.kSlices; ++i) low.words[i] = tf32_low_part(high.words[i]);
  Accumulator<kBandSize> step;
  high.pin_all();
  low.pin_all();
  wgmma_fence();
#pragma unroll
  for (int product = 0; product < 3; ++product) {
    const Operand operand{shared_address(right + (product == 0 ? 1 : 0))};
#pragma unroll
    for (int slice = 0; slice < high.kSlices; ++slice) {
      wgmma_tf32(step.values, (product == 1 ? low : high).words + 4 * slice,
                 operand.descriptor(slice), product + slice > 0);
    }
  }
  wgmma_commit();
  step.finish();
#pragma unroll
  for (int i = 0; i < step.kValues; ++i) sums.values[i] += step.values[i];
}

}  // namespace attentile::cuda::products_kernels
