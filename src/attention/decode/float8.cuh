// Where the scales of a float8 cache enter, and how queries are made fit to meet its keys.
//
// Hopper widens float8 to float16 four times as fast as to bfloat16, and both hold it exactly. So
// the products are in float16 for either type of queries.
#pragma once

#include <cfloat>

#include "attention/decode/task.cuh"
#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda::decode {

// Weights, which are at most 2^8, are multiplied by this so that float16 keeps more small ones.
inline constexpr float kWeightGain = 128;

// Each of these is NaN if the caller's scale is bad.
ATTENTILE_DEVICE float key_scale_of(const Parameters& call, int query_head) {
  return call.scales.k.at(call.k.heads_served.divide(query_head).quotient);
}
ATTENTILE_DEVICE float value_scale_of(const Parameters& call, int query_head) {
  return call.scales.v.at(call.v.heads_served.divide(query_head).quotient);
}

ATTENTILE_DEVICE bool has_bad_scale(const Parameters& call, int query_head) {
  return isnan(key_scale_of(call, query_head) + value_scale_of(call, query_head));
}

// A logit is (q * query_gain) . (a key's stored numbers) * logit_scale.
template <typename Tier>
struct ProductScales {
  float query_gain = 1;
  float logit_scale;  // NaN if the task is to take the exact route

  ATTENTILE_DEVICE ProductScales(const Parameters& call, const Task& task)
      : logit_scale(call.modifiers.scale) {
    if constexpr (Tier::kFloat8) {
      if (logit_scale == 0) return;
      logit_scale *= key_scale_of(call, task.first_head);
      // The same rule as the host's for the scale alone.
      const float size = fabsf(logit_scale);
      if (size < 1e-20F || size > 1e20F || call.modifiers.softcap.cap > size * (FLT_MAX / 16))
        logit_scale = NAN;
      if constexpr (!Tier::kFloat32) {
        // A query then overflows only if it makes a logit of 1024 with a stored 1. What it loses
        // to underflow moves a logit by less than 2^-21 for each feature.
        query_gain = __uint_as_float(__float_as_uint(size) & 0x7f800000U) * 64;
        logit_scale /= query_gain;
      }
    }
  }
};

// For a whole block, on the queries in shared memory. They become float16, and NaN where that
// overflows. Each 16 features are reordered, because a thread holds four neighbouring features of
// a key where the tensor cores expect two pairs that are eight apart.
ATTENTILE_DEVICE void adapt_queries(char* queries, int bytes, ElementType type, float gain) {
  const auto convert = [&](uint32_t word) {
    const float2 pair =
        type == ElementType::float16 ? unpack_pair<Float16>(word) : unpack_pair<BFloat16>(word);
    const uint32_t halves = pack_pair<Float16>(pair.x * gain, pair.y * gain);
    return add_times_zero<Float16>(halves, halves);
  };
#pragma unroll 1
  for (int byte = threadIdx.x * 32; byte < bytes; byte += kThreads * 32) {
    const int swapped = byte / kPanelRowBytes % 2 * 16;  // by the swizzle of odd rows
    auto& first = *reinterpret_cast<uint4*>(queries + (byte ^ swapped));
    auto& second = *reinterpret_cast<uint4*>(queries + (byte ^ swapped ^ 16));
    const uint4 low = first;
    const uint4 high = second;
    first = {convert(low.x), convert(low.z), convert(high.x), convert(high.z)};
    second = {convert(low.y), convert(low.w), convert(high.y), convert(high.w)};
  }
}

}  // namespace attentile::cuda::decode
