// The feature maps, on registers that hold elements as they lie in memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/tile/feature_maps.cuh"

namespace attentile::cuda::products_kernels {

// With `value` in each of its elements.
template <typename Element>
ATTENTILE_DEVICE uint32_t word_of(float value) {
  if constexpr (std::is_same_v<Element, float>) {
    return __float_as_uint(value);
  } else {
    return pack_pair<Element>(value, value);
  }
}

// Keeps a NaN.
template <typename Element>
ATTENTILE_DEVICE uint32_t raised_to(uint32_t word, uint32_t floor) {
  if constexpr (std::is_same_v<Element, float>) {
    return __float_as_uint(max_or_nan(__uint_as_float(word), __uint_as_float(floor)));
  } else {
    using Pair = std::conditional_t<std::is_same_v<Element, Float16>, __half2, __nv_bfloat162>;
    const Pair pair =
        __hmax2_nan(reinterpret_cast<const Pair&>(word), reinterpret_cast<const Pair&>(floor));
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename Element>
ATTENTILE_DEVICE uint32_t elu_plus_one_of_word(uint32_t word) {
  if constexpr (std::is_same_v<Element, float>) {
    return __float_as_uint(elu_plus_one(__uint_as_float(word)));
  } else {
    const float2 pair = unpack_pair<Element>(word);
    return pack_pair<Element>(elu_plus_one(pair.x), elu_plus_one(pair.y));
  }
}

template <typename Element, int kCount>
ATTENTILE_DEVICE void map_words(FeatureMap map, uint32_t (&words)[kCount]) {
  if (map == FeatureMap::relu) {
#pragma unroll
    for (uint32_t& word : words) word = raised_to<Element>(word, 0);
  } else if (map == FeatureMap::elu_plus_one) {
#pragma unroll
    for (uint32_t& word : words) word = elu_plus_one_of_word<Element>(word);
  }
}

}  // namespace attentile::cuda::products_kernels
