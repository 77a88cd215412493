#include "csr/validate.hpp"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile::csr {

struct Validated::Names {
  const char* matrix;
  const char* row_offsets;
  const char* columns;
  const char* values;
};

namespace {

using ConvertArgs = attentile_csr_convert_args;
using BmmArgs = attentile_csr_bmm_args;
using Gradients = attentile_csr_gradients;
using Format = Matrix::Format;
using enum ElementType;

constexpr StructFormat kConvertFormat = {"args", offsetof(ConvertArgs, coordinates),
                                         offsetof(ConvertArgs, coordinates),
                                         offsetof(ConvertArgs, entries)};
constexpr StructFormat kBmmFormat = {"args", offsetof(BmmArgs, entries), 0, 0};
constexpr StructFormat kGradientsFormat = {"gradients", offsetof(Gradients, a),
                                           offsetof(Gradients, out), sizeof(Gradients)};
constexpr int64_t kMostColumns = std::numeric_limits<int32_t>::max();

bool is_present(const attentile_tensor& view) { return view.dtype != ATTENTILE_ABSENT; }

bool is_given(const attentile_csr& matrix) {
  return is_present(matrix.row_offsets) || is_present(matrix.columns) || is_present(matrix.values);
}

Array array_of(const Argument& argument) {
  return {argument.view().data, argument.size_from_end(0) > 1 ? argument.stride_from_end(0) : 1,
          argument.type()};
}

Shape checked_shape(const char* name, const attentile_csr& given) {
  if (given.rank < 2 || given.rank > ATTENTILE_MAX_RANK) {
    fail(Fault::invalid_argument, name, " has ", given.rank, " axes; expected 2 to ",
         ATTENTILE_MAX_RANK, ", as in [..., rows, columns]");
  }
  const Shape shape(given.shape, given.rank);
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; }) || !within_extent(shape)) {
    fail(Fault::invalid_argument, name, " has shape ", shape,
         "; expected no negative size, and at most 2^58 elements");
  }
  if (shape.from_end(0) > kMostColumns) {
    fail(Fault::unsupported, name, " has ", shape.from_end(0),
         " columns; the limit of int32 column indices is ", kMostColumns);
  }
  return shape;
}

}  // namespace

Validated::Validated(Stage stage, const ConvertArgs* args, const Gradients* gradients) {
  const ConvertArgs given = read_sized_struct(args, kConvertFormat);
  require_unset("reserved", given.reserved);
  entries_ = given.entries;
  problem_.stage = stage;
  problem_.transpose = given.transpose != 0;

  const Matrix& a = problem_.a = read({"a", "a.row_offsets", "a.columns", "a.values"}, given.a,
                                      Access::read, {"coordinates", &given.coordinates});
  const bool to_sparse = is_given(given.out.csr);
  if (a.format != Format::csr && !to_sparse) {
    fail(Fault::invalid_argument, "a is ", a.is_dense() ? "dense" : "COO",
         " and out is not CSR; expected out.csr");
  }
  if (stage == Stage::count && !a.is_dense()) {
    fail(Fault::invalid_argument, "a is sparse; only a dense matrix has its entries counted first");
  }
  read_results(problem_.transpose ? a.batch().followed_by({a.width(), a.height()}) : a.shape,
               given.out, gradients);
  const int64_t capacity = problem_.out.sparse.capacity;
  if (stage == Stage::forward && to_sparse && capacity < a.sparse.capacity) {
    fail(Fault::invalid_argument, "out has room for ", capacity,
         " entries; expected at least a's capacity, ", a.sparse.capacity);
  }
}

Validated::Validated(Stage stage, const BmmArgs* args, const Gradients* gradients) {
  const BmmArgs given = read_sized_struct(args, kBmmFormat);
  entries_ = given.entries;
  problem_.stage = stage;

  const Matrix& a = problem_.a =
      read({"a", "a.row_offsets", "a.columns", "a.values"}, given.a, Access::read);
  const Matrix& b = problem_.b =
      read({"b", "b.row_offsets", "b.columns", "b.values"}, given.b, Access::read);
  if (a.is_dense() && b.is_dense()) {
    fail(Fault::invalid_argument,
         "a and b are both dense; expected a CSR operand, or use attentile_batched_matmul");
  }
  const bool to_sparse = !a.is_dense() && !b.is_dense();
  if (to_sparse != is_given(given.out.csr)) {
    fail(Fault::invalid_argument, "out is ", to_sparse ? "not " : "",
         "CSR; expected it to be CSR exactly if both a and b are");
  }
  if (stage == Stage::count && !to_sparse) {
    fail(Fault::invalid_argument, "out is dense; only a sparse result has its entries counted");
  }
  if (!to_sparse && !b.is_dense() && b.height() > kMostColumns) {
    fail(Fault::unsupported, "b has ", b.height(), " rows; the limit is ", kMostColumns);
  }
  require_inner_sizes(a.width(), b.height());
  const Shape batch = broadcast_batch("a", a.batch(), "b", b.batch());
  read_results(batch.followed_by({a.height(), b.width()}), given.out, gradients);
}

// The first, which are a's, decide the call's type.
Argument Validated::take_values(const char* name, const attentile_tensor& view, Access access) {
  const Argument values = memory_.take_required(name, &view, access);
  require_floating(values);
  require_type_of(values, memory_.first());
  return values;
}

Matrix Validated::read_dense(const char* name, const attentile_tensor& view, Access access) {
  const Argument tensor = take_values(name, view, access);
  require_rank(tensor, 2, "[..., rows, columns]");
  Matrix matrix;
  matrix.name = name;
  matrix.format = Format::dense;
  matrix.shape = tensor.shape();
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    // Nothing is read through the strides of an empty tensor, whose pointer may be null.
    matrix.strides.append(tensor.empty() ? 0 : tensor.stride_from_end(axis));
  }
  matrix.dense = {view.data,
                  tensor.type(),
                  matrix.height(),
                  matrix.width(),
                  matrix.strides.from_end(1),
                  matrix.strides.from_end(0)};
  return matrix;
}

Matrix Validated::read(const Names& names, const attentile_csr_or_dense& either, Access access,
                       const Argument& coordinates) {
  const attentile_csr& given = either.csr;
  if (coordinates.present() &&
      (is_present(either.dense) || is_present(given.row_offsets) || is_present(given.columns))) {
    fail(Fault::invalid_argument, "coordinates are given beside ",
         is_present(either.dense) ? "a.dense" : "a.row_offsets or a.columns",
         "; expected one format");
  }
  if (!is_given(given)) return read_dense(names.matrix, either.dense, access);
  if (is_present(either.dense)) {
    fail(Fault::invalid_argument, names.matrix, " is given as both csr and dense; expected one");
  }
  const bool is_result = access == Access::write;
  Matrix matrix;
  matrix.name = names.matrix;
  matrix.format = Format::csr;
  matrix.shape = checked_shape(names.matrix, given);
  Entries& sparse = matrix.sparse;
  sparse.items = 1;
  for (const int64_t size : matrix.batch()) sparse.items *= size;
  sparse.height = matrix.height();
  sparse.width = matrix.width();

  if (!is_result || problem_.stage != Stage::count) {
    const Argument values = take_values(names.values, given.values, access);
    sparse.capacity = values.size_from_end(0);
    require_shape(values, {sparse.capacity});
    sparse.values = array_of(values);
    if (coordinates.present()) {
      read_coordinates(coordinates, matrix);
      return matrix;
    }
    const Argument columns = memory_.take_required(names.columns, &given.columns, access);
    require_type(columns, {int32, is_result ? int32 : int64});
    require_shape(columns, {sparse.capacity});
    sparse.columns = array_of(columns);
  }
  const bool written = is_result && problem_.writes_offsets();
  const Argument offsets = memory_.take_required(names.row_offsets, &given.row_offsets,
                                                 written ? Access::write : Access::read);
  require_type(offsets, {is_result ? int64 : int32, int64});
  require_shape(offsets, {sparse.rows() + 1});
  sparse.row_offsets = array_of(offsets);
  return matrix;
}

void Validated::read_coordinates(const Argument& given, Matrix& matrix) {
  Entries& sparse = matrix.sparse;
  const Argument coordinates = memory_.take(given.name(), &given.view());
  require_type(coordinates, {int32, int64});
  require_shape(coordinates, {matrix.shape.rank(), sparse.capacity});
  matrix.format = Format::coo;
  sparse.coordinates = array_of(coordinates);
  sparse.axis_stride = coordinates.stride_from_end(1);
  for (const int64_t size : matrix.batch()) sparse.item_sizes[sparse.item_axes++] = size;
}

Matrix Validated::read_gradient(const char* name, const attentile_tensor& view, const Matrix& of) {
  if (!is_present(view)) return {};
  const Argument gradient(name, &view);
  if (!of.present()) require_gradient_of(gradient, Argument("b", nullptr));
  if (of.is_dense()) {
    const Matrix matrix = read_dense(name, view, Access::write);
    require_shape(gradient, of.shape);
    return matrix;
  }
  take_values(name, view, Access::write);
  require_shape(gradient, {of.sparse.capacity});
  Matrix matrix = of;
  matrix.sparse.values = array_of(gradient);
  return matrix;
}

void Validated::read_results(const Shape& shape, attentile_csr_or_dense out,
                             const Gradients* gradients) {
  if (problem_.stage == Stage::backward) {
    const Gradients given = read_sized_struct(gradients, kGradientsFormat);
    const bool sparse = is_given(out.csr);
    (sparse ? out.csr.values : out.dense) = given.out;
    const char* const name = "the gradient of out";
    problem_.out =
        read({sparse ? "out" : name, "out.row_offsets", "out.columns", name}, out, Access::read);
    problem_.grad_a = read_gradient("the gradient of a", given.a, problem_.a);
    problem_.grad_b = read_gradient("the gradient of b", given.b, problem_.b);
  } else {
    // Whether the offsets are written depends on out's format.
    problem_.out.format = is_given(out.csr) ? Format::csr : Format::dense;
    problem_.out =
        read({"out", "out.row_offsets", "out.columns", "out.values"}, out, Access::write);
  }
  if (problem_.out.shape != shape) {
    fail(Fault::invalid_argument, problem_.out.name, " has shape ", problem_.out.shape,
         "; expected ", shape);
  }
}

}  // namespace attentile::csr
