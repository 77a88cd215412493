// The operators of CSR matrices, V:N:M matrices and sparse scores.
#include "call.hpp"

namespace attentile::torch {
namespace {

using Names = std::array<const char*, 4>;  // of a matrix's three tensors, and of its sizes
constexpr Names kCsrA = {"a", "a_row_offsets", "a_columns", "a_shape"};
constexpr Names kCsrB = {"b", "b_row_offsets", "b_columns", "b_shape"};

// It is dense without columns, and COO with columns but no offsets. Returns the view of its values.
const attentile_tensor& read_csr(Call& call, const Names& names, attentile_csr_or_dense& matrix,
                                 attentile_tensor* coordinates = nullptr) {
  Call::Operand& values = call.input(names[0], matrix.csr.values);
  const Call::Operand& offsets = call.optional_input(names[1], matrix.csr.row_offsets);
  Call::Operand& columns = call.optional_input(names[2], matrix.csr.columns);
  if (!columns.tensor) values.view = &matrix.dense;
  if (!offsets.tensor && coordinates != nullptr) columns.view = coordinates;
  return *values.view;
}

enum class CsrStep { dense, count, sparse, backward };

// A conversion, or with `b` a product.
template <typename Args, CsrStep kStep>
void csr(Call& call) {
  constexpr bool kProduct = std::is_same_v<Args, attentile_csr_bmm_args>;
  auto args = sized_struct<Args>();
  auto gradients = sized_struct<attentile_csr_gradients>();
  const attentile_tensor *a = nullptr, *b = nullptr;
  if constexpr (kProduct) {
    a = &read_csr(call, kCsrA, args.a);
    b = &read_csr(call, kCsrB, args.b);
  } else {
    a = &read_csr(call, kCsrA, args.a, &args.coordinates);
  }
  attentile_csr& out = args.out.csr;
  const bool has_offsets = (kStep == CsrStep::sparse || kStep == CsrStep::backward) &&
                           call.optional_input("out_row_offsets", out.row_offsets).tensor;
  if (kStep == CsrStep::backward) {
    call.optional_input("out_columns", out.columns);
    call.input("grad_out", gradients.out);
  }

  args.a.csr.rank = call.integers(kCsrA[3], args.a.csr.shape);
  if constexpr (kProduct) {
    args.b.csr.rank = call.integers(kCsrB[3], args.b.csr.shape);
  } else {
    args.transpose = call.flag("transpose");
  }
  if (kStep == CsrStep::count) args.entries = &call.count_result();
  if (kStep == CsrStep::sparse) {
    // What a count has found. Otherwise the entries are returned, unless None spares the wait.
    int64_t& entries = call.count_result();
    if (call.optional_integer("entries", entries)) args.entries = &entries;
  }

  if (kStep == CsrStep::dense) call.result("out", args.out.dense);
  if (kStep == CsrStep::sparse) call.result("values", out.values);
  if (kStep == CsrStep::sparse) call.result("columns", out.columns);
  if (kStep == CsrStep::sparse || kStep == CsrStep::count) {
    call.result("row_offsets", out.row_offsets, !has_offsets);
  }
  if (kStep == CsrStep::backward) {
    out.rank = call.integers("out_shape", out.shape);
    call.read_wanted_gradients();
    call.gradient(gradients.a, *a);
    if (kProduct) call.gradient(gradients.b, *b);
  }

#define ATTENTILE_RUN_STEP(name)                                                               \
  if (kStep == CsrStep::backward) return call.run(ATTENTILE_BACKWARD(name, args), &gradients); \
  if (kStep != CsrStep::count) return call.run(ATTENTILE_FORWARD(name, args));                 \
  call.run(ATTENTILE_COUNT(name, args))
  if constexpr (kProduct) {
    ATTENTILE_RUN_STEP(attentile_csr_bmm);
  } else {
    ATTENTILE_RUN_STEP(attentile_csr_convert);
  }
}

template <bool kCounts>
void sparse_scores(Call& call) {
  auto args = sized_struct<attentile_sparse_scores_args>();
  call.input("q", args.q);
  call.input("k", args.k);
  if (!kCounts) call.input("row_offsets", args.out.row_offsets);
  args.has_scale = 1;
  args.scale = call.real("scale");
  args.threshold = call.real("threshold");
  args.top_k = call.integer("top_k");
  args.causal = call.flag("causal");
  args.feature_map = static_cast<int32_t>(call.integer("feature_map"));
  int64_t entries = kCounts ? 0 : call.integer("entries");
  args.entries = kCounts ? &call.count_result() : &entries;
  if (kCounts) {
    call.result("row_offsets", args.out.row_offsets);
    return call.run(ATTENTILE_COUNT(attentile_sparse_scores, args));
  }
  call.result("values", args.out.values);
  call.result("columns", args.out.columns);
  call.run(ATTENTILE_FORWARD(attentile_sparse_scores, args));
}

constexpr Names kVnmA = {"a", "a_positions", "a_columns", "a_form"};
constexpr Names kVnmB = {"b", "b_positions", "b_columns", "b_form"};
constexpr Names kVnmOut = {"out", "out_positions", "out_columns", "out_form"};

void read_pattern(Call& call, const Names& names, attentile_vnm_matrix& matrix) {
  call.optional_input(names[1], matrix.positions);
  call.optional_input(names[2], matrix.columns);
}

void read_vnm(Call& call, const Names& names, attentile_vnm_matrix& matrix) {
  call.input(names[0], matrix.values);
  read_pattern(call, names, matrix);
}

void read_form(Call& call, const Names& names, attentile_vnm_matrix& matrix) {
  std::array<int64_t, 4> form{};
  call.integers(names[3], form);
  matrix.width = form[0];
  matrix.v = form[1];
  matrix.m = form[2];
  matrix.transposed = form[3] != 0;
}

void vnm_prune(Call& call) {
  auto args = sized_struct<attentile_vnm_conversion_args>();
  call.input("x", args.source.values);
  read_form(call, kVnmOut, args.target);
  call.result("values", args.target.values);
  call.result("positions", args.target.positions);
  call.result("columns", args.target.columns);
  call.run(ATTENTILE_FORWARD(attentile_vnm_prune, args));
}

void vnm_convert(Call& call) {
  auto args = sized_struct<attentile_vnm_conversion_args>();
  read_vnm(call, kVnmA, args.source);
  read_pattern(call, kVnmOut, args.target);
  read_form(call, kVnmA, args.source);
  read_form(call, kVnmOut, args.target);
  call.result("out", args.target.values);
  call.run(ATTENTILE_FORWARD(attentile_vnm_convert, args));
}

void vnm_product(Call& call) {
  auto args = sized_struct<attentile_vnm_product_args>();
  read_vnm(call, kVnmA, args.a);
  read_vnm(call, kVnmB, args.b);
  read_pattern(call, kVnmOut, args.out);
  read_form(call, kVnmA, args.a);
  read_form(call, kVnmB, args.b);
  read_form(call, kVnmOut, args.out);
  call.result("out", args.out.values);
  call.run(ATTENTILE_FORWARD(attentile_vnm_product, args));
}

template <CsrStep kStep>
constexpr auto convert = csr<attentile_csr_convert_args, kStep>;
template <CsrStep kStep>
constexpr auto bmm = csr<attentile_csr_bmm_args, kStep>;

ATTENTILE_OPERATOR(csr_convert, convert<CsrStep::dense>);
ATTENTILE_OPERATOR(csr_convert_count, convert<CsrStep::count>);
ATTENTILE_OPERATOR(csr_convert_sparse, convert<CsrStep::sparse>);
ATTENTILE_OPERATOR(csr_convert_backward, convert<CsrStep::backward>);
ATTENTILE_OPERATOR(csr_bmm, bmm<CsrStep::dense>);
ATTENTILE_OPERATOR(csr_bmm_count, bmm<CsrStep::count>);
ATTENTILE_OPERATOR(csr_bmm_sparse, bmm<CsrStep::sparse>);
ATTENTILE_OPERATOR(csr_bmm_backward, bmm<CsrStep::backward>);
ATTENTILE_OPERATOR(sparse_scores_count, sparse_scores<true>);
ATTENTILE_OPERATOR(sparse_scores, sparse_scores<false>);
ATTENTILE_OPERATOR(vnm_prune, vnm_prune);
ATTENTILE_OPERATOR(vnm_convert, vnm_convert);
ATTENTILE_OPERATOR(vnm_product, vnm_product);

}  // namespace
}  // namespace attentile::torch
