// What the numbers in a float8 cache are multiplied by, to give the keys and the values.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/problem.hpp"
#include "base/host_device.hpp"

namespace attentile {

struct CacheScale {
  const float* of_heads = nullptr;  // the caller's, which may hold anything
  int64_t stride = 0;
  float uniform = 1;

  ATTENTILE_HOST_DEVICE float given(int64_t head) const {
    return of_heads != nullptr ? of_heads[head * stride] : uniform;
  }

  // Of a key head or a value head. NaN unless it is finite and above 0.
  ATTENTILE_HOST_DEVICE float at(int64_t head) const {
    const float scale = given(head);
    return scale > 0 && scale <= FLT_MAX ? scale : NAN;
  }
};

// Both are 1 for a cache of any other type.
struct CacheScales {
  CacheScale k;
  CacheScale v;
};

inline CacheScales cache_scales(const AttentionProblem& problem, const AttentionData& data) {
  const AttentionLayouts& layouts = problem.layouts;
  return {{static_cast<const float*>(data.k_scale), layouts.k_scale.head, problem.k_scale},
          {static_cast<const float*>(data.v_scale), layouts.v_scale.head, problem.v_scale}};
}

}  // namespace attentile
