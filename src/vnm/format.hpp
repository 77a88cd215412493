// The stored form of a V:N:M matrix: a 2:4 matrix of the gathered columns, and a list of those.
#pragma once

#include <cstdint>

#include "base/matrix_batch.hpp"

namespace attentile::vnm {

inline constexpr int kWordGroups = 8;
// Positions 0 and 1 in every group.
inline constexpr uint32_t kFirstPairs = 0x44444444U;

// Products go through the gathered columns a step at a time.
inline constexpr int kStepColumns = 64;
inline constexpr int kStepValues = kStepColumns / 2;
inline constexpr int kStepWords = kStepColumns / 4 / kWordGroups;

struct Format {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t v = 1;
  int64_t m = 4;
  int64_t gathered = 0;  // columns that a block of rows keeps

  ATTENTILE_HOST_DEVICE int64_t groups() const { return (gathered + 3) / 4; }
  ATTENTILE_HOST_DEVICE int64_t kept() const {
    return gathered / 4 * 2 + smaller<int64_t>(gathered % 4, 2);
  }
  ATTENTILE_HOST_DEVICE int64_t words() const { return ceil_div<int64_t>(groups(), kWordGroups); }
  ATTENTILE_HOST_DEVICE int64_t blocks() const { return ceil_div(rows, v); }
  ATTENTILE_HOST_DEVICE int64_t steps() const { return ceil_div<int64_t>(gathered, kStepColumns); }
  ATTENTILE_HOST_DEVICE bool gathers() const { return m != 4; }
};

// One of a call's matrices. A dense one has only values, and is never `transposed`.
struct Operand {
  Format format;
  MatrixBatch values;
  MatrixBatch positions;
  MatrixBatch columns;
  bool transposed = false;

  ATTENTILE_HOST_DEVICE bool sparse() const { return positions.layout.present(); }
  int64_t seen_rows() const { return transposed ? format.width : format.rows; }
  int64_t seen_columns() const { return transposed ? format.rows : format.width; }

  Operand flipped() const {
    Operand result = *this;
    if (sparse()) {
      result.transposed = !transposed;
    } else {
      result.format.rows = format.width;
      result.format.width = format.rows;
      result.values = values.transposed();
    }
    return result;
  }
};

// Which elements of one item are kept. The caller's numbers may be anything.
struct SparsityPattern {
  Format format;
  MatrixItem<uint32_t> positions;
  MatrixItem<int32_t> columns;

  ATTENTILE_HOST_DEVICE SparsityPattern(const Operand& matrix, const MatrixItems& items,
                                        int64_t item)
      : format(matrix.format),
        positions(matrix.positions.item<uint32_t>(items, item)),
        columns(matrix.columns.item<int32_t>(items, item)) {}

  // A word of positions, in which groups past the row's last read as 0 and 1.
  ATTENTILE_HOST_DEVICE uint32_t word(int64_t row, int64_t index) const {
    const int64_t groups = format.groups() - index * kWordGroups;
    if (groups <= 0) return kFirstPairs;
    const uint32_t stored = positions(row, index);
    if (groups >= kWordGroups) return stored;
    const uint32_t past = ~0U << (4 * groups);
    return (stored & ~past) | (kFirstPairs & past);
  }

  // Whether each pair of such a word ascends, and names columns that its group has.
  ATTENTILE_HOST_DEVICE bool is_valid(uint32_t bits, int64_t index) const {
    constexpr uint32_t kLow = 0x33333333U;
    const uint32_t ascending = (bits >> 2 & kLow) + kLow - (bits & kLow);
    const auto last_has = static_cast<uint32_t>(format.gathered % 4);
    const int64_t last = format.gathered / 4;
    const bool beyond = last_has != 0 && last / kWordGroups == index &&
                        (bits >> (last % kWordGroups * 4 + 2) & 3) >= larger(last_has, 2U);
    return (ascending & kFirstPairs) == kFirstPairs && !beyond;
  }

  // The column that a block of rows gathers into `slot`; -1 if it is out of place.
  ATTENTILE_HOST_DEVICE int64_t column(int64_t block, int64_t slot) const {
    if (!format.gathers()) return slot;
    const int64_t first = slot / 4 * format.m;
    const int64_t lowest =
        slot % 4 == 0 ? first : larger(first, int64_t{columns(block, slot - 1)} + 1);
    const int64_t found = columns(block, slot);
    return found >= lowest && found < smaller(first + format.m, format.width) ? found : -1;
  }

  // The column of a row's value; -1 if the pattern is not valid there.
  ATTENTILE_HOST_DEVICE int64_t column_of_value(int64_t row, int64_t block, int64_t value) const {
    const int64_t group = value / 2;
    const uint32_t pair = positions(row, group / kWordGroups) >> (group % kWordGroups * 4);
    const int64_t slot = group * 4 + (pair >> (value % 2 * 2) & 3);
    const bool valid = (pair & 3) < (pair >> 2 & 3) && slot < format.gathered;
    return valid ? column(block, slot) : -1;
  }
};

}  // namespace attentile::vnm
