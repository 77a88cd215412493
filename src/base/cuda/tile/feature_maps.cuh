// The feature maps and their slopes, on numbers and on words that hold elements as they are stored.
#pragma once

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/feature_map.hpp"

namespace attentile::cuda {

// Keeps a NaN.
ATTENTILE_DEVICE float elu_plus_one(float x) { return x < 0 ? fast_exp2(x * kLog2E) : x + 1; }

ATTENTILE_DEVICE float mapped(FeatureMap map, float x) {
  if (map == FeatureMap::relu) return max_or_nan(x, 0);
  return map == FeatureMap::elu_plus_one ? elu_plus_one(x) : x;
}

// The slopes are never NaN for a NaN input, which may be a key past its length.
ATTENTILE_DEVICE float times_relu_slope(float gradient, float x) { return x <= 0 ? 0 : gradient; }
ATTENTILE_DEVICE float times_elu_slope(float gradient, float x) {
  return gradient * fast_exp2(fminf(x, 0) * kLog2E);
}

// For a map that is not `none`.
ATTENTILE_DEVICE float times_slope(FeatureMap map, float gradient, float x) {
  return map == FeatureMap::relu ? times_relu_slope(gradient, x) : times_elu_slope(gradient, x);
}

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

}  // namespace attentile::cuda
