// Reading and writing one row of a tensor, whatever its type and stride.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/cpu/simd/convert.hpp"
#include "base/cpu/simd/shuffle.hpp"
#include "base/cpu/simd/vector.hpp"
#include "base/element_type.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// Evenly spaced elements.
struct Run {
  std::byte* data;
  ElementType type;
  int64_t stride;

  Run from(int64_t index) const { return {data + index * stride * size_of(type), type, stride}; }

  template <typename Stored>
  Stored* as() const {
    return static_cast<Stored*>(static_cast<void*>(data));
  }
};

// Calls visit.operator()<Stored>() for a floating-point type that is no wider than Real.
template <typename Real, typename Visit>
ATTENTILE_INLINE void with_stored_type(ElementType type, const Visit& visit) {
  if (type == ElementType::float32) {
    visit.template operator()<float>();
  } else if constexpr (std::is_same_v<Real, double>) {
    visit.template operator()<double>();
  } else if (type == ElementType::float16) {
    visit.template operator()<Float16>();
  } else {
    visit.template operator()<BFloat16>();
  }
}

// Calls visit.operator()<Real>() with the type that sums are kept in.
template <typename Visit>
ATTENTILE_INLINE auto with_wide_type(ElementType type, const Visit& visit) {
  if (type == ElementType::float64) return visit.template operator()<double>();
  return visit.template operator()<float>();
}

// Calls visit(infinity) with the bits of the type's infinity, as an unsigned integer of its size.
template <typename Visit>
ATTENTILE_INLINE auto with_bits(ElementType type, const Visit& visit) {
  if (size_of(type) == 2)
    return visit(static_cast<uint16_t>(type == ElementType::float16 ? 0x7c00 : 0x7f80));
  return size_of(type) == 4 ? visit(uint32_t{0x7f800000}) : visit(uint64_t{0x7ff} << 52);
}

#if defined(__AVX512BW__) && ATTENTILE_VECTOR_BYTES == 64
// The bytes of the first `count` elements, of at most a vector of Real.
template <typename Real, typename Stored>
ATTENTILE_INLINE __mmask64 mask_of_first(int64_t count) {
  static_assert(sizeof(Stored) <= sizeof(Real));
  const int64_t bytes = clamped<int64_t>(count, 0, kLanes<Real>) * int64_t{sizeof(Stored)};
  return bytes == 64 ? ~__mmask64{0} : (__mmask64{1} << bytes) - 1;
}
#endif

template <typename Real, typename Stored>
Vector<Real> gather(const Stored* source, int64_t stride, int64_t count) {
  Stored lanes[kLanes<Real>] = {};
  for (int64_t lane = 0; lane < smaller(count, kLanes<Real>); ++lane) {
    lanes[lane] = source[lane * stride];
  }
  return load_widened<Real>(lanes);
}

// The reverse, for at most a vector of elements.
template <typename Real, typename Stored>
ATTENTILE_INLINE void scatter(Vector<Real> value, Stored* target, int64_t stride, int64_t count) {
  Stored lanes[kLanes<Real>];
  store_narrowed<Real>(lanes, value);
#if defined(__AVX512BW__) && ATTENTILE_VECTOR_BYTES == 64
  if (stride == 1) {
    const __mmask64 mask = mask_of_first<Real, Stored>(count);
    if constexpr (sizeof lanes == 64)
      return _mm512_mask_storeu_epi8(target, mask, load_as<__m512i>(lanes));
    if constexpr (sizeof lanes == 32)
      return _mm256_mask_storeu_epi8(target, static_cast<__mmask32>(mask), load_as<__m256i>(lanes));
  }
#endif
  for (int64_t lane = 0; lane < smaller(count, kLanes<Real>); ++lane) {
    target[lane * stride] = lanes[lane];
  }
}

// The first vector of `count` elements; lanes past them are zero.
template <typename Real, typename Stored>
ATTENTILE_INLINE Vector<Real> load_some(const Stored* source, int64_t stride, int64_t count) {
  if (stride == 1 && count >= kLanes<Real>) [[likely]] {
    return load_widened<Real>(source);
  }
#if defined(__AVX512BW__) && ATTENTILE_VECTOR_BYTES == 64
  // Gathering would stall: a load must wait until the lanes that were stored reach the cache.
  if (stride == 1) [[likely]] {
    const __m512i bytes = _mm512_maskz_loadu_epi8(mask_of_first<Real, Stored>(count), source);
    return load_widened<Real>(static_cast<const Stored*>(static_cast<const void*>(&bytes)));
  }
#endif
  return gather<Real>(source, stride, count);
}

// Each part of kPart vectors is summed in Real, so that rounding errors hardly grow with length.
template <typename Real, int64_t kPart, typename Stored>
ATTENTILE_INLINE double dot_product(const Stored* x, const Stored* y, int64_t count) {
  constexpr int64_t kWidth = kLanes<Real>;
  double total = 0;
  for (int64_t index = 0; index < count;) {
    const int64_t end = smaller(index + kPart * kWidth, count);
    Vector<Real> sum{};
    for (; index < end; index += kWidth) {
      sum = multiply_add(load_some<Real>(x + index, 1, end - index),
                         load_some<Real>(y + index, 1, end - index), sum);
    }
    total += sum_of_lanes(sum);
  }
  return total;
}

// Pads `target` with zeros to a whole vector. Prefetches what lies `ahead` of the source.
template <typename Real, typename Stored>
ATTENTILE_INLINE void widen(const Stored* source, int64_t stride, int64_t count, Real* target,
                            int64_t ahead = 0) {
  const int64_t whole = stride == 1 ? count - count % kLanes<Real> : 0;
  int64_t index = 0;
  for (; index < whole; index += kLanes<Real>) {
    prefetch<kLanes<Real>>(source + ahead + index);
    store(target + index, load_widened<Real>(source + index));
  }
  for (; index < count; index += kLanes<Real>) {
    prefetch<1>(source + ahead + index * stride);
    store(target + index, load_some<Real>(source + index * stride, stride, count - index));
  }
}

template <typename Real>
void read_run(Run run, int64_t count, Real* target) {
  with_stored_type<Real>(
      run.type, [&]<typename Stored>() { widen(run.as<Stored>(), run.stride, count, target); });
}

template <typename Real>
Real read_first(Run run) {
  Real lanes[kLanes<Real>];
  read_run(run, 1, lanes);
  return lanes[0];
}

// Writes source * factor. `source` is read in whole vectors.
template <typename Real>
void write_run(const Real* source, int64_t count, Real factor, Run run) {
  with_stored_type<Real>(run.type, [&]<typename Stored>() {
    auto* const target = run.as<Stored>();
    for (int64_t index = 0; index < count; index += kLanes<Real>) {
      const Vector<Real> value = load(source + index) * factor;
      if (run.stride == 1 && count - index >= kLanes<Real>) {
        store_narrowed<Real>(target + index, value);
      } else {
        scatter<Real>(value, target + index * run.stride, run.stride, count - index);
      }
    }
  });
}

template <typename Real>
void write_first(Real value, Run run) {
  const Real lanes[kLanes<Real>] = {value};
  write_run<Real>(lanes, 1, 1, run);
}

// Calls visit(i, vector) for each i below `count`, with element i of runs[lane] in each lane.
template <typename Real, typename Stored, typename Visit>
ATTENTILE_INLINE void for_each_column_as(const Run* runs, int64_t count, const Visit& visit) {
  const int64_t stride = runs[0].stride;
  for (int64_t first = 0; first < count; first += kLanes<Real>) {
    Vector<Real> square[kLanes<Real>];
    ATTENTILE_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      square[lane] =
          load_some<Real>(runs[lane].as<Stored>() + first * stride, stride, count - first);
    }
    transpose<Real>(square);
    ATTENTILE_UNROLL
    for (int index = 0; index < kLanes<Real>; ++index) {
      if (first + index < count) visit(first + index, square[index]);
    }
  }
}

template <typename Real, typename Visit>
void for_each_column(const Run* runs, int64_t count, const Visit& visit) {
  with_stored_type<Real>(runs[0].type, [&]<typename Stored>() {
    for_each_column_as<Real, Stored>(runs, count, visit);
  });
}

// The other way round, for `count` vectors that lie `pitch` apart. Calls visit(lane, i, vector)
// with that lane of the vectors from i on, and zeros past the last.
template <typename Real, typename Visit>
void for_each_lane(const Real* vectors, int64_t pitch, int64_t count, const Visit& visit) {
  for (int64_t first = 0; first < count; first += kLanes<Real>) {
    Vector<Real> square[kLanes<Real>];
    ATTENTILE_UNROLL
    for (int index = 0; index < kLanes<Real>; ++index) {
      const bool inside = first + index < count;
      square[index] = inside ? load(vectors + (first + index) * pitch) : Vector<Real>{};
    }
    transpose<Real>(square);
    ATTENTILE_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) visit(lane, first, square[lane]);
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
