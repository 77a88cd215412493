// Brings a tile's heads and weights into shared memory, in the order of their slots.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/split_float.cuh"
#include "select/gpu/score_writer.cuh"
#include "select/gpu/slot_source.cuh"
#include "select/gpu/tf32_parts.cuh"

namespace attentile::cuda::select_kernels {

// One thread looks after each column. The heads lie elsewhere, as `panels` swizzled panels. In
// float32 these hold the high parts, and as many again the low ones.
template <typename Element, int kColumns>
class HeadTile {
 public:
  // For kThreads threads, numbered by `column`, once each is done with the last tile.
  template <int kThreads>
  ATTENTILE_DEVICE void load(const Scoring& scoring, const TileQueries& queries, int column,
                             unsigned char* heads, int panels) {
    const auto meet = [] { named_barrier_sync(kBarrierId, kThreads); };
    const bool works = column < kColumns;
    const int slot = slot_of_column(column % kColumns, kColumns);
    const int query = (slot << scoring.slots.log2_tile_queries) / kColumns;
    const Source source(scoring, queries.item, queries.first + query,
                        slot - query * scoring.slots.count);
    if (column < kColumns / selection::kLeastSlots) tops_[column] = selection::kNoShift;
    meet();
    int shift = 0;
    if (works) {
      copy(source, column, heads, panels);
      shift = source.shift_for(largest_in(column, heads, panels));
      source.raise_top(tops_[query], shift);
      const float factor = source.head_factor(shift);
      if constexpr (kIsSplit<Element>) {
        split(column, heads, panels, factor);
      } else if (factor != 1) {
        multiply(column, heads, panels, factor);
      }
    }
    meet();
    if (works) weights_[slot] = source.weight(tops_[query], shift);
    fence_shared_writes();
    meet();
  }

  ATTENTILE_DEVICE const float* weights() const { return weights_; }

 private:
  using Source = SlotSource<Element>;
  using Pair = std::conditional_t<std::is_same_v<Element, Float16>, __half2, __nv_bfloat162>;
  using PairBits =
      std::conditional_t<std::is_same_v<Element, Float16>, __half2_raw, __nv_bfloat162_raw>;
  static constexpr int kBarrierId = 4;
  static constexpr int kWidth = Source::kWidth;
  static constexpr int kPanelVectors = kPanelRowBytes / 16;

  static ATTENTILE_DEVICE Pair pair_in(uint32_t word) {
    return PairBits{static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)};
  }

  // Neighbouring lanes share a row while they copy it, so that they read whole lines.
  static ATTENTILE_DEVICE void copy(const Source& source, int column, unsigned char* heads,
                                    int panels) {
    if (!__all_sync(kWholeWarp, source.in_vectors())) {
#pragma unroll 1
      for (int vector = 0; vector < panels * kPanelVectors; ++vector) {
        *reinterpret_cast<Vector<Element>*>(heads + swizzled_offset(kColumns, column, vector)) =
            source.read(vector * kWidth);
      }
      return;
    }
#pragma unroll 2
    for (int owner = lane_index() / kPanelVectors; owner < kWarpThreads;
         owner += kWarpThreads / kPanelVectors) {
      const auto* const row = reinterpret_cast<const Element*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(source.row), owner));
      const int features = __shfl_sync(kWholeWarp, source.features, owner);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        const int vector = panel * kPanelVectors + lane_index() % kPanelVectors;
        const int count = clamped(features - vector * kWidth, 0, kWidth);
        copy_prefix(shared_address(heads) +
                        swizzled_offset(kColumns, column - lane_index() + owner, vector),
                    count > 0 ? row + vector * kWidth : row, count * sizeof(Element));
      }
    }
    wait_for_all_copies();
    __syncwarp();
  }

  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_vector(int column, unsigned char* heads, int panels,
                                               Visit visit) {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, heads += kColumns * kPanelRowBytes) {
#pragma unroll
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        visit(*reinterpret_cast<uint4*>(heads + swizzled_offset(kColumns, column, vector)));
      }
    }
  }

  static ATTENTILE_DEVICE float largest_in(int column, unsigned char* heads, int panels) {
    if constexpr (kIsSplit<Element>) {
      float largest = 0;
      for_each_vector(column, heads, panels, [&](uint4 words) {
        for (const uint32_t word : {words.x, words.y, words.z, words.w})
          largest = fmaxf(largest, fabsf(__uint_as_float(word)));
      });
      return largest;
    } else {
      Pair largest{Element(0.0F), Element(0.0F)};
      for_each_vector(column, heads, panels, [&](uint4 words) {
        for (const uint32_t word : {words.x, words.y, words.z, words.w})
          largest = __hmax2(largest, __habs2(pair_in(word)));
      });
      return fmaxf(static_cast<float>(largest.x), static_cast<float>(largest.y));
    }
  }

  static ATTENTILE_DEVICE void multiply(int column, unsigned char* heads, int panels,
                                        float factor) {
    const Pair factors{Element(factor), Element(factor)};
    const auto times = [&](uint32_t word) {
      const PairBits bits = __hmul2(pair_in(word), factors);
      return bits.x | uint32_t{bits.y} << 16;
    };
    for_each_vector(column, heads, panels, [&](uint4& stored) {
      const uint4 words = stored;
      stored = {times(words.x), times(words.y), times(words.z), times(words.w)};
    });
  }

  static ATTENTILE_DEVICE void split(int column, unsigned char* heads, int panels, float factor) {
    const auto times = [&](uint32_t word) {
      return __float_as_uint(__uint_as_float(word) * factor);
    };
    for_each_vector(column, heads, panels, [&](uint4& stored) {
      const uint4 words = stored;
      Tf32Parts parts{{times(words.x), times(words.y), times(words.z), times(words.w)}, {}};
      parts.split_high();
      stored = {parts.high[0], parts.high[1], parts.high[2], parts.high[3]};
      (&stored)[panels * kColumns * kPanelVectors] = {parts.low[0], parts.low[1], parts.low[2],
                                                      parts.low[3]};
    });
  }

  alignas(16) float weights_[kColumns];
  int tops_[kColumns / selection::kLeastSlots];
};

}  // namespace attentile::cuda::select_kernels
