// Vectors of 16 bytes of any floating-point type, to and from float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda {

template <typename Element>
ATTENTILE_DEVICE void unpack_vector(const uint4& vector, float (&values)[Vector<Element>::kWidth]) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<Element, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<Element>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

// Stores a multiple of 16 bytes.
template <typename Element, int kCount>
ATTENTILE_DEVICE void store_vectors(Element* target, const float (&values)[kCount]) {
  if constexpr (std::is_same_v<Element, float>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(target + i) = {values[i], values[i + 1], values[i + 2],
                                                values[i + 3]};
    }
  } else {
    const auto pair = [&](int i) { return pack_pair<Element>(values[i], values[i + 1]); };
    *reinterpret_cast<uint4*>(target) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// Stores the first `count` values `stride` apart, as vectors where it can.
template <typename Element, int kCount>
ATTENTILE_DEVICE void store_strided(Element* target, int64_t stride, int64_t count,
                                    const float (&values)[kCount]) {
  if (count >= kCount && stride == 1 && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
    return store_vectors(target, values);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) target[i * stride] = Element(values[i]);
  }
}

// The reverse, with zeros after the first `count`.
template <typename Element, int kCount>
ATTENTILE_DEVICE void load_strided(const Element* source, int64_t stride, int64_t count,
                                   float (&values)[kCount]) {
  constexpr int kWidth = Vector<Element>::kWidth;
  if (count >= kCount && stride == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
#pragma unroll
    for (int first = 0; first < kCount; first += kWidth) {
      const Vector<Element> vector = *reinterpret_cast<const Vector<Element>*>(source + first);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[first + i] = static_cast<float>(vector.elements[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = i < count ? static_cast<float>(source[i * stride]) : 0;
}

}  // namespace attentile::cuda
