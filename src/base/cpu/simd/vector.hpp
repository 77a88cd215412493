// The compiler's vector types, at the width of the instruction set being built.
//
// Code that includes this is compiled once for each instruction set, and lives in the namespace
// ATTENTILE_ISA. It must call no inline function from outside that namespace (the standard
// library's included) unless it is always inlined: the linker keeps one copy of such a function,
// and might keep the one with instructions that the processor lacks.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/host_device.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if !defined(ATTENTILE_ISA)
#define ATTENTILE_ISA baseline
#endif

// Tests may choose a width that the processor lacks, to run the same logic on narrower registers.
#if !defined(ATTENTILE_VECTOR_BYTES)
#if defined(__AVX512F__)
#define ATTENTILE_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define ATTENTILE_VECTOR_BYTES 32
#else
#define ATTENTILE_VECTOR_BYTES 16
#endif
#endif

#define ATTENTILE_INLINE inline __attribute__((always_inline))
// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define ATTENTILE_UNROLL _Pragma("GCC unroll 32")

namespace attentile::cpu::ATTENTILE_ISA {

inline constexpr int kVectorBytes = ATTENTILE_VECTOR_BYTES;

// Real is float or double.
template <typename Real>
inline constexpr int64_t kLanes = kVectorBytes / sizeof(Real);

template <typename T, int64_t kCount>
struct VectorType {
  using Type __attribute__((vector_size(kCount * sizeof(T)))) = T;
  using Unaligned __attribute__((vector_size(kCount * sizeof(T)), aligned(sizeof(T)))) = T;
};

// One T for each lane of a vector of Real.
template <typename T, typename Real>
using LanesOf = typename VectorType<T, kLanes<Real>>::Type;

template <typename Real>
using Vector = LanesOf<Real, Real>;

// Unsigned integers as wide as Real.
template <typename Real>
using VectorBits = LanesOf<std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>, Real>;

template <typename V>
using ScalarOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <typename Real>
inline constexpr Real kInfinity = static_cast<Real>(__builtin_inf());

template <typename Real>
inline constexpr Real kLargest = static_cast<Real>(sizeof(Real) == 4 ? __FLT_MAX__ : __DBL_MAX__);

template <typename To, typename From>
ATTENTILE_INLINE To reinterpret(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Real>
ATTENTILE_INLINE Vector<Real> splat(Real value) {
  return value - Vector<Real>{};  // unlike adding, this keeps the sign of a zero
}

// Loads and stores need no alignment.
template <typename V>
ATTENTILE_INLINE V load_as(const void* source) {
  V result;
  __builtin_memcpy(&result, source, sizeof result);
  return result;
}

template <typename Real>
ATTENTILE_INLINE Vector<Real> load(const Real* source) {
  return load_as<Vector<Real>>(source);
}

// As a vector, not as bytes, so the compiler knows that no index or pointer changes.
template <typename Real>
ATTENTILE_INLINE void store(Real* target, Vector<Real> value) {
  using Unaligned = typename VectorType<Real, kLanes<Real>>::Unaligned;
  *static_cast<Unaligned*>(static_cast<void*>(target)) = value;
}

inline constexpr int64_t kCacheLineBytes = 64;

// Brings kCount elements into the second-level cache. They need not exist.
template <int64_t kCount, typename Stored>
ATTENTILE_INLINE void prefetch(const Stored* first) {
  ATTENTILE_UNROLL
  for (int64_t index = 0; index < kCount; index += kCacheLineBytes / sizeof(Stored)) {
    __builtin_prefetch(first + index, 0, 2);
  }
}

// a * b + c, rounded once where the hardware can. Nothing else is fused (-ffp-contract=off), so
// an expression rounds the same way wherever it is inlined.
template <typename V>
ATTENTILE_INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(ScalarOf<V>) == 4;
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  if constexpr (kSingle) {
    return _mm512_fmadd_ps(a, b, c);
  } else {
    return _mm512_fmadd_pd(a, b, c);
  }
#elif defined(__FMA__) && ATTENTILE_VECTOR_BYTES == 32
  if constexpr (kSingle) {
    return _mm256_fmadd_ps(a, b, c);
  } else {
    return _mm256_fmadd_pd(a, b, c);
  }
#elif defined(__aarch64__) && ATTENTILE_VECTOR_BYTES == 16
  if constexpr (kSingle) {
    return vfmaq_f32(c, a, b);
  } else {
    return vfmaq_f64(c, a, b);
  }
#else
  return a * b + c;
#endif
}

// The larger of the two; NaN if `value` is.
template <typename V>
ATTENTILE_INLINE V at_least(V value, V floor) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(ScalarOf<V>) == 4;
#if defined(__AVX2__) && ATTENTILE_VECTOR_BYTES == 32
  // GCC makes a comparison and a blend of the expression below when `floor` is a constant.
  if constexpr (kSingle) return _mm256_max_ps(floor, value);
#elif defined(__x86_64__) && ATTENTILE_VECTOR_BYTES == 16
  if constexpr (kSingle) return _mm_max_ps(floor, value);
#endif
  return floor > value ? floor : value;
}

template <typename V>
ATTENTILE_INLINE auto bits_of(V value) {
  return reinterpret<VectorBits<ScalarOf<V>>>(value);
}

template <typename V>
ATTENTILE_INLINE auto sign_bits(V value) {
  return bits_of(value) & bits_of(-V{});
}

template <typename V>
ATTENTILE_INLINE V absolute(V value) {
  return reinterpret<V>(bits_of(value) ^ sign_bits(value));
}

template <typename V>
ATTENTILE_INLINE auto is_finite(V value) {
  return absolute(value) <= splat(kLargest<ScalarOf<V>>);
}

// Of a row that is padded to whole vectors.
template <typename Real>
ATTENTILE_INLINE void scale_row(Real* row, int64_t count, double factor) {
  const auto by = static_cast<Real>(factor);
  for (int64_t at = 0; at < count; at += kLanes<Real>) store(row + at, load(row + at) * by);
}

template <typename Real>
void fill_zeros(Real* target, int64_t count) {
  if (count > 0) __builtin_memset(target, 0, static_cast<uint64_t>(count) * sizeof(Real));
}

template <typename V>
ATTENTILE_INLINE ScalarOf<V> sum_of_lanes(V value) {
  ScalarOf<V> sum = 0;
  for (int64_t lane = 0; lane < kLanes<ScalarOf<V>>; ++lane) sum += value[lane];
  return sum;
}

// Of a matrix whose rows are padded to whole vectors with finite values.
template <typename Real>
bool all_finite(const Real* matrix, int64_t rows, int64_t columns, int64_t pitch) {
  VectorBits<Real> spoiled{};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes<Real>) {
      const Vector<Real> value = load(matrix + row * pitch + column);
      spoiled |= bits_of(value * Real{0});
    }
  }
  return sum_of_lanes(reinterpret<Vector<Real>>(spoiled)) == 0;
}

// A flag that any worker may raise.
class SharedFlag {
 public:
  void raise() { __atomic_store_n(&raised_, true, __ATOMIC_RELAXED); }
  bool raised() const { return raised_; }

 private:
  bool raised_ = false;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
