// Batched CSR matrices in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <algorithm>
#include <concepts>
#include <type_traits>

#include "attentile/detail/pass.hpp"

namespace attentile {
inline namespace v1 {

// A view of a batch of sparse matrices, as attentile_csr describes them. Use it as CsrView or
// MutableCsrView.
template <typename Void>
class BasicCsrView {
 public:
  using Tensor = BasicTensorView<Void>;

  // A result whose entries are yet to be counted.
  BasicCsrView(const Axes& shape, const Tensor& row_offsets) {
    view_.row_offsets = row_offsets.c_tensor();
    view_.rank = static_cast<int64_t>(shape.values().size());
    std::ranges::copy(shape.values(), view_.shape);
  }

  BasicCsrView(const Axes& shape, const Tensor& row_offsets, const Tensor& columns,
               const Tensor& values)
      : BasicCsrView(shape, row_offsets) {
    view_.columns = columns.c_tensor();
    view_.values = values.c_tensor();
  }

  template <std::same_as<void> Mutable>
  requires std::is_const_v<Void> BasicCsrView(const BasicCsrView<Mutable>& other)
      : view_(other.c_csr()) {}

  const attentile_csr& c_csr() const { return view_; }

 private:
  attentile_csr view_{};
};

using CsrView = BasicCsrView<const void>;
using MutableCsrView = BasicCsrView<void>;

struct CooView {
  Axes shape;
  TensorView coordinates;  // [rank, entries]
  TensorView values;       // [entries]
};

namespace detail {

// A parameter that takes a dense or a sparse view.
template <typename Void>
struct CsrOrDense {
  template <typename Given>
  requires std::convertible_to<Given*, Void*> CsrOrDense(const BasicCsrView<Given>& csr)
      : matrix{.csr = csr.c_csr(), .dense = {}} {}

  template <typename Given>
  requires std::convertible_to<Given*, Void*> CsrOrDense(const BasicTensorView<Given>& dense)
      : matrix{.csr = {}, .dense = dense.c_tensor()} {}

  attentile_csr_or_dense matrix;
};

inline attentile_csr_convert_args convert_args(const CsrOrDense<const void>& a,
                                               const CsrOrDense<void>& out, bool transpose) {
  return {sizeof(attentile_csr_convert_args), a.matrix, out.matrix, {}, nullptr, transpose, 0};
}

inline attentile_csr_convert_args convert_args(const CooView& a, const MutableCsrView& out,
                                               bool transpose) {
  attentile_csr_convert_args args = convert_args(CsrView(a.shape, a.coordinates), out, transpose);
  args.coordinates = a.coordinates.c_tensor();
  args.a.csr.row_offsets = {};
  args.a.csr.values = a.values.c_tensor();
  return args;
}

inline attentile_csr_bmm_args bmm_args(const CsrOrDense<const void>& a,
                                       const CsrOrDense<const void>& b,
                                       const CsrOrDense<void>& out) {
  return {sizeof(attentile_csr_bmm_args), a.matrix, b.matrix, out.matrix, nullptr};
}

}  // namespace detail

struct CsrConvertOptions {
  bool transpose = false;
};

// Every class below has run, workspace_bytes and explain. Where there is also count, it runs the
// call, waits for it, and returns how many entries the result has.

// The first of the two calls that make a dense matrix sparse: writes out's row offsets.
class CsrConvertCount : public ATTENTILE_PASS(attentile_csr_convert_count) {
 public:
  [[nodiscard]] CsrConvertCount(const TensorView& a, const MutableCsrView& out,
                                const CsrConvertOptions& options = {})
      : Pass(detail::convert_args(a, out, options.transpose)) {}

  using Pass::count;
};

class CsrConvert : public ATTENTILE_PASS(attentile_csr_convert) {
 public:
  [[nodiscard]] CsrConvert(const detail::CsrOrDense<const void>& a,
                           const detail::CsrOrDense<void>& out,
                           const CsrConvertOptions& options = {})
      : Pass(detail::convert_args(a, out, options.transpose)) {}

  [[nodiscard]] CsrConvert(const CooView& a, const MutableCsrView& out,
                           const CsrConvertOptions& options = {})
      : Pass(detail::convert_args(a, out, options.transpose)) {}

  // Only from CSR or COO to CSR.
  using Pass::count;
};

class CsrConvertBackward : public ATTENTILE_PASS(attentile_csr_convert_backward) {
 public:
  [[nodiscard]] CsrConvertBackward(const CsrConvert& forward, const TensorView& grad_out,
                                   const MutableTensorView& grad_a)
      : Pass(forward.c_args(),
             detail::to_c<attentile_csr_gradients>(grad_out, grad_a, std::nullopt)) {}
};

// The first of the two calls of CSR x CSR: writes out's row offsets.
class CsrBmmCount : public ATTENTILE_PASS(attentile_csr_bmm_count) {
 public:
  [[nodiscard]] CsrBmmCount(const CsrView& a, const CsrView& b, const MutableCsrView& out)
      : Pass(detail::bmm_args(a, b, out)) {}

  using Pass::count;
};

class CsrBmm : public ATTENTILE_PASS(attentile_csr_bmm) {
 public:
  [[nodiscard]] CsrBmm(const detail::CsrOrDense<const void>& a,
                       const detail::CsrOrDense<const void>& b, const detail::CsrOrDense<void>& out)
      : Pass(detail::bmm_args(a, b, out)) {}
};

// Each has the shape of its matrix if that is dense, and of its values if not.
struct CsrBmmInputGradients {
  std::optional<MutableTensorView> a{};
  std::optional<MutableTensorView> b{};
};

class CsrBmmBackward : public ATTENTILE_PASS(attentile_csr_bmm_backward) {
 public:
  [[nodiscard]] CsrBmmBackward(const CsrBmm& forward, const TensorView& grad_out,
                               const CsrBmmInputGradients& wanted)
      : Pass(forward.c_args(),
             detail::to_c<attentile_csr_gradients>(grad_out, wanted.a, wanted.b)) {}
};

}  // namespace v1
}  // namespace attentile
