// The last step for results that were added up in float32 in the workspace.
#pragma once

#include <type_traits>

#include "attention/gpu/alarm.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::listed {

// The type of the KeySums. Every query may add to one key, and the roundings of so many additions
// in float32 would be too much for a float32 result.
template <typename Element>
using KeySum = std::conditional_t<sizeof(Element) == 4, double, float>;

inline constexpr int kQuad = 4;  // floats in a vector

ATTENTILE_DEVICE void add_to(float4& sum, float4 term, float weight = 1) {
  sum = {fmaf(term.x, weight, sum.x), fmaf(term.y, weight, sum.y), fmaf(term.z, weight, sum.z),
         fmaf(term.w, weight, sum.w)};
}

// Stores this thread's r-th row of a tile as it is, from `first_column` of the row on.
template <int kColumns>
ATTENTILE_DEVICE void store_unrounded(float* row, int columns, const Accumulator<kColumns>& tile,
                                      int r, int first_column) {
  const int first = first_column + thread_first_column();
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    if (first + column < columns)
      *reinterpret_cast<float2*>(row + first + column) = {tile.at(r, column),
                                                          tile.at(r, column + 1)};
  }
}

// Rounds and stores four neighbouring results, and raises the alarm unless they are finite.
template <typename Element>
ATTENTILE_DEVICE void store_quad(Element* target, float4 sums, float factor, Alarm alarm) {
  sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  FiniteCheck<Element> check;
  if constexpr (sizeof(Element) == 2) {
    const uint2 words{pack_pair<Element>(sums.x, sums.y), pack_pair<Element>(sums.z, sums.w)};
    *reinterpret_cast<uint2*>(target) = words;
    check.add(words.x, words.y);
  } else {
    *reinterpret_cast<float4*>(target) = sums;
    check.add(__float_as_uint(sums.x), __float_as_uint(sums.y), __float_as_uint(sums.z),
              __float_as_uint(sums.w));
  }
  if (check.failed()) raise_alarm(alarm);
}

}  // namespace attentile::cuda::listed
