#include "csr/validate.hpp"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "base/failure.hpp"
#include "base/validation/sized_struct.hpp"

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

Shape product_shape(const Matrix& a, const Matrix& b) {
  if (a.width() != b.height()) {
    fail(Fault::invalid_argument, "a has ", a.width(), " columns and b has ", b.height(),
         " rows; they must have the same number");
  }
  Shape shape;
  for (int axis = std::max(a.shape.rank(), b.shape.rank()) - 1; axis >= 2; --axis) {
    const int64_t left = a.shape.from_end(axis);
    const int64_t right = b.shape.from_end(axis);
    if (left != right && left != 1 && right != 1) {
      fail(Fault::invalid_argument, "a has batch shape ", a.batch(), " and b has ", b.batch(),
           "; each batch axis must match or be 1");
    }
    shape.append(left == 1 ? right : left);
  }
  return shape.followed_by({a.height(), b.width()});
}

}  // namespace

Validated::Validated(Stage pass, const ConvertArgs* args, const Gradients* gradients) {
  const ConvertArgs given = read_sized_struct(args, kConvertFormat);
  if (given.reserved != 0) {
    fail(Fault::invalid_argument, "reserved is ", given.reserved, "; expected 0");
  }
  a_ = given.a;
  out_ = given.out;
  coordinates_ = given.coordinates;
  entries_ = given.entries;
  problem_.pass = pass;
  problem_.transpose = given.transpose != 0;

  const Matrix& a = problem_.a =
      read({"a", "a.row_offsets", "a.columns", "a.values"}, a_, Access::read);
  const bool to_sparse = is_given(out_.csr);
  if (a.format != Format::csr && !to_sparse) {
    fail(Fault::invalid_argument, "a is ", a.is_dense() ? "dense" : "COO",
         " and out is not CSR; expected out.csr");
  }
  if (pass == Stage::count && !a.is_dense()) {
    fail(Fault::invalid_argument, "a is sparse; only a dense matrix has its entries counted first");
  }
  read_results(problem_.transpose ? a.batch().followed_by({a.width(), a.height()}) : a.shape,
               gradients);
  const int64_t capacity = problem_.out.sparse.capacity;
  if (pass == Stage::forward && to_sparse && capacity < a.sparse.capacity) {
    fail(Fault::invalid_argument, "out has room for ", capacity,
         " entries; expected at least a's capacity, ", a.sparse.capacity);
  }
}

Validated::Validated(Stage pass, const BmmArgs* args, const Gradients* gradients) {
  const BmmArgs given = read_sized_struct(args, kBmmFormat);
  a_ = given.a;
  b_ = given.b;
  out_ = given.out;
  entries_ = given.entries;
  problem_.pass = pass;

  const Matrix& a = problem_.a =
      read({"a", "a.row_offsets", "a.columns", "a.values"}, a_, Access::read);
  const Matrix& b = problem_.b =
      read({"b", "b.row_offsets", "b.columns", "b.values"}, b_, Access::read);
  if (a.is_dense() && b.is_dense()) {
    fail(Fault::invalid_argument,
         "a and b are both dense; expected a CSR operand, or use attentile_batched_matmul");
  }
  const bool to_sparse = !a.is_dense() && !b.is_dense();
  if (to_sparse != is_given(out_.csr)) {
    fail(Fault::invalid_argument, "out is ", to_sparse ? "not " : "",
         "CSR; expected it to be CSR exactly if both a and b are");
  }
  if (pass == Stage::count && !to_sparse) {
    fail(Fault::invalid_argument, "out is dense; only a sparse result has its entries counted");
  }
  if (!to_sparse && !b.is_dense() && b.height() > kMostColumns) {
    fail(Fault::unsupported, "b has ", b.height(), " rows; the limit is ", kMostColumns);
  }
  read_results(product_shape(a, b), gradients);
}

Argument Validated::take(const char* name, const attentile_tensor& view, Access access) {
  const Argument argument(name, &view);
  require_present(argument);
  check_view(argument);
  if (!first_.present()) first_ = argument;
  require_device_of(argument, first_);
  memory_.add(argument, access);
  return argument;
}

Matrix Validated::read(const Names& names, const attentile_csr_or_dense& given, Access access) {
  if (!is_given(given.csr)) return read_dense(names.matrix, given.dense, access);
  if (is_present(given.dense)) {
    fail(Fault::invalid_argument, names.matrix, " is given as both csr and dense; expected one");
  }
  return read_sparse(names, given.csr, access);
}

Matrix Validated::read_dense(const char* name, const attentile_tensor& view, Access access) {
  const Argument tensor = take(name, view, access);
  require_type(tensor, {float32, float16, bfloat16, float64});
  require_type_of(tensor, first_);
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

Matrix Validated::read_sparse(const Names& names, const attentile_csr& given, Access access) {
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

  if (!is_result || problem_.pass != Stage::count) {
    const Argument values = take(names.values, given.values, access);
    require_type(values, {float32, float16, bfloat16, float64});
    require_type_of(values, first_);
    sparse.capacity = values.size_from_end(0);
    require_shape(values, {sparse.capacity});
    sparse.values = array_of(values);
    if (&given == &a_.csr && is_present(coordinates_)) {
      read_coordinates(matrix);
      return matrix;
    }
    const Argument columns = take(names.columns, given.columns, access);
    require_type(columns, {int32, is_result ? int32 : int64});
    require_shape(columns, {sparse.capacity});
    sparse.columns = array_of(columns);
  }
  const bool written = is_result && problem_.writes_offsets();
  const Argument offsets =
      take(names.row_offsets, given.row_offsets, written ? Access::write : Access::read);
  require_type(offsets, {is_result ? int64 : int32, int64});
  require_shape(offsets, {sparse.rows() + 1});
  sparse.row_offsets = array_of(offsets);
  return matrix;
}

void Validated::read_coordinates(Matrix& matrix) {
  if (is_present(a_.csr.row_offsets) || is_present(a_.csr.columns)) {
    fail(Fault::invalid_argument,
         "coordinates are given beside a.row_offsets or a.columns; expected one format");
  }
  Entries& sparse = matrix.sparse;
  const Argument coordinates = take("coordinates", coordinates_, Access::read);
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
  take(name, view, Access::write);
  require_type_of(gradient, first_);
  require_shape(gradient, {of.sparse.capacity});
  Matrix matrix = of;
  matrix.sparse.values = array_of(gradient);
  return matrix;
}

void Validated::read_results(const Shape& shape, const Gradients* gradients) {
  if (is_present(coordinates_) && problem_.a.is_dense()) {
    fail(Fault::invalid_argument, "coordinates are given beside a.dense; expected one format");
  }
  if (problem_.pass == Stage::backward) {
    gradients_ = read_sized_struct(gradients, kGradientsFormat);
    const bool sparse = is_given(out_.csr);
    (sparse ? out_.csr.values : out_.dense) = gradients_.out;
    const char* const name = "the gradient of out";
    problem_.out =
        read({sparse ? "out" : name, "out.row_offsets", "out.columns", name}, out_, Access::read);
    problem_.grad_a = read_gradient("the gradient of a", gradients_.a, problem_.a);
    problem_.grad_b = read_gradient("the gradient of b", gradients_.b, problem_.b);
  } else {
    // Whether the offsets are written depends on out's format.
    problem_.out.format = is_given(out_.csr) ? Format::csr : Format::dense;
    problem_.out =
        read({"out", "out.row_offsets", "out.columns", "out.values"}, out_, Access::write);
  }
  if (problem_.out.shape != shape) {
    fail(Fault::invalid_argument, problem_.out.name, " has shape ", problem_.out.shape,
         "; expected ", shape);
  }
}

}  // namespace attentile::csr
