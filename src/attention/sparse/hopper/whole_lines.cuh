// The L2 cache adds fastest to whole lines of 128 bytes, which no lane holds in an accumulator.
#pragma once

#include "attention/gpu/global_rows.cuh"

namespace attentile::cuda {

// The lanes of two neighbouring rows trade the 32 terms from `column` on, until eight of them have
// a line of one row. words[i] then holds four neighbouring terms of row i.
template <typename Terms>
ATTENTILE_DEVICE void trade_into_lines(const Terms& terms, int r, int column, unsigned lane,
                                       uint32_t (&words)[2][4]) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    words[i / 4][i % 4] = __float_as_uint(terms.at(r, column + i / 2 * 8 + i % 2));
#pragma unroll
  for (int i = 0; i < 4; ++i) exchange(words[i / 2][i % 2], words[i / 2][i % 2 + 2], lane, 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) exchange(words[0][i], words[1][i], lane, 4);
}

}  // namespace attentile::cuda
