// What a warp does with the scores that pass. Each row belongs to one lane of the four that hold
// its scores, and that lane knows where the row's next one goes.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/opaque.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/warp_product.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "scores/gpu/launches.hpp"

namespace attentile::cuda::scores_kernels {

inline constexpr int kKeys = scores::kGpuTileKeys;

// The search has no register to spare for what the compiler would derive from lane_index().
ATTENTILE_DEVICE int fresh_lane() { return fresh_thread_index() % kWarpThreads; }

// A rank orders as its score does, with NaN last and both zeros alike. No score has rank 0.
ATTENTILE_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return score != score ? ~0U : bits ^ (bits >> 31 != 0 ? ~0U : 1U << 31);
}

ATTENTILE_DEVICE float score_of(uint32_t rank) {
  return __uint_as_float(rank ^ (rank >> 31 != 0 ? 1U << 31 : ~0U));
}

struct alignas(8) Candidate {
  uint32_t rank;
  int column;
};

// For a warp. Moves the best `wanted` of more than so many to the front, in their order, and
// returns the score of the worst of them.
ATTENTILE_DEVICE float keep_best(Candidate* candidates, int count, int wanted) {
  constexpr int kMost = scores::candidate_capacity(scores::kMostKept, kKeys) / kWarpThreads;
  constexpr int kAtOnce = 3;  // a test of the count covers this many of a lane's candidates
  const int lane = fresh_lane();
  Candidate own[kMost];
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i % kAtOnce == 0 && i * kWarpThreads >= count) break;
      visit(own[i], i * kWarpThreads + lane);
    }
  };
  const auto how_many_above = [&](uint32_t rank) {
    int found = 0;
    for_each([&](const Candidate& each, int) { found += int{each.rank > rank}; });
    return __reduce_add_sync(kWholeWarp, found);
  };
  for_each([&](Candidate& each, int at) { each = at < count ? candidates[at] : Candidate{}; });

  // The highest rank that `wanted` reach, bit by bit; or sooner, one that exactly so many do.
  uint32_t cut = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const int reach = how_many_above((cut | bit) - 1);
    if (reach >= wanted) cut |= bit;
    if (reach == wanted) break;
  }

  const unsigned before = (1U << lane) - 1;
  int ties = wanted - how_many_above(cut);
  int kept = 0;
  uint32_t worst = ~0U;
  for_each([&](const Candidate& each, int) {
    const unsigned tied = __ballot_sync(kWholeWarp, each.rank == cut);
    const bool keeps = each.rank > cut || (each.rank == cut && __popc(tied & before) < ties);
    const unsigned keeping = __ballot_sync(kWholeWarp, keeps);
    if (keeps) {
      candidates[kept + __popc(keeping & before)] = each;
      worst = smaller(worst, each.rank);
    }
    ties -= __popc(tied);
    kept += __popc(keeping);
  });
  return score_of(__reduce_min_sync(kWholeWarp, worst));
}

// Hits are taken so many keys at a time, a bit each.
inline constexpr int kWordKeys = 32;

// A warp's scores for one word of keys, as they lie in its registers: a lane's vector holds two
// neighbouring keys of two rows.
template <int kSlabs>
struct SharedScores {
  float4 vectors[kWordKeys / 8][kSlabs][kWarpThreads];

  // Of the row that a lane owns.
  ATTENTILE_DEVICE float at(unsigned owner, unsigned key) const {
    const auto* const row = reinterpret_cast<const float*>(&vectors[0][owner / 2 % 2][owner & ~3U]);
    return row[owner % 2 * 2 + key / 8 * (sizeof vectors[0] / 4) + (key & 6) + key % 8];
  }
};

// The row, of its warp's, that a lane owns. If the warp has one slab, half the lanes own none.
ATTENTILE_DEVICE int owned_row(int lane) { return lane % 4 * 8 + lane / 4; }

// Where a row's entries and its candidates go. It lies in shared memory, to spare registers.
struct alignas(16) RowPlace {
  int64_t begin;  // or when counting the row's number, which is negative if there is no row
  int length;
  int first_candidate;
};

// For each lane of a warp. The L2 cache takes a store of one entry no faster than one of several,
// so entries wait here until they fill an aligned vector.
struct RowStates {
  RowPlace places[kWarpThreads];
  Vector<int32_t> columns[kWarpThreads];
  Vector<float> scores[kWarpThreads];
};

template <typename Element>
class RowKeeper {
 public:
  // `row` counts across the items, and is negative for a lane that owns none. `slot` numbers the
  // row among all that are in flight.
  ATTENTILE_DEVICE RowKeeper(const Search& search, int64_t row, int slot, RowStates& shared)
      : search_(search),
        problem_(search.problem),
        top_k_(static_cast<int>(problem_.top_k)),
        shared_(shared),
        cutoff(top_k_ > 0 ? NAN : static_cast<float>(problem_.threshold)) {
    RowPlace own{row, 0, top_k_ > 0 ? slot * capacity() : 0};
    if (row >= 0 && !problem_.counts) {
      own.begin = problem_.row_offsets.at<int64_t>(row);
      const int64_t end = problem_.row_offsets.at<int64_t>(row + 1);
      if (own.begin >= 0 && end >= own.begin && end <= problem_.capacity) {
        own.length = static_cast<int>(smaller<int64_t>(end - own.begin, INT32_MAX));
      }
    }
    shared_.places[fresh_lane()] = own;
    __syncwarp();
  }

  ATTENTILE_DEVICE void count(uint32_t hits) { held_ += __popc(hits); }

  // `hits` has a bit for each key, from `first_key` on, that this lane's row keeps.
  template <int kSlabs>
  ATTENTILE_DEVICE void take(uint32_t hits, int first_key, const SharedScores<kSlabs>& scores) {
    constexpr int kFew = 16;
    const int lane = fresh_lane();
    const bool few = __all_sync(kWholeWarp, __popc(hits) <= kFew);
    const auto for_each_hit = [&](auto visit) {
#pragma unroll 1
      for (uint32_t rest = hits; rest != 0; rest &= rest - 1) {
        const int key = __ffs(static_cast<int>(rest)) - 1;
        visit(first_key + key, scores.at(lane, key));
        ++held_;
      }
    };
    if (few && search_.stores_vectors) {
      const auto begin = static_cast<unsigned>(shared_.places[lane].begin);
      for_each_hit([&](int column, float score) {
        const unsigned slot = (begin + held_) % kVectorEntries;
        shared_.columns[lane].elements[slot] = column;
        shared_.scores[lane].elements[slot] = score;
        ++waiting_;
        if (slot == kVectorEntries - 1) store_waiting(held_ + 1);
      });
    } else if (few) {
      const RowPlace row = shared_.places[lane];
      for_each_hit([&](int column, float score) { put(row, held_, column, score); });
    } else if (search_.stores_vectors) {
      store_waiting(held_);
      // Few enough instructions to need no branch, so the rows overlap.
      int32_t* const columns = held(static_cast<int32_t*>(problem_.columns.data));
      Element* const values = held(static_cast<Element*>(problem_.values.data));
      take_by_rows<4>(hits, scores, [&](const RowPlace& row, int place, float score, bool hit) {
        const int64_t entry = row.begin + place;
        if (hit & (place < row.length)) {
          columns[entry] = first_key + lane;
          values[entry] = Element(score);
        }
      });
    } else {
      take_by_rows<1>(hits, scores, [&](const RowPlace& row, int place, float score, bool hit) {
        if (hit) put(row, place, first_key + lane, score);
      });
    }
    if (!few) count(hits);
    __syncwarp();
  }

  // With top_k, cuts back the rows that another tile might overfill, or after the last tile, all.
  // A row whose best are all NaN needs no more keys, which is said by clearing its `visible`.
  ATTENTILE_DEVICE void make_room(bool last, int* visible) {
    if (top_k_ == 0) return;
    for_each_lane_with(held_ > (last ? top_k_ : capacity() - kKeys), [&](int owner) {
      const float worst = keep_best(candidates_of(shared_.places[owner]),
                                    __shfl_sync(kWholeWarp, held_, owner), top_k_);
      if (fresh_lane() != owner) return;
      cutoff = worst;
      if (worst != worst) visible[fresh_thread_index()] = 0;
      held_ = top_k_;
    });
    __syncwarp();
  }

  ATTENTILE_DEVICE void finish() {
    const RowPlace own = shared_.places[fresh_lane()];
    if (problem_.counts) {
      if (own.begin >= 0) problem_.row_offsets.at<int64_t>(own.begin) = held_;
      return;
    }
    store_waiting(held_);
    for_each_lane_with(top_k_ > 0 && held_ > 0, [&](int owner) {
      const RowPlace row = shared_.places[owner];
      const int held = __shfl_sync(kWholeWarp, held_, owner);
#pragma unroll 1
      for (int place = fresh_lane(); place < held; place += kWarpThreads) {
        const Candidate each = candidates_of(row)[place];
        write(row, place, each.column, score_of(each.rank));
      }
    });
    __syncwarp();
    // The offsets were not this call's.
#pragma unroll 1
    for (int place = 0; held_ != own.length && place < own.length; ++place) {
      write(own, place, 0, NAN);
    }
  }

 private:
  static constexpr int kVectorEntries = Vector<int32_t>::kWidth;

  ATTENTILE_DEVICE int capacity() const {
    return static_cast<int>(scores::candidate_capacity(top_k_, kKeys));
  }

  ATTENTILE_DEVICE Candidate* candidates_of(const RowPlace& row) const {
    return static_cast<Candidate*>(search_.candidates) + row.first_candidate;
  }

  // For many hits: each lane takes one key of each row in turn, so that stores are neighbours.
  template <int kAtOnce, int kSlabs, typename Store>
  ATTENTILE_DEVICE void take_by_rows(uint32_t hits, const SharedScores<kSlabs>& scores,
                                     Store store) const {
    const int lane = fresh_lane();
#pragma unroll 1
    for (int first = 0; first < kWarpThreads; first += 4) {
#pragma unroll kAtOnce
      for (int i = 0; i < kSlabs * kThreadRows; ++i) {
        const int owner = first + i;
        const uint32_t found = __shfl_sync(kWholeWarp, hits, owner);
        const int before = __shfl_sync(kWholeWarp, held_, owner);
        store(RowPlace(shared_.places[owner]), before + __popc(found & ((1U << lane) - 1)),
              scores.at(owner, lane), (found >> lane & 1) != 0);
      }
    }
  }

  ATTENTILE_DEVICE void write(const RowPlace& row, int place, int column, float score) const {
    if (place >= row.length) return;
    problem_.columns.at<int32_t>(row.begin + place) = column;
    if constexpr (kIsSplit<Element>) {  // the inputs may have had 16 bits
      write_number({.data = problem_.values.data, .strides = {}, .type = problem_.type()},
                   (row.begin + place) * problem_.values.stride, score);
    } else {
      problem_.values.at<Element>(row.begin + place) = Element(score);
    }
  }

  // `end` is the place after the last of them.
  ATTENTILE_DEVICE void store_waiting(int end) {
    const int lane = fresh_lane();
    const RowPlace row = shared_.places[lane];
    if (waiting_ == kVectorEntries && end <= row.length) {
      struct alignas(kVectorEntries * sizeof(Element)) Values {
        Element elements[kVectorEntries];
      } values;
      const Vector<float> scores = shared_.scores[lane];
#pragma unroll
      for (int i = 0; i < kVectorEntries; ++i) values.elements[i] = Element(scores.elements[i]);
      const uint64_t vector = static_cast<uint64_t>(row.begin + end - 1) / kVectorEntries;
      static_cast<Vector<int32_t>*>(problem_.columns.data)[vector] = shared_.columns[lane];
      static_cast<Values*>(problem_.values.data)[vector] = values;
      waiting_ = 0;
    }
#pragma unroll 1
    for (; waiting_ > 0; --waiting_) {
      const int slot = (row.begin + end - waiting_) & (kVectorEntries - 1);
      write(row, end - waiting_, shared_.columns[lane].elements[slot],
            shared_.scores[lane].elements[slot]);
    }
  }

  ATTENTILE_DEVICE void put(const RowPlace& row, int place, int column, float score) const {
    if (top_k_ == 0) return write(row, place, column, score);
    candidates_of(row)[place] = {rank_of(score), column};
  }

  const Search& search_;
  const scores::Problem& problem_;
  int top_k_;
  RowStates& shared_;
  int held_ = 0;
  int waiting_ = 0;  // of those, in shared memory

 public:
  float cutoff;  // what a score must be above; NaN lets all pass
};

}  // namespace attentile::cuda::scores_kernels
