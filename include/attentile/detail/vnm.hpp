// V:N:M matrices in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <algorithm>

#include "attentile/detail/csr.hpp"

namespace attentile {
inline namespace v1 {

// How matrices of `width` columns are cut, and the sizes of the tensors that hold them.
struct VnmFormat {
  int64_t width = 0;
  int64_t v = 64;
  int64_t m = 4;

  // values is [..., rows, kept()], positions is [..., rows, words()], and columns is
  // [..., blocks(rows), gathered()].
  constexpr int64_t kept() const { return width / m * 2 + std::min<int64_t>(width % m, 2); }
  constexpr int64_t gathered() const { return width / m * 4 + std::min<int64_t>(width % m, 4); }
  constexpr int64_t words() const { return (gathered() + 31) / 32; }
  constexpr int64_t blocks(int64_t rows) const { return rows / v + (rows % v != 0 ? 1 : 0); }
};

// A V:N:M matrix or a dense one. Use it as VnmView or MutableVnmView.
template <typename View>
class BasicVnmView {
 public:
  BasicVnmView(const View& dense) { matrix_.values = dense.c_tensor(); }

  BasicVnmView(const View& values, const TensorView& positions, const TensorView& columns,
               const VnmFormat& format)
      : matrix_{.values = values.c_tensor(),
                .positions = positions.c_tensor(),
                .columns = columns.c_tensor(),
                .width = format.width,
                .v = format.v,
                .m = format.m,
                .transposed = 0,
                .reserved = 0} {}

  [[nodiscard]] BasicVnmView transposed() const {
    BasicVnmView result = *this;
    result.matrix_.transposed ^= 1;
    return result;
  }

  const attentile_vnm_matrix& c_matrix() const { return matrix_; }

 private:
  attentile_vnm_matrix matrix_{};
};

using VnmView = BasicVnmView<TensorView>;
using MutableVnmView = BasicVnmView<MutableTensorView>;  // its values, not its pattern

// Each class below has run, workspace_bytes and explain.

struct VnmPruneResults {
  MutableTensorView values;
  MutableTensorView positions;
  MutableTensorView columns;
};

class VnmPrune : public ATTENTILE_PASS(attentile_vnm_prune) {
 public:
  [[nodiscard]] VnmPrune(const TensorView& dense, const VnmPruneResults& results,
                         const VnmFormat& format)
      : Pass({sizeof(attentile_vnm_conversion_args), VnmView(dense).c_matrix(),
              VnmView(results.values, results.positions, results.columns, format).c_matrix()}) {}
};

// V:N:M to dense, or dense to the values at a given pattern.
class VnmConvert : public ATTENTILE_PASS(attentile_vnm_convert) {
 public:
  [[nodiscard]] VnmConvert(const VnmView& source, const MutableVnmView& target)
      : Pass({sizeof(attentile_vnm_conversion_args), source.c_matrix(), target.c_matrix()}) {}
};

// out = a b. With a V:N:M `out` it gives the gradient of an operand's values.
class VnmProduct : public ATTENTILE_PASS(attentile_vnm_product) {
 public:
  [[nodiscard]] VnmProduct(const VnmView& a, const VnmView& b, const MutableVnmView& out)
      : Pass({sizeof(attentile_vnm_product_args), a.c_matrix(), b.c_matrix(), out.c_matrix()}) {}
};

}  // namespace v1
}  // namespace attentile
