// Sums the elements of a product that are not finite again, in float64.
#pragma once

#include <cstdint>

#include "products/cpu/packing.hpp"

namespace attentile::cpu::ATTENTILE_ISA::products_kernels {

// For one item of a product whose sums are float32.
class WideSums {
 public:
  WideSums(const products::Product& product, const products::ProductData& data,
           const products::Operands<int64_t>& item)
      : product_(product), data_(data), item_(item) {}

  [[gnu::noinline]] void replace_non_finite(Span rows, Span columns) const {
    if (product_.terms == 0 || product_.summands.count == 0) return;
    for (int64_t first = columns.begin; first < columns.end; first += kRun) {
      replace_in_run(rows, {first, smaller(first + kRun, columns.end)});
    }
  }

 private:
  static constexpr int64_t kRun = 64;

  Matrix matrix(std::byte* data, int64_t offset, const products::MatrixLayout& layout) const {
    return {data + offset * size_of(product_.type), product_.type, layout};
  }
  Matrix left(int64_t offset) const {
    return matrix(data_.left, item_.left + offset, product_.layouts.left);
  }
  Matrix right(int64_t offset) const {
    return matrix(data_.right, item_.right + offset, product_.layouts.right);
  }

  // Every row that has any term has this one. Where it is NaN the result is right as it is, so
  // inputs that are full of NaN cost little.
  bool common_term_is_nan(const Matrix& factor, int64_t outer) const {
    const bool upper = product_.triangle == products::Triangle::left_upper;
    const Run term = factor.along(outer, upper ? product_.terms - 1 : 0);
    return __builtin_isnan(read_first<float>(term)) != 0;
  }

  void replace_in_run(Span rows, Span columns) const {
    uint64_t open_columns = 0;
    for (int64_t i = 0; i < columns.size(); ++i) {
      if (!common_term_is_nan(right(0), columns.begin + i)) open_columns |= uint64_t{1} << i;
    }
    const Matrix result = matrix(data_.result, item_.result, product_.layouts.result);
    for (int64_t row = rows.begin; open_columns != 0 && row < rows.end; ++row) {
      const int64_t live = smaller(product_.columns_of(row + 1), columns.end) - columns.begin;
      if (live <= 0 || common_term_is_nan(left(0), row)) continue;
      float written[kRun];
      read_run(result.along(row, columns.begin), live, written);
      if (all_finite(written, 1, live, 0)) continue;
      for (int64_t i = 0; i < live; ++i) {
        if ((open_columns >> i & 1) == 0 || __builtin_isfinite(written[i]) != 0) continue;
        const int64_t column = columns.begin + i;
        const double scaled = sum(row, column) * product_.second_scale * product_.scale;
        write_first(static_cast<float>(scaled * slope(row, column)), result.along(row, column));
      }
    }
  }

  double sum(int64_t row, int64_t column) const {
    const Span terms = product_.terms_of(row, row + 1);
    double total = 0;
    for (int64_t summand = 0; summand < product_.summands.count; ++summand) {
      const products::Operands<int64_t> offsets = product_.summands.offsets(summand);
      for (int64_t first = terms.begin; first < terms.end; first += kRun) {
        const int64_t count = smaller(terms.end - first, kRun);
        float x[kRun];
        float y[kRun];
        read_mapped(left(offsets.left), row, first, count, x);
        read_mapped(right(offsets.right), column, first, count, y);
        for (int64_t i = 0; i < count; ++i) total += double{x[i]} * y[i];
        if (__builtin_isnan(total) != 0) return total;
      }
    }
    return total;
  }

  static void read_mapped(const Matrix& factor, int64_t outer, int64_t first, int64_t count,
                          float* target) {
    read_run(factor.along(outer, first), count, target);
    apply_map(factor.layout.map, target, count);
  }

  float slope(int64_t row, int64_t column) const {
    const products::MatrixLayout& layout = product_.layouts.preimage;
    if (layout.map == FeatureMap::none) return 1;
    float input[kLanes<float>];
    float slopes[kLanes<float>] = {1};
    read_run(matrix(data_.preimage, item_.preimage, layout).along(row, column), 1, input);
    apply_slope(layout.map, input, slopes, 1);
    return slopes[0];
  }

  const products::Product& product_;
  const products::ProductData& data_;
  const products::Operands<int64_t>& item_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::products_kernels
