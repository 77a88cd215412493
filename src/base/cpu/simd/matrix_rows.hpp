// One item of a batch of matrices of any floating-point type, as runs along its rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/simd/run.hpp"
#include "base/matrix_batch.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

class MatrixRows {
 public:
  MatrixRows(const MatrixBatch& matrix, const MatrixItems& items, int64_t item)
      : origin_{static_cast<std::byte*>(matrix.data) +
                    items.offset(matrix.layout, item) * size_of(matrix.layout.type),
                matrix.layout.type, matrix.layout.column},
        row_bytes_(matrix.layout.row * size_of(matrix.layout.type)) {}

  Run at(int64_t row, int64_t column) const {
    Run run = origin_.from(column);
    run.data += row * row_bytes_;
    return run;
  }

 private:
  Run origin_;
  int64_t row_bytes_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
