// The keys that may yet be among a query's best, in ascending order. Whenever the list is full, it
// is cut back to the best top_k, and the worst of those becomes the cutoff for later keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/cpu/simd/compare.hpp"
#include "base/cpu/simd/shuffle.hpp"
#include "select/cpu_plan.hpp"

namespace attentile::cpu::ATTENTILE_ISA::select_kernels {

template <typename Real>
inline constexpr int64_t kTileKeys = selection::kCpuTileBytes / sizeof(Real);

template <typename T>
ATTENTILE_INLINE T* array_at(std::byte* memory) {
  return static_cast<T*>(static_cast<void*>(memory));
}

template <typename Real>
class Candidates {
 public:
  Candidates(std::byte* memory, int64_t capacity, int64_t top_k)
      : header_(*array_at<Header>(memory)),
        ranks_(array_at<Rank>(memory + selection::kCpuListHeaderBytes)),
        keys_(static_cast<int32_t*>(static_cast<void*>(ranks_ + capacity))),
        capacity_(capacity),
        top_k_(top_k) {}

  void clear() { header_ = {0, -kHighest, score_of(-kHighest)}; }

  // Offers the keys of a tile whose bits are set in `visible`.
  ATTENTILE_INLINE void offer(const Real* scores, int64_t first_key, uint32_t visible) {
    uint32_t hits = 0;
    ATTENTILE_UNROLL
    for (int64_t at = 0; at < kTileKeys<Real>; at += kLanes<Real>) {
      hits |= lanes_above(load(scores + at), splat(header_.cutoff_score)) << at;
    }
    hits &= visible;
    if (hits == 0) return;
    int64_t count = header_.count;
    ATTENTILE_UNROLL
    for (int64_t at = 0; at < kTileKeys<Real>; at += kLanes<Real>) {
      const Ranks ranks = ranks_of(load(scores + at));
      const uint32_t kept = lane_bits(ranks > header_.cutoff) & hits >> at;
      if (kLanes<Real> < 16 && kept == 0) continue;
      const Keys keys = lane_numbers(EachLane<Real>{}) + static_cast<uint32_t>(first_key + at);
      count = append(count, kept, ranks, keys);
    }
    header_.count = count;
    if (capacity_ - count < kTileKeys<Real>) cut_back();
  }

  // Both must have been cut back, and the other's keys come after these.
  void append(const Candidates& other) {
    for (int64_t index = 0; index < other.header_.count; ++index) {
      ranks_[header_.count] = other.ranks_[index];
      keys_[header_.count] = other.keys_[index];
      header_.count += int64_t{other.ranks_[index] > header_.cutoff};
    }
    cut_back();
  }

  [[gnu::noinline]] void cut_back() {
    if (header_.count <= top_k_) return;
    const Rank cutoff = find_cutoff();
    int64_t ties = top_k_ - count_above(cutoff);
    int64_t length = 0;
    for (int64_t at = 0, count = header_.count; at < count; at += kLanes<Real>) {
      const auto ranks = load_as<Ranks>(ranks_ + at);
      uint32_t kept = lane_bits(ranks > cutoff);
      for (uint32_t tied = lane_bits(ranks == cutoff); tied != 0 && ties > 0; --ties) {
        kept |= tied & -tied;
        tied &= tied - 1;
      }
      length = append(length, kept, ranks, load_as<Keys>(keys_ + at));
    }
    header_ = {top_k_, cutoff, score_of(cutoff)};
  }

  int32_t key(int64_t index) const { return keys_[index]; }

 private:
  // An integer that orders as the scores do, with NaN last and both zeros alike.
  using Rank = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using Ranks = LanesOf<Rank, Real>;
  using Keys = LanesOf<uint32_t, Real>;
  using Unsigned = std::make_unsigned_t<Rank>;
  static constexpr auto kHighest = static_cast<Rank>(~Unsigned{0} >> 1);

  struct Header {
    int64_t count;
    Rank cutoff;
    Real cutoff_score;  // NaN lets every score through to the comparison of ranks
  };

  static ATTENTILE_INLINE Ranks ranks_of(Vector<Real> scores) {
    const auto bits = reinterpret<Ranks>(scores);
    const Ranks size = bits & kHighest;
    const Ranks sign = bits >> (8 * sizeof(Rank) - 1);
    return size > reinterpret<Rank>(kInfinity<Real>) ? Ranks{} + kHighest : (size ^ sign) - sign;
  }

  template <int... kLane>
  static ATTENTILE_INLINE Keys lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
    return Keys{kLane...};
  }

  // Writes the kept lanes from `place` on, and may spoil up to a vector there. Returns their end.
  ATTENTILE_INLINE int64_t append(int64_t place, uint32_t kept, Ranks ranks, Keys keys) {
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
    if constexpr (sizeof(Rank) == 4) {
      const auto pack = [mask = static_cast<__mmask16>(kept)](void* target, __m512i lanes) {
        _mm512_storeu_si512(target, _mm512_mask_compress_epi32(lanes, mask, lanes));
      };
      pack(ranks_ + place, reinterpret<__m512i>(ranks));
      pack(keys_ + place, reinterpret<__m512i>(keys));
      return place + __builtin_popcount(kept);
    }
#endif
    ATTENTILE_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      ranks_[place] = ranks[lane];
      keys_[place] = static_cast<int32_t>(keys[lane]);
      place += kept >> lane & 1;
    }
    return place;
  }

  static Real score_of(Rank rank) {
    return rank < 0 ? -reinterpret<Real>(-rank) : reinterpret<Real>(rank);
  }

  int64_t count_above(Rank rank) const {
    Ranks counts{};
    for (int64_t at = 0; at < header_.count; at += kLanes<Real>) {
      counts = load_as<Ranks>(ranks_ + at) > rank ? counts + 1 : counts;
    }
    return sum_of_lanes(counts);
  }

  // A rank that at least top_k candidates reach, and at most top_k exceed. Bisection takes the same
  // few passes of vector comparisons whatever the order of the scores, and however many are equal.
  Rank find_cutoff() {
    for (int64_t at = header_.count; at % kLanes<Real> != 0; ++at) ranks_[at] = -kHighest;
    Rank low = header_.cutoff;
    Rank high = kHighest;
    while (low < high) {
      const Unsigned distance = static_cast<Unsigned>(high) - static_cast<Unsigned>(low);
      const Rank middle = low + static_cast<Rank>(distance / 2);
      const int64_t above = count_above(middle);
      if (above == top_k_) return middle;
      above > top_k_ ? low = middle + 1 : high = middle;
    }
    return low;
  }

  Header& header_;
  Rank* ranks_;
  int32_t* keys_;
  int64_t capacity_;
  int64_t top_k_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::select_kernels
