// A bitonic sort in a warp's registers, in the form whose comparisons all point the same way.
#pragma once

#include "csr/gpu/threads.cuh"

namespace attentile::cuda::csr_kernels {

// Each lane holds kCount neighbours of the sorted order, so most comparisons need no shuffle.
template <typename Key, int kCount>
class WarpSort {
 public:
  // Sorts up to 32 * kCount keys in shared memory, and fills the rest with the largest key.
  ATTENTILE_DEVICE void sort(Key* keys, int count) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = i * kWarpThreads + lane_index();
      own_[i] = index < count ? keys[index] : ~Key{0};
    }
#pragma unroll
    for (int half = 1; half < kCount; half *= 2) {
      compare_within_lane(2 * half - 1);
      merge_within_lane(half / 2);
    }
#pragma unroll kLaneUnrolling
    for (int half = 1; half < kWarpThreads; half *= 2) {
      compare_across_lanes(2 * half - 1, half, kCount - 1);
#pragma unroll kLaneUnrolling
      for (int distance = half / 2; distance > 0; distance /= 2) {
        compare_across_lanes(distance, distance, 0);
      }
      merge_within_lane(kCount / 2);
    }
    store(keys);
  }

  // The last steps of a longer sort: all 32 * kCount keys exist, and form a bitonic sequence.
  ATTENTILE_DEVICE void merge(Key* keys) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) own_[i] = keys[lane_index() * kCount + i];
#pragma unroll kLaneUnrolling
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
      compare_across_lanes(distance, distance, 0);
    }
    merge_within_lane(kCount / 2);
    store(keys);
  }

 private:
  // With many keys a step hides its loop, and unrolled ones would crowd the instruction cache.
  static constexpr int kLaneUnrolling = kCount * sizeof(Key) >= 32 ? 1 : 5;

  ATTENTILE_DEVICE void store(Key* keys) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[lane_index() * kCount + i] = own_[i];
    __syncwarp();
  }

  // A key meets the one whose place differs from its own in the bits of `flipped`.
  ATTENTILE_DEVICE void compare_within_lane(int flipped) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i ^ flipped) < i) continue;
      const Key low = smaller(own_[i], own_[i ^ flipped]);
      own_[i ^ flipped] = larger(own_[i], own_[i ^ flipped]);
      own_[i] = low;
    }
  }

  ATTENTILE_DEVICE void merge_within_lane(int first_distance) {
#pragma unroll
    for (int distance = kCount / 2; distance > 0; distance /= 2) {
      if (distance <= first_distance) compare_within_lane(distance);
    }
  }

  // Lanes that have `upper_bit` keep the larger keys.
  ATTENTILE_DEVICE void compare_across_lanes(int flipped_lane, int upper_bit, int flipped) {
    Key others[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = __shfl_xor_sync(kWholeWarp, own_[i ^ flipped], flipped_lane);
    }
    const bool upper = (lane_index() & upper_bit) != 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      own_[i] = upper ? larger(own_[i], others[i]) : smaller(own_[i], others[i]);
    }
  }

  Key own_[kCount];
};

inline constexpr int kMostKeysInRegisters = 512;

// Sorts pieces in registers, and takes the comparisons between pieces through shared memory.
template <typename Key>
ATTENTILE_DEVICE void sort_in_pieces(Key* keys, int count) {
  constexpr int kPiece = kMostKeysInRegisters;
  using Piece = WarpSort<Key, kPiece / kWarpThreads>;
  const int end = round_up(count, kPiece);
#pragma unroll 1
  for (int first = 0; first < end; first += kPiece) Piece().sort(keys + first, count - first);
  for (int half = kPiece; half < end; half *= 2) {
    for (int distance = half; distance >= kPiece; distance /= 2) {
      // Keys past the end would be the largest, and stay where they are.
      for (int first = 0; first < end; first += kPiece) {
        const int flipped = distance == half ? 2 * half - 1 : distance;
        if ((first & distance) != 0 || (first ^ flipped) >= end) continue;
#pragma unroll 4
        for (int offset = 0; offset < kPiece; offset += kWarpThreads) {
          const int place = first + offset + lane_index();
          const Key low = keys[place];
          const Key high = keys[place ^ flipped];
          keys[place] = smaller(low, high);
          keys[place ^ flipped] = larger(low, high);
        }
      }
      __syncwarp();
    }
#pragma unroll 1
    for (int first = 0; first < end; first += kPiece) Piece().merge(keys + first);
  }
}

// `keys` is in shared memory, and has room for kMost.
template <int kMost, typename Key>
ATTENTILE_DEVICE void sort_in_warp(Key* keys, int count) {
  if constexpr (kMost > kMostKeysInRegisters) {
    sort_in_pieces(keys, count);
  } else {
    if constexpr (kMost > kWarpThreads) {
      if (count <= kMost / 2) return sort_in_warp<kMost / 2>(keys, count);
    }
    WarpSort<Key, kMost / kWarpThreads>().sort(keys, count);
  }
}

}  // namespace attentile::cuda::csr_kernels
