// A block finds the highest ranks of an array, in their order, with ties to the lowest index.
//
// It reads the array once, and copies the ranks above a floor to a list in shared memory. A sample
// sets that floor so that few more pass than are wanted. A search by digits then cuts the list back
// to the best. If the list fills up on the way, it is cut back early, which raises the floor. If
// too few pass, the block starts again without one.
#pragma once

#include <cstdint>

#include "base/cuda/tile/prefix_sum.cuh"
#include "base/key_range.hpp"
#include "select/gpu_tiles.hpp"
#include "select/problem.hpp"

namespace attentile::cuda::select_kernels {

class RadixSelect {
 public:
  static constexpr int kThreads = 512;

  struct Shared;

  ATTENTILE_DEVICE explicit RadixSelect(Shared& shared) : shared_(shared) {}

  // For the whole block, once. Leaves the best `wanted` ranks within `range` in the list, where at
  // least so many must not be 0. `ranks` is read in whole, aligned vectors.
  ATTENTILE_DEVICE void run(const uint32_t* ranks, Range<int> range, int wanted) {
    own_bins() = {};
    uint32_t floor = range.size() > kChunk ? guess_floor(ranks, range, wanted) : 0;
    int next = range.begin;
    int held = 0;
#pragma unroll 1
    while (next < range.end) {
      held = gather(ranks, {next, range.end}, floor, held);
      __syncthreads();
      next = held > kChunk ? shared_.indices[kChunk - 1] + 1 : range.end;
      if (held < wanted) {
        next = range.begin, floor = 0, held = 0;
        continue;
      }
      floor = cut_back(smaller(held, kChunk), floor, wanted);
      held = wanted;
    }
    __syncthreads();
  }

  ATTENTILE_DEVICE uint32_t rank(int place) const { return shared_.ranks[place]; }
  ATTENTILE_DEVICE int index(int place) const { return shared_.indices[place]; }

 private:
  static constexpr int kWarps = kThreads / kWarpThreads;
  static constexpr int kWidth = selection::kRanksAtOnce;
  static constexpr int kVectors = 4;  // of each thread
  static constexpr int kVectorStep = kWarpThreads * kWidth;
  static constexpr int kWarpChunk = kVectors * kVectorStep;
  static constexpr int kChunk = kWarps * kWarpChunk;  // which is also the list's capacity
  static constexpr int kSampledVectors = 2;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kThreads * kWidth == kBins && kChunk >= 2 * selection::kMostKept);

  struct alignas(16) Four {
    uint32_t values[kWidth];
  };

  // A thread's part of kChunk neighbours. A warp has a run of them, and reads it coalesced.
  struct Chunk {
    Four vectors[kVectors];

    template <typename Visit>
    ATTENTILE_DEVICE void for_each(Visit visit) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) visit(vectors[v].values[i], v, i);
      }
    }
  };

  // Where each of a thread's vectors puts its first kept rank, and how many the block keeps.
  struct Places {
    int of[kVectors];
    int total;
  };

  // All ranks above low + span are among the best, and so are `wanted` of the `count` from low to
  // there.
  struct alignas(16) Cutoff {
    uint32_t low;
    uint32_t span;
    int wanted;
    int count;
  };

 public:
  struct Shared {
    alignas(16) uint32_t ranks[kChunk + kWidth];  // the last vector may run over
    alignas(16) uint32_t indices[kChunk + kWidth];
    alignas(16) uint32_t bins[kBins + 1];  // the last takes all other ranks, which saves a branch
    Cutoff cutoff;
    int warp_totals[2][kWarps];
  };

 private:
  static ATTENTILE_DEVICE int warp_first() { return threadIdx.x / kWarpThreads * kWarpChunk; }
  static ATTENTILE_DEVICE int own_first() { return warp_first() + lane_index() * kWidth; }

  // The first thread has the highest.
  ATTENTILE_DEVICE Four& own_bins() {
    return reinterpret_cast<Four*>(shared_.bins)[kThreads - 1 - threadIdx.x];
  }

  // What lies outside the range is 0.
  static ATTENTILE_DEVICE Chunk read(const uint32_t* source, int first, Range<int> range) {
    const int own = first + own_first();
    const Four* const vectors = reinterpret_cast<const Four*>(source + own);
    Chunk chunk{};
    if (range.covers(first + warp_first(), kWarpChunk)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) chunk.vectors[v] = vectors[v * kWarpThreads];
    } else if (own < range.end) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (own + v * kVectorStep < range.end) chunk.vectors[v] = vectors[v * kWarpThreads];
      }
      chunk.for_each([&](uint32_t& rank, int v, int i) {
        if (!range.covers(own + v * kVectorStep + i, 1)) rank = 0;
      });
    }
    return chunk;
  }

  // Adds up a number of each warp. It is one block barrier, since calls take turns with two arrays.
  ATTENTILE_DEVICE Prefix<int> over_warps(int own) {
    int* const totals = shared_.warp_totals[turn_ ^= 1];
    const int warp = threadIdx.x / kWarpThreads;
    if (lane_index() == 0) totals[warp] = own;
    __syncthreads();
    const int total = lane_index() < kWarps ? totals[lane_index()] : 0;
    return {__reduce_add_sync(kWholeWarp, lane_index() < warp ? total : 0),
            __reduce_add_sync(kWholeWarp, total)};
  }

  // One scan serves all four vectors, each with a byte.
  template <typename Kept>
  ATTENTILE_DEVICE Places places_of(Chunk& chunk, Kept kept) {
    uint32_t counts = 0;
    chunk.for_each([&](uint32_t rank, int v, int) {
      if (kept(rank)) counts += 1U << 8 * v;
    });
    const Prefix<uint32_t> lanes = warp_prefix(counts);
    Places places;
    int in_warp = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      places.of[v] = in_warp + (lanes.before >> 8 * v & 0xff);
      in_warp += lanes.total >> 8 * v & 0xff;
    }
    const Prefix<int> warps = over_warps(in_warp);
#pragma unroll
    for (int& place : places.of) place += warps.before;
    places.total = warps.total;
    return places;
  }

  // Appends the ranks above the floor until the list is full. Returns its length, which is beyond
  // its capacity if some did not fit.
  ATTENTILE_DEVICE int gather(const uint32_t* ranks, Range<int> range, uint32_t floor, int held) {
    int first = range.begin & -kWidth;
    Chunk next = read(ranks, first, range);
#pragma unroll 1
    for (; first < range.end && held <= kChunk; first += kChunk) {
      Chunk chunk = next;
      next = read(ranks, first + kChunk, range);
      Places places = places_of(chunk, [&](uint32_t rank) { return rank > floor; });
      uint32_t floors[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        places.of[v] += held;
        floors[v] = places.of[v] < kChunk ? floor : ~0U;
      }
      chunk.for_each([&](uint32_t rank, int v, int i) {
        append(rank > floors[v], places.of[v], rank, first + own_first() + v * kVectorStep + i);
      });
      held += places.total;
    }
    return held;
  }

  ATTENTILE_DEVICE void append(bool kept, int& place, uint32_t rank, uint32_t index) {
    if (!kept) return;
    shared_.ranks[place] = rank;
    shared_.indices[place++] = index;
  }

  // Each round counts one more digit. It finds the bins empty, and leaves them so. No rank but 0
  // may lie below `low`. Warps that are not `busy` hold only zeros.
  ATTENTILE_DEVICE Cutoff find_cutoff(Chunk& chunk, bool busy, uint32_t low, int wanted) {
    Cutoff cutoff{low, ~low, wanted, 0};
#pragma unroll 1
    do {
      const int shift = larger(32 - __clz(cutoff.span) - kDigitBits, 0);
      if (busy) {
        chunk.for_each([&](uint32_t rank, int, int) {
          const uint32_t offset = rank - cutoff.low;
          atomicAdd(shared_.bins + (offset <= cutoff.span ? offset >> shift : kBins), 1U);
        });
      }
      __syncthreads();
      const Four counts = own_bins();
      own_bins() = {};
      int total = 0;
#pragma unroll
      for (const uint32_t count : counts.values) total += count;
      const Prefix<int> lanes = warp_prefix(total);
      int left = cutoff.wanted - lanes.before - over_warps(lanes.total).before;
      if (left > 0 && left <= total) {
#pragma unroll
        for (int i = kWidth - 1; i >= 0; --i) {
          const int count = counts.values[i];
          const uint32_t skipped = (kThreads - 1 - threadIdx.x) * kWidth + i << shift;
          const uint32_t span = smaller((1U << shift) - 1, cutoff.span - skipped);
          if (left > 0 && left <= count) shared_.cutoff = {cutoff.low + skipped, span, left, count};
          left -= count;
        }
      }
      __syncthreads();
      cutoff = shared_.cutoff;
    } while (cutoff.span != 0 && cutoff.wanted != cutoff.count);
    return cutoff;
  }

  // The margin is five standard deviations, and a quarter because neighbours are often alike. The
  // vectors are unevenly spaced, so that no period in the ranks misleads the sample.
  ATTENTILE_DEVICE uint32_t guess_floor(const uint32_t* ranks, Range<int> range, int wanted) {
    constexpr int kSpots = kSampledVectors * kThreads;
    const int first = ceil_div(range.begin, kWidth);
    const float step = static_cast<float>(range.end / kWidth - first) / kSpots;
    Chunk chunk{};
#pragma unroll
    for (int v = 0; v < kSampledVectors; ++v) {
      const uint32_t spot = v * kThreads + threadIdx.x;
      const float jitter = static_cast<float>(spot * 0x9e3779b9U >> 24) / 256;
      const int vector = first + static_cast<int>((static_cast<float>(spot) + jitter) * step);
      chunk.vectors[v] =
          reinterpret_cast<const Four*>(ranks)[smaller(vector, range.end / kWidth - 1)];
#pragma unroll
      for (uint32_t& rank : chunk.vectors[v].values) rank = larger(rank, 1U);
    }
    __syncthreads();
    const float expected = static_cast<float>(wanted) / step;
    const int place = static_cast<int>(1.25F * expected + 5 * sqrtf(expected)) + 4;
    return find_cutoff(chunk, true, 1, place).low - 1;
  }

  // Keeps the best `wanted` of the list, none of which is below the floor. Returns the new floor.
  ATTENTILE_DEVICE uint32_t cut_back(int held, uint32_t floor, int wanted) {
    const bool busy = warp_first() < held;
    Chunk chunk = read(shared_.ranks, 0, {0, held});
    const Cutoff cutoff = find_cutoff(chunk, busy, larger(floor, 1U), wanted);
    if (cutoff.wanted != cutoff.count) {
      Places ties = places_of(chunk, [&](uint32_t rank) { return rank == cutoff.low; });
      chunk.for_each([&](uint32_t& rank, int v, int) {
        if (rank == cutoff.low && ties.of[v]++ >= cutoff.wanted) rank = 0;
      });
    }
    Chunk indices = read(shared_.indices, 0, {0, round_up(held, kWarpChunk)});
    Places places = places_of(chunk, [&](uint32_t rank) { return rank >= cutoff.low; });
    if (busy) {
      chunk.for_each([&](uint32_t rank, int v, int i) {
        append(rank >= cutoff.low, places.of[v], rank, indices.vectors[v].values[i]);
      });
    }
    // No kept rank is below `low`, so a later one that equals it loses the tie.
    return cutoff.low;
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace attentile::cuda::select_kernels
