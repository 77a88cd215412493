// Vectors of 16 bytes of any floating-point type, to and from float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

template <typename Element>
inline constexpr int kVectorWidth = 16 / sizeof(Element);

template <typename Element>
ATTENTILE_DEVICE void unpack_vector(const uint4& vector, float (&values)[kVectorWidth<Element>]) {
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

}  // namespace attentile::cuda
