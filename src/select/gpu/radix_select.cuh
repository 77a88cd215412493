// A block finds the highest ranks of an array, in their order, with ties to the lowest index.
//
// Each pass counts one more digit of the ranks, and narrows down where the cutoff lies. As soon as
// the ranks that are still in the running fit in shared memory, they move there.
#pragma once

#include <climits>
#include <cstdint>

#include "base/cuda/tile/prefix_sum.cuh"
#include "base/key_range.hpp"
#include "select/gpu_tiles.hpp"
#include "select/problem.hpp"

namespace attentile::cuda::select_kernels {

class RadixSelect {
 public:
  static constexpr int kThreads = 512;

  // For the whole block, once. Calls write(place, rank, index) for the best `wanted` ranks within
  // `range`, where at least so many must not be 0. `ranks` is read in whole, aligned groups.
  template <typename Write>
  ATTENTILE_DEVICE void run(const uint32_t* ranks, Range<int> range, int wanted, Write write) {
    own_bins() = {};
    __syncthreads();
    Cutoff cutoff{0, ~0U, wanted, range.size()};
#pragma unroll 1
    while (!cutoff.found() && wanted - cutoff.wanted + cutoff.count > kCapacity) {
      cutoff = narrowed(ranks, range, cutoff);
    }
    const int held = compact(ranks, range, cutoff, [&](int place, uint32_t rank, int index) {
      ranks_[place] = rank;
      indices_[place] = index;
    });
    __syncthreads();
#pragma unroll 1
    while (!cutoff.found()) cutoff = narrowed(ranks_, {0, held}, cutoff);
    compact(ranks_, {0, held}, cutoff,
            [&](int place, uint32_t rank, int index) { write(place, rank, indices_[index]); });
  }

 private:
  static constexpr int kWarps = kThreads / kWarpThreads;
  static constexpr int kAtOnce = selection::kRanksAtOnce;
  static constexpr int kDigitBits = 12;
  static constexpr int kCapacity = 7168;  // so that two blocks fit on an A100's multiprocessor
  static_assert(kThreads * kAtOnce == 1 << kDigitBits && kCapacity >= selection::kMostKept);

  struct alignas(16) Group {
    uint32_t values[kAtOnce];
  };

  // All ranks above low + span are among the best, and so are `wanted` of the `count` from low to
  // there.
  struct Cutoff {
    uint32_t low;
    uint32_t span;
    int wanted;
    int count;

    ATTENTILE_DEVICE bool found() const { return span == 0 || wanted == count; }
  };

  // The first thread has the highest.
  ATTENTILE_DEVICE Group& own_bins() {
    return reinterpret_cast<Group*>(bins_)[kThreads - 1 - threadIdx.x];
  }

  // Calls visit(group, its first index) equally often in all threads. Ranks outside the range are
  // 0.
  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_group(const uint32_t* ranks, Range<int> range,
                                              Visit visit) {
    constexpr int kStep = kThreads * kAtOnce;
    const auto read = [&](int index) {
      return index < range.end ? *reinterpret_cast<const Group*>(ranks + index) : Group{};
    };
    const int own = threadIdx.x * kAtOnce;
    int first = range.begin & -kAtOnce;
    Group next = read(first + own);
#pragma unroll 1
    for (; first < range.end; first += kStep) {
      Group group = next;
      next = read(first + own + kStep);
      if (!range.covers(first + own, kAtOnce)) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (!range.covers(first + own + i, 1)) group.values[i] = 0;
        }
      }
      visit(group, first + own);
    }
  }

  // It finds the bins empty, and leaves them so. No score's rank shares its first digit with 0.
  ATTENTILE_DEVICE Cutoff narrowed(const uint32_t* ranks, Range<int> range, Cutoff cutoff) {
    const int shift = larger(32 - __clz(cutoff.span) - kDigitBits, 0);
    for_each_group(ranks, range, [&](const Group& group, int) {
#pragma unroll
      for (const uint32_t rank : group.values) {
        if (rank - cutoff.low <= cutoff.span) atomicAdd(bins_ + (rank - cutoff.low >> shift), 1U);
      }
    });
    __syncthreads();
    const Group counts = own_bins();
    own_bins() = {};
    int total = 0;
#pragma unroll
    for (const uint32_t count : counts.values) total += count;
    int wanted = cutoff.wanted - block_prefix<kWarps>(total).before;
#pragma unroll
    for (int i = kAtOnce - 1; i >= 0; --i) {
      const int count = counts.values[i];
      const uint32_t digit = (kThreads - 1 - threadIdx.x) * kAtOnce + i;
      if (wanted > 0 && wanted <= count)
        narrowed_ = {cutoff.low + (digit << shift), (1U << shift) - 1, wanted, count};
      wanted -= count;
    }
    __syncthreads();
    return narrowed_;
  }

  // Writes the ranks that are still in the running, in their order, and returns how many there are.
  template <typename Write>
  static ATTENTILE_DEVICE int compact(const uint32_t* ranks, Range<int> range, Cutoff cutoff,
                                      Write write) {
    const int most_ties = cutoff.found() ? cutoff.wanted : INT_MAX;
    int above = 0;
    int ties = 0;
    for_each_group(ranks, range, [&](const Group& group, int first) {
      uint32_t is_above = 0;
      uint32_t is_kept = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (group.values[i] > cutoff.low + cutoff.span) is_above |= 1U << i;
        if (group.values[i] >= larger(cutoff.low, 1U)) is_kept |= 1U << i;
      }
      uint32_t is_tied = is_kept ^ is_above;
      const Prefix<int> prefix = block_prefix<kWarps>(__popc(is_above) | __popc(is_tied) << 16);
      const int ties_before = smaller(ties + (prefix.before >> 16), most_ties);
      int place = above + (prefix.before & 0xffff) + ties_before;
      above += prefix.total & 0xffff;
      ties += prefix.total >> 16;
      if (ties > most_ties) {
#pragma unroll 1
        for (int room = most_ties - ties_before; room > 0 && is_tied != 0; --room) {
          is_tied &= is_tied - 1;
        }
        is_kept ^= is_tied;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((is_kept >> i & 1) != 0) write(place++, group.values[i], first + i);
      }
    });
    return above + smaller(ties, most_ties);
  }

  alignas(16) uint32_t bins_[1 << kDigitBits];
  alignas(16) uint32_t ranks_[kCapacity];
  int indices_[kCapacity];
  Cutoff narrowed_;
};

}  // namespace attentile::cuda::select_kernels
