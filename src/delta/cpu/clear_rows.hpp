// Writes the zeros of tokens that belong to no sequence, or to one that is skipped.
#pragma once

#include "base/cpu/simd/tensor_rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The rows from `begin` up to `end` of the first so many heads.
inline void clear_rows(const TensorRows& tensor, int64_t heads, int64_t begin, int64_t end,
                       int64_t columns) {
  const int64_t together = tensor.layout().column == 1 ? columns : 1;
  const auto bytes = static_cast<uint64_t>(together * size_of(tensor.layout().type));
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t column = 0; column < columns; column += together) {
        __builtin_memset(tensor.row(head, row, column).data, 0, bytes);
      }
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
