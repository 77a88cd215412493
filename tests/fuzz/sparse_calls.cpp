// Calls of the operations on sparse matrices.
#include <algorithm>
#include <numeric>
#include <utility>

#include "call.hpp"

namespace attentile::fuzz {
namespace {

int64_t product_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, times);
}

int64_t rows_of(const Sizes& shape) { return product_of({shape.begin(), shape.end() - 1}); }

void set_shape(attentile_csr& matrix, const Sizes& shape) {
  matrix.rank = std::min<int64_t>(std::ssize(shape), ATTENTILE_MAX_RANK);
  std::copy_n(shape.begin(), matrix.rank, matrix.shape);
}

// Rows of 0 to 2 entries, which are out of order and may repeat.
void set_csr_input(Call& call, attentile_csr& matrix, const Sizes& shape) {
  set_shape(matrix, shape);
  const int32_t index_type = call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64});
  const int64_t capacity = shape.back() == 0 ? 0 : times(rows_of(shape), call.size(1));
  call.set(matrix.row_offsets, {plus(rows_of(shape), 1)}, index_type);
  call.set(matrix.columns, {capacity}, index_type);
  call.set(matrix.values, {capacity});
  call.fill(matrix.row_offsets, [&](int64_t row) { return std::min(row - row % 3 % 2, capacity); });
  call.fill(matrix.columns, [&](int64_t entry) { return entry * 7 % shape.back(); });
}

void set_csr_result(Call& call, attentile_csr& matrix, const Sizes& shape, int64_t capacity) {
  set_shape(matrix, shape);
  call.set(matrix.row_offsets, {plus(rows_of(shape), 1)}, ATTENTILE_INT64);
  call.set(matrix.columns, {capacity}, ATTENTILE_INT32);
  call.set(matrix.values, {capacity});
}

const attentile_tensor& values_of(const attentile_csr_or_dense& matrix) {
  return matrix.dense.dtype == ATTENTILE_ABSENT ? matrix.csr.values : matrix.dense;
}

attentile_csr_gradients& csr_gradients(Call& call, const auto& args) {
  auto& gradients = call.make<attentile_csr_gradients>();
  call.set_like(gradients.out, values_of(args.out));
  call.maybe_like(gradients.a, values_of(args.a));
  return gradients;
}

int64_t blocks(int64_t size, int64_t block) { return size / block + (size % block > 0 ? 1 : 0); }

// Prunes a dense matrix, so that a runnable call finds a true pattern in the result.
attentile_vnm_conversion_args& add_pruning(Call& call, const Sizes& batch, int64_t rows,
                                           int64_t width) {
  auto& args = call.make<attentile_vnm_conversion_args>();
  call.set(args.source.values, join(batch, {rows, width}));
  attentile_vnm_matrix& target = args.target;
  target.width = width;
  target.v = call.size(1);
  target.m = call.size(4);
  const auto kept = [&](int64_t each) {
    return plus(times(width / target.m, each), std::min(width % target.m, each));
  };
  call.set(target.values, join(batch, {rows, kept(2)}));
  call.set(target.positions, join(batch, {rows, blocks(blocks(width, target.m), 8)}),
           ATTENTILE_INT32);
  call.set(target.columns, join(batch, {blocks(rows, target.v), kept(4)}), ATTENTILE_INT32);
  ATTENTILE_ADD_PASS(call, attentile_vnm_prune, args);
  call.add_results(attentile_vnm_prune_result, args);
  return args;
}

void copy_matrix(Call& call, attentile_vnm_matrix& field, const attentile_vnm_matrix& matrix) {
  field = matrix;
  for (attentile_tensor* tensor : {&field.values, &field.positions, &field.columns}) {
    call.expose(*tensor);
  }
}

}  // namespace

void build_csr_convert(Call& call) {
  auto& args = call.make<attentile_csr_convert_args>();
  const Sizes batch = call.batch();
  const Sizes shape = join(batch, {call.size(), call.size()});
  Sizes result = shape;
  args.transpose = call.choose.flag();
  if (args.transpose != 0) std::swap(result.end()[-1], result.end()[-2]);
  enum Way { from_dense, to_dense, from_csr, from_coo };
  const Way way = call.choose.one_of({from_csr, to_dense, from_dense, from_coo});
  if (way == from_dense) {
    call.set(args.a.dense, shape);
  } else if (way == from_coo) {
    const int64_t entries = product_of(shape) == 0 ? 0 : call.size();
    set_shape(args.a.csr, shape);
    call.set(args.a.csr.values, {entries});
    call.set(args.coordinates, {std::ssize(shape), entries}, ATTENTILE_INT64);
    call.fill(args.coordinates, [&](int64_t index) { return index * 5 % shape[index / entries]; });
  } else {
    set_csr_input(call, args.a.csr, shape);
  }
  if (way == to_dense) {
    call.set(args.out.dense, result);
  } else {
    set_csr_result(call, args.out.csr, result, product_of(shape_of(values_of(args.a))));
  }
  call.set_destination(args.entries);
  const auto& gradients = csr_gradients(call, args);
  if (way == from_dense) ATTENTILE_ADD_PASS(call, attentile_csr_convert_count, args);
  ATTENTILE_ADD_PASS(call, attentile_csr_convert, args);
  call.add_results(attentile_csr_convert_result, args);
  ATTENTILE_ADD_PASS(call, attentile_csr_convert_backward, args, gradients);
}

void build_csr_bmm(Call& call) {
  auto& args = call.make<attentile_csr_bmm_args>();
  const Sizes batch = call.batch();
  const int64_t rows = call.size();
  const int64_t depth = call.size();
  const int64_t columns = call.size();
  const auto* dense = call.choose.one_of<attentile_csr_or_dense*>({nullptr, &args.b, &args.a});
  const auto set_operand = [&](attentile_csr_or_dense& operand, const Sizes& shape) {
    &operand == dense ? call.set(operand.dense, shape) : set_csr_input(call, operand.csr, shape);
  };
  set_operand(args.a, join(batch, {rows, depth}));
  set_operand(args.b, call.broadcast(join(batch, {depth, columns}), 2));
  const Sizes result = join(batch, {rows, columns});
  call.set_destination(args.entries);
  if (dense == nullptr) {
    set_csr_result(call, args.out.csr, result, product_of(result));
    ATTENTILE_ADD_PASS(call, attentile_csr_bmm_count, args);
  } else {
    call.set(args.out.dense, result);
  }
  auto& gradients = csr_gradients(call, args);
  call.maybe_like(gradients.b, values_of(args.b));
  ATTENTILE_ADD_PASS(call, attentile_csr_bmm, args);
  call.add_results(attentile_csr_bmm_result, args);
  ATTENTILE_ADD_PASS(call, attentile_csr_bmm_backward, args, gradients);
}

void build_sparse_scores(Call& call) {
  auto& args = call.make<attentile_sparse_scores_args>();
  const Sizes batch = call.batch();
  const Heads heads(call);
  const Sizes rows = join(batch, {heads.queries, call.size()});
  const int64_t keys = call.size();
  const int64_t features = call.size(1);
  call.set(args.q, join(rows, {features}));
  call.set(args.k, call.broadcast(join(batch, {heads.keys, keys, features}), 2));
  set_csr_result(call, args.out, join(rows, {keys}), times(product_of(rows), keys));
  call.set_destination(args.entries);
  if (call.choose.flag()) {
    args.top_k = call.size(1);
  } else {
    args.threshold = static_cast<double>(call.size());
  }
  args.causal = call.choose.flag();
  args.feature_map = static_cast<int32_t>(call.choose.below(3));
  ATTENTILE_ADD_PASS(call, attentile_sparse_scores_count, args);
  ATTENTILE_ADD_PASS(call, attentile_sparse_scores, args);
  call.add_results(attentile_sparse_scores_result, args);
}

void build_vnm(Call& call) {
  const Sizes batch = call.batch();
  int64_t rows = call.size();
  int64_t width = call.size();
  const int64_t other = call.size();
  const auto& pruning = add_pruning(call, batch, rows, width);

  auto& conversion = call.make<attentile_vnm_conversion_args>();
  const bool expands = call.choose.flag();
  copy_matrix(call, expands ? conversion.source : conversion.target, pruning.target);
  call.set_like((expands ? conversion.target : conversion.source).values, pruning.source.values);
  ATTENTILE_ADD_PASS(call, attentile_vnm_convert, conversion);
  call.add_results(attentile_vnm_convert_result, conversion);

  auto& args = call.make<attentile_vnm_product_args>();
  attentile_vnm_matrix& sparse = *call.choose.one_of({&args.a, &args.b, &args.out});
  copy_matrix(call, sparse, pruning.target);
  sparse.transposed = call.choose.flag();
  if (sparse.transposed != 0) std::swap(rows, width);
  const auto set_dense = [&](attentile_vnm_matrix& matrix, int64_t height, int64_t length) {
    call.set(matrix.values, join(batch, {height, length}));
  };
  if (&sparse == &args.a) {
    set_dense(args.b, width, other);
    set_dense(args.out, rows, other);
  } else if (&sparse == &args.b) {
    set_dense(args.a, other, rows);
    set_dense(args.out, other, width);
  } else {
    set_dense(args.a, rows, other);
    set_dense(args.b, other, width);
  }
  ATTENTILE_ADD_PASS(call, attentile_vnm_product, args);
  call.add_results(attentile_vnm_product_result, args);
}

}  // namespace attentile::fuzz
