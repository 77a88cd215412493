// From rows of bfloat16 to the forms that products of pairs take. For the AVX-512 build alone.
#pragma once

#include <cstdint>
#include <utility>

#include "attention/cpu/pairs.hpp"
#include "base/cpu/simd/pair_product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The terms in a vector of pairs.
inline constexpr int64_t kTerms = 2 * kLanes<float>;
using Terms = VectorType<uint16_t, kTerms>::Type;

ATTENTILE_INLINE __mmask32 first_terms(int64_t count) {
  return count >= kTerms ? ~__mmask32{0} : (__mmask32{1} << count) - 1;
}

// Pair i has the terms kFirst + i and kSecond + i.
template <int kFirst, int kSecond>
ATTENTILE_INLINE __m512i places_of_pairs() {
  const PairVector lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return reinterpret<__m512i>((lanes + kFirst) | (lanes + kSecond) << 16);
}

// Pairs up the terms of two vectors, from term kFirst on.
template <int kFirst>
ATTENTILE_INLINE PairVector interleave(PairVector even, PairVector odd) {
  return reinterpret<PairVector>(_mm512_permutex2var_epi16(
      reinterpret<__m512i>(even), places_of_pairs<kFirst, kFirst + kTerms>(),
      reinterpret<__m512i>(odd)));
}

ATTENTILE_INLINE PairVector interleave_halves(PairVector terms) {
  return reinterpret<PairVector>(
      _mm512_permutexvar_epi16(places_of_pairs<0, kTerms / 2>(), reinterpret<__m512i>(terms)));
}

[[gnu::noinline]] inline Terms gather_terms(const BFloat16* first, int64_t stride, int64_t count) {
  BFloat16 terms[kTerms] = {};
  for (int64_t term = 0; term < smaller(count, kTerms); ++term) terms[term] = first[term * stride];
  return load_as<Terms>(terms);
}

ATTENTILE_INLINE Terms in_exponent(int value) {
  return Terms{} + static_cast<uint16_t>(value * 128);
}

// Every float8 number is a bfloat16 number too.
ATTENTILE_INLINE Terms terms_of_float8(__m256i codes) {
  const auto extended = reinterpret<Terms>(_mm512_maskz_cvtepi8_epi16(~__mmask32{0}, codes));
  const Terms sizes = extended & 0x7f;
  const Terms subnormals{0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
  const auto small = reinterpret<Terms>(
      _mm512_permutexvar_epi16(reinterpret<__m512i>(sizes), reinterpret<__m512i>(subnormals)));
  const Terms finite = sizes < 8 ? small : (sizes << 4) + in_exponent(120);
  return (sizes == 0x7f ? Terms{} + 0x7fc0 : finite) | (extended & 0x8000);
}

// Converts a tile into the reader's buffer, and lists its rows there.
inline void widen_float8_rows(const TileReader<float>& reader, Span keys, const BFloat16** rows) {
  const Float8* sources[kCpuTileKeys] = {};
  int64_t aheads[kCpuTileKeys];
  reader.locate(keys, sources, aheads);
  const int64_t stride = reader.layout().column;
  for (int64_t index = 0; index < keys.size(); ++index) {
    BFloat16* const target = reader.halves() + index * reader.pitch();
    const Float8* const later = sources[smaller(index + kRowsAhead, keys.size() - 1)];
    rows[index] = target;
    for (int64_t first = 0; first < reader.features(); first += kTerms) {
      const int64_t count = smaller(reader.features() - first, kTerms);
      const Float8* source = sources[index] + first * stride;
      Float8 gathered[kTerms];
      if (stride != 1) [[unlikely]] {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): locate() gave every key a row
        for (int64_t at = 0; at < count; ++at) gathered[at] = source[at * stride];
        source = gathered;
      }
      prefetch<1>(later + first * stride);
      const Terms terms = terms_of_float8(_mm256_maskz_loadu_epi8(first_terms(count), source));
      _mm512_mask_storeu_epi16(target + first, first_terms(count), reinterpret<__m512i>(terms));
    }
  }
}

// Reads rows kTerms at a time, times their power of two.
class TermReader {
 public:
  explicit TermReader(const SourceRows& source)
      : features_(source.features),
        stride_(source.stride),
        shift_(in_exponent(source.exponent)),
        lowest_(in_exponent(1 + larger(-source.exponent, 0))),
        limit_(in_exponent(255 - larger(source.exponent, 0))) {}

  // Right for regular elements. It only notes the range of the magnitudes, which is quick.
  ATTENTILE_INLINE PairVector hopefully(const BFloat16* row, int64_t first, int64_t ahead) {
    prefetch<kTerms>(row + first + ahead);
    const Terms terms = load_terms(row, first);
    const Terms sizes = terms & 0x7fff;
    const Terms below = sizes - 1;  // which puts a zero last
    below_least_ = below < below_least_ ? below : below_least_;
    most_ = sizes > most_ ? sizes : most_;
    return reinterpret<PairVector>(sizes == 0 ? terms : terms + shift_);
  }

  bool all_were_regular() const {
    return mask_of((below_least_ < lowest_ - 1) | (most_ >= limit_)) == 0;
  }

  // Irregular elements come out as zeros, and set their bits in `irregular`.
  PairVector carefully(const BFloat16* row, int64_t first, bool keep_non_finite,
                       __mmask32& irregular) const {
    const Terms terms = load_terms(row, first);
    const Terms sizes = terms & 0x7fff;
    const auto shifted = (sizes >= lowest_) & (sizes < limit_);
    const auto kept = keep_non_finite ? (sizes == 0) | (sizes >= in_exponent(255)) : sizes == 0;
    irregular |= mask_of(~(shifted | kept));
    return reinterpret<PairVector>(shifted ? terms + shift_ : kept ? terms : Terms{});
  }

 private:
  static ATTENTILE_INLINE __mmask32 mask_of(auto flags) {
    return _mm512_movepi16_mask(reinterpret<__m512i>(flags));
  }

  ATTENTILE_INLINE Terms load_terms(const BFloat16* row, int64_t first) const {
    if (stride_ != 1) [[unlikely]] {
      return gather_terms(row + first * stride_, stride_, features_ - first);
    }
    if (first + kTerms <= features_) return load_as<Terms>(row + first);
    return reinterpret<Terms>(
        _mm512_maskz_loadu_epi16(first_terms(features_ - first), row + first));
  }

  int64_t features_;
  int64_t stride_;
  Terms shift_;
  // The magnitudes that are normal numbers both before and after the shift.
  Terms lowest_;
  Terms limit_;
  Terms below_least_ = ~Terms{};
  Terms most_{};
};

// A vector of a row's features, without the power of two.
ATTENTILE_INLINE Vector<float> widened_at(const SourceRows& source, int64_t row, int64_t first) {
  return load_some<float>(source.rows[row] + first * source.stride, source.stride,
                          source.features - first);
}

// The same with zeros for the elements that pack_across kept.
inline Vector<float> irregular_at(const SourceRows& source, int64_t row, int64_t first) {
  __mmask32 irregular = 0;
  TermReader(source).carefully(source.rows[row], first, false, irregular);
  return _mm512_maskz_mov_ps(static_cast<__mmask16>(irregular), widened_at(source, row, first));
}

// Calls arrange(terms_at), which stores each terms_at(row, first feature) where it belongs, and
// calls it again if any element turns out to be irregular. In a dot product a number that is not
// finite spoils only its own results, and so may be kept.
template <typename Arrange>
ATTENTILE_INLINE void pack_with(const SourceRows& source, bool keep_non_finite, PackedPairs& packed,
                                const Arrange& arrange) {
  TermReader reader(source);
  packed.any_irregular = false;
  arrange([&](int64_t row, int64_t first) __attribute__((always_inline)) {
    return reader.hopefully(source.rows[row], first, source.aheads[row]);
  });
  if (reader.all_were_regular()) return;
  __builtin_memset(packed.irregular, 0, sizeof packed.irregular);
  arrange([&](int64_t row, int64_t first) __attribute__((noinline)) {
    __mmask32 irregular = 0;
    const PairVector terms =
        TermReader(source).carefully(source.rows[row], first, keep_non_finite, irregular);
    if (irregular != 0) packed.any_irregular = packed.irregular[row] = true;
    return terms;
  });
}

// As [row][pair of features], with zeros to the end of a vector.
inline void pack_along(const SourceRows& source, PackedPairs& packed) {
  const Span rows = source.present;
  const int64_t features = source.features;
  pack_with(
      source, true, packed,
      [ =, data = packed.data, pitch = packed.pitch ](const auto& terms_at)
          __attribute__((always_inline)) {
            for (int64_t row = rows.begin; row < rows.end; ++row) {
              for (int64_t first = 0; first < features; first += kTerms) {
                store(data + row * pitch + first / 2, terms_at(row, first));
              }
            }
          });
}

// Where pack_panels puts the strip of rows from `row` on.
ATTENTILE_INLINE Pair* strip_of(const PackedPairs& panels, int64_t row) {
  const int64_t within = row % kPanelRows<float>;
  return panels.data + (row - within) * panels.pitch + within;
}

// As [panel][pair of features][row of the panel]. Sets the pitch, to the pairs in a row.
inline void pack_panels(const SourceRows& source, PackedPairs& packed) {
  const int64_t rows = source.present.end;
  const int64_t features = source.features;
  packed.pitch = round_up(features, kTerms) / 2;
  pack_with(
      source, true, packed, [&](const auto& terms_at) __attribute__((always_inline)) {
        for (int64_t row = 0; row < rows; row += kLanes<float>) {
          Pair* const strip = strip_of(packed, row);
          for (int64_t first = 0; first < features; first += kTerms) {
            PairVector square[kLanes<float>];
            ATTENTILE_UNROLL
            for (int lane = 0; lane < kLanes<float>; ++lane) {
              square[lane] = terms_at(smaller(row + lane, rows - 1), first);
            }
            transpose<Pair>(square);
            ATTENTILE_UNROLL
            for (int pair = 0; pair < kLanes<float>; ++pair) {
              store(strip + (first / 2 + pair) * kPanelRows<float>, square[pair]);
            }
          }
        }
      });
}

// As [pair of rows][feature], for some pairs that hold all the rows.
inline void pack_across(const SourceRows& source, Span pairs, PackedPairs& packed) {
  const Span rows = source.present;
  const int64_t features = source.features;
  pack_with(
      source, false, packed,
      [ =, data = packed.data, pitch = packed.pitch ](const auto& terms_at)
          __attribute__((always_inline)) {
            for (int64_t row = 2 * pairs.begin; row < 2 * pairs.end; row += 2) {
              Pair* const target = data + row / 2 * pitch;
              for (int64_t first = 0; first < features; first += kTerms) {
                const PairVector even = rows.covers(row, 1) ? terms_at(row, first) : PairVector{};
                const PairVector odd =
                    rows.covers(row + 1, 1) ? terms_at(row + 1, first) : PairVector{};
                store(target + first, interleave<0>(even, odd));
                if (first + kTerms / 2 >= features) break;
                store(target + first + kTerms / 2, interleave<kTerms / 2>(even, odd));
              }
            }
          });
}

// AMX cannot read a transpose, so each square of what pack_across made is transposed where it lies.
inline void transpose_squares(const PackedPairs& packed, Span pairs, int64_t features) {
  const int64_t pitch = packed.pitch;
  for (int64_t pair = pairs.begin; pair < pairs.end; pair += kLanes<Pair>) {
    for (int64_t feature = 0; feature < features; feature += kLanes<Pair>) {
      Pair* const corner = packed.data + pair * pitch + feature;
      PairVector square[kLanes<Pair>];
      ATTENTILE_UNROLL
      for (int row = 0; row < kLanes<Pair>; ++row) square[row] = load(corner + row * pitch);
      transpose<Pair>(square);
      ATTENTILE_UNROLL
      for (int row = 0; row < kLanes<Pair>; ++row) store(corner + row * pitch, square[row]);
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
