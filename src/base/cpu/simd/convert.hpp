// Vectors to and from the types that tensors are stored in.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cpu/simd/vector.hpp"
#include "base/float8.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Boolean : uint8_t {};

using Halves = LanesOf<uint16_t, float>;

ATTENTILE_INLINE VectorBits<float> zero_extend(Halves halves) {
  // GCC 12 would convert each half of the vector apart.
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  return reinterpret<VectorBits<float>>(
      _mm512_maskz_cvtepu16_epi32(0xffff, reinterpret<__m256i>(halves)));
#elif defined(__AVX2__) && ATTENTILE_VECTOR_BYTES == 32
  return reinterpret<VectorBits<float>>(_mm256_cvtepu16_epi32(reinterpret<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, VectorBits<float>);
#endif
}

ATTENTILE_INLINE Vector<float> from_float16(Halves halves) {
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xffff, reinterpret<__m256i>(halves));
#elif defined(__F16C__) && ATTENTILE_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(reinterpret<__m128i>(halves));
#elif defined(__aarch64__) && ATTENTILE_VECTOR_BYTES == 16
  return vcvt_f32_f16(reinterpret<float16x4_t>(halves));
#else
  const VectorBits<float> bits = zero_extend(halves);
  const VectorBits<float> exponent = bits & 0x7c00U;
  const VectorBits<float> normal = ((bits & 0x7fffU) << 13) + (112U << 23);
  // A subnormal is read with an implicit one, which is then taken off: no float is ever denormal.
  const auto subnormal = bits_of(reinterpret<Vector<float>>(normal + (1U << 23)) - 0x1p-14F);
  const VectorBits<float> finite = exponent == 0U ? subnormal : normal;
  const VectorBits<float> magnitude = exponent == 0x7c00U ? normal + (112U << 23) : finite;
  return reinterpret<Vector<float>>(magnitude | (bits & 0x8000U) << 16);
#endif
}

// Rounds to nearest, ties to even, as does to_bfloat16.
ATTENTILE_INLINE Halves to_float16(Vector<float> value) {
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  return reinterpret<Halves>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && ATTENTILE_VECTOR_BYTES == 32
  return reinterpret<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__) && ATTENTILE_VECTOR_BYTES == 16
  return reinterpret<Halves>(vcvt_f16_f32(value));
#else
  const Vector<float> size = absolute(value);
  const VectorBits<float> bits = bits_of(size);
  const VectorBits<float> normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
  // Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
  const VectorBits<float> subnormal = bits_of(size + 0.5F) - bits_of(splat(0.5F));
  const VectorBits<float> infinite = VectorBits<float>{} + 0x7c00U;
  VectorBits<float> result = size < 0x1p-14F ? subnormal : normal;
  result = size < 0x1p16F ? result : infinite;
  result = bits > 0x7f800000U ? infinite | 0x200U : result;
  return __builtin_convertvector(result | sign_bits(value) >> 16, Halves);
#endif
}

ATTENTILE_INLINE Halves to_bfloat16(Vector<float> value) {
  const VectorBits<float> bits = bits_of(value);
  const VectorBits<float> rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  const auto is_nan = bits_of(absolute(value)) > 0x7f800000U;
  return __builtin_convertvector((is_nan ? bits | 0x400000U : rounded) >> 16, Halves);
}

// Seven bits up, a float8 is the float16 of 1/256 its value. Its NaN carries into the bit that
// completes float16's exponent.
ATTENTILE_INLINE Vector<float> from_float8s(LanesOf<int8_t, float> codes) {
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  const auto extended = reinterpret<Halves>(_mm256_cvtepi8_epi16(reinterpret<__m128i>(codes)));
#else
  const auto extended = __builtin_convertvector(codes, Halves);
#endif
  const Halves bits = extended << 7 & 0xbf80;
  return from_float16(bits | ((bits + 0x80) & 0x4000)) * 256.0F;
}

// A Boolean becomes zero if it is false, and something else if it is true.
template <typename Real, typename Stored>
ATTENTILE_INLINE Vector<Real> load_widened(const Stored* source) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return from_float16(load_as<Halves>(source));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return reinterpret<Vector<float>>(zero_extend(load_as<Halves>(source)) << 16);
  } else if constexpr (std::is_same_v<Stored, Float8> && std::is_same_v<Real, float>) {
    return from_float8s(load_as<LanesOf<int8_t, float>>(source));
  } else if constexpr (std::is_same_v<Stored, Float8>) {
    Vector<Real> numbers{};
    for (int lane = 0; lane < kLanes<Real>; ++lane) numbers[lane] = from_float8(source[lane]);
    return numbers;
  } else if constexpr (std::is_same_v<Stored, Boolean>) {
    const auto bytes = load_as<LanesOf<uint8_t, Real>>(source);
    const auto halves = __builtin_convertvector(bytes, LanesOf<uint16_t, Real>);
    return __builtin_convertvector(__builtin_convertvector(halves, LanesOf<int32_t, Real>),
                                   Vector<Real>);
  } else {
    return __builtin_convertvector(load_as<LanesOf<Stored, Real>>(source), Vector<Real>);
  }
}

template <typename Real, typename Stored>
ATTENTILE_INLINE void store_narrowed(Stored* target, Vector<Real> value) {
  const auto write = [&](auto narrowed) { __builtin_memcpy(target, &narrowed, sizeof narrowed); };
  if constexpr (std::is_same_v<Stored, Float16>) {
    write(to_float16(value));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    write(to_bfloat16(value));
  } else {
    write(__builtin_convertvector(value, LanesOf<Stored, Real>));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
