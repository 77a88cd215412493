// The ways to add up the products of one row of CSR x CSR.
//
// Each has mark(column) and add(column, value) for the products, and then either count() or
// collect(), which lists the row in order of its columns. Both return the number of entries.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cpu/simd/vector.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/scratch.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// Not a byte type, whose stores the compiler would take to change every other variable.
enum class Mark : uint8_t { clear = 0, set = 0xff };

// Clears a block of marks, and returns a bit for each that was set.
ATTENTILE_INLINE uint64_t take_marks(Mark* marks) {
  uint64_t bits = 0;
#if defined(__AVX512BW__)
  bits = _mm512_movepi8_mask(load_as<__m512i>(marks));
#elif defined(__AVX2__)
  ATTENTILE_UNROLL
  for (int first = 0; first < csr::kMarkBlock; first += 32) {
    bits |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(load_as<__m256i>(marks + first)))}
            << first;
  }
#else
  ATTENTILE_UNROLL
  for (int first = 0; first < csr::kMarkBlock; first += 8) {
    // The product moves the top bit of each byte into the top byte.
    const uint64_t tops = load_as<uint64_t>(marks + first) & 0x8080808080808080;
    bits |= (tops * 0x0002040810204081 >> 56) << first;
  }
#endif
  __builtin_memset(static_cast<void*>(marks), 0, csr::kMarkBlock);
  return bits;
}

// A sum and a mark for every column, all of which are zero between rows. Setting a mark is a plain
// store, so no product waits for another, and reading the marks in order sorts the row for free.
// With kMarksBlocks, a second level of marks spares a short row from reading all of the first.
template <typename Sum, bool kMarksBlocks>
class DenseRow {
 public:
  using Value = Sum;

  DenseRow(const csr::CpuProductScratch& scratch, int64_t worker, int64_t width)
      : marks_(scratch.marks.of<Mark>(worker)),
        block_marks_(scratch.block_marks.of<Mark>(worker)),
        sums_(scratch.sums.of<Sum>(worker)),
        width_(width) {}

  ATTENTILE_INLINE void mark(uint32_t column) const {
    marks_[column] = Mark::set;
    if constexpr (kMarksBlocks) block_marks_[column / csr::kMarkBlock] = Mark::set;
  }

  ATTENTILE_INLINE void add(uint32_t column, Sum value) const {
    sums_[column] += value;
    mark(column);
  }

  int64_t count() const {
    int64_t found = 0;
    for_each_block([&](int64_t, uint64_t bits) { found += __builtin_popcountll(bits); });
    return found;
  }

  template <typename Real>
  int64_t collect(int32_t* columns, Real* values) const {
    int64_t found = 0;
    for_each_block([&](int64_t first, uint64_t bits) {
#if defined(__AVX512F__)
      if constexpr (std::is_same_v<Sum, float> && !kMarksBlocks) {
        found += compress_block(first, bits, columns + found, values + found);
        return;
      }
#endif
      for (; bits != 0; bits &= bits - 1, ++found) {
        const int64_t column = first + __builtin_ctzll(bits);
        columns[found] = static_cast<int32_t>(column);
        values[found] = static_cast<Real>(sums_[column]);
        sums_[column] = 0;
      }
    });
    return found;
  }

 private:
  // Calls visit(first column, marks) for each block that may have any.
  ATTENTILE_INLINE void for_each_block(const auto& visit) const {
    constexpr int64_t kStep = kMarksBlocks ? csr::kMarkBlock * csr::kMarkBlock : csr::kMarkBlock;
    for (int64_t first = 0; first < width_; first += kStep) {
      if constexpr (kMarksBlocks) {
        uint64_t blocks = take_marks(block_marks_ + first / csr::kMarkBlock);
        for (; blocks != 0; blocks &= blocks - 1) {
          const int64_t block = first + __builtin_ctzll(blocks) * csr::kMarkBlock;
          visit(block, take_marks(marks_ + block));
        }
      } else {
        visit(first, take_marks(marks_ + first));
      }
    }
  }

#if defined(__AVX512F__)
  ATTENTILE_INLINE int64_t compress_block(int64_t first, uint64_t bits, int32_t* columns,
                                          float* values) const {
    constexpr LanesOf<int32_t, float> kLaneNumbers = {0, 1, 2,  3,  4,  5,  6,  7,
                                                      8, 9, 10, 11, 12, 13, 14, 15};
    int64_t found = 0;
    ATTENTILE_UNROLL
    for (int part = 0; part < csr::kMarkBlock; part += 16) {
      const auto kept = static_cast<__mmask16>(bits >> part);
      const auto numbers = reinterpret<__m512i>(kLaneNumbers + static_cast<int32_t>(first + part));
      _mm512_storeu_si512(columns + found, _mm512_mask_compress_epi32(numbers, kept, numbers));
      const Vector<float> sums = load(sums_ + first + part);
      store<float>(values + found, _mm512_mask_compress_ps(sums, kept, sums));
      store(sums_ + first + part, Vector<float>{});
      found += __builtin_popcount(kept);
    }
    return found;
  }
#endif

  Mark* marks_;
  Mark* block_marks_;
  Sum* sums_;
  int64_t width_;
};

// Open addressing in a table that is at most half full, for matrices too wide for a dense row.
class HashedRow {
 public:
  using Value = double;

  HashedRow(const csr::CpuProductScratch& scratch, int64_t worker, int64_t products)
      : keys_(scratch.keys.of<uint32_t>(worker)),
        sums_(scratch.key_sums.of<double>(worker)),
        listed_(scratch.found_columns.of<int32_t>(worker)),
        bits_(64 - __builtin_clzll(2 * smaller(products, scratch.most_distinct) - 1)) {
    __builtin_memset(keys_, 0xff, sizeof(uint32_t) << bits_);
  }

  ATTENTILE_INLINE void mark(uint32_t column) { claim(slot_of(column), column); }

  ATTENTILE_INLINE void add(uint32_t column, double value) {
    const uint64_t slot = slot_of(column);
    sums_[slot] = claim(slot, column) ? value : sums_[slot] + value;
  }

  int64_t count() const { return found_; }

  template <typename Real>
  int64_t collect(int32_t* columns, Real* values) const {
    sort_columns(listed_, found_);
    for (int64_t index = 0; index < found_; ++index) {
      columns[index] = listed_[index];
      values[index] = static_cast<Real>(sums_[slot_of(static_cast<uint32_t>(listed_[index]))]);
    }
    return found_;
  }

 private:
  static constexpr uint32_t kEmpty = ~0U;

  ATTENTILE_INLINE uint64_t slot_of(uint32_t column) const {
    uint64_t slot = column * uint64_t{0x9e3779b97f4a7c15} >> (64 - bits_);
    while (keys_[slot] != column && keys_[slot] != kEmpty) {
      slot = (slot + 1) & ((uint64_t{1} << bits_) - 1);
    }
    return slot;
  }

  // Returns whether the column is new.
  ATTENTILE_INLINE bool claim(uint64_t slot, uint32_t column) {
    if (keys_[slot] != kEmpty) return false;
    keys_[slot] = column;
    listed_[found_++] = static_cast<int32_t>(column);
    return true;
  }

  uint32_t* keys_;
  double* sums_;
  int32_t* listed_;
  int bits_;
  int64_t found_ = 0;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
