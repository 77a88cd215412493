// Checks what the indices of a call's sparse matrices hold.
#include <algorithm>
#include <string>

#include "base/failure.hpp"
#include "csr/validate.hpp"

namespace attentile::csr {
namespace {

// The first `count` elements of an array, in host memory.
Array first_on_host(const Array& array, int64_t count, const OnHost& on_host) {
  if (count == 0) return array;
  attentile_tensor view{};
  view.data = array.data;
  view.dtype = static_cast<int32_t>(array.type);
  view.rank = 1;
  view.shape[0] = count;
  view.strides[0] = array.stride;
  return {const_cast<std::byte*>(on_host({"indices", &view})), array.stride, array.type};
}

// The first element that is not from 0 to size - 1, or `count`.
int64_t first_outside(const Array& indices, int64_t count, int64_t size) {
  if (indices.type == ElementType::int32 && indices.stride == 1) {
    // With no early exit this loop is vectorised.
    const auto* const words = static_cast<const uint32_t*>(indices.data);
    const auto limit = static_cast<uint32_t>(std::min<int64_t>(size, int64_t{1} << 31));
    uint32_t outside = 0;
    for (int64_t index = 0; index < count; ++index) outside |= words[index] >= limit ? 1U : 0U;
    if (outside == 0) return count;
  }
  int64_t index = 0;
  while (index < count && is_below(indices.integer(index), size)) ++index;
  return index;
}

std::string name_row(const Sparse& matrix, int64_t row) {
  return concatenate("row ", row % matrix.height, " of item ", row / matrix.height);
}

void check_offsets(const char* name, const Sparse& matrix) {
  if (const int64_t first = matrix.row_offsets.integer(0); first != 0) {
    fail(Fault::invalid_argument, "the row offsets of ", name, " start at ", first, "; expected 0");
  }
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    const Range range = matrix.row(row);
    if (matrix.holds(range)) continue;
    fail(Fault::invalid_argument, "the row offsets of ", name, " go from ", range.begin, " to ",
         range.end, " in ", name_row(matrix, row), "; they must never decrease, nor pass the ",
         matrix.capacity, " stored entries");
  }
}

void check_csr(const Matrix& given, bool with_columns, const OnHost& on_host) {
  Sparse matrix = given.sparse;
  matrix.row_offsets = first_on_host(matrix.row_offsets, matrix.rows() + 1, on_host);
  check_offsets(given.name, matrix);
  if (!with_columns) return;
  const Array columns = first_on_host(matrix.columns, matrix.entries(), on_host);
  const int64_t entry = first_outside(columns, matrix.entries(), matrix.width);
  if (entry == matrix.entries()) return;
  fail(Fault::invalid_argument, given.name, " has column index ", columns.integer(entry), " in ",
       name_row(matrix, matrix.row_of(entry)), "; expected at least 0 and less than ",
       matrix.width);
}

void check_coo(const Matrix& given, const OnHost& on_host) {
  const Entries& matrix = given.sparse;
  for (int axis = 0; matrix.capacity > 0 && axis < given.shape.rank(); ++axis) {
    Array indices = matrix.coordinates;
    indices.data =
        static_cast<std::byte*>(indices.data) + axis * matrix.axis_stride * size_of(indices.type);
    indices = first_on_host(indices, matrix.capacity, on_host);
    const int64_t size = given.shape.begin()[axis];
    const int64_t entry = first_outside(indices, matrix.capacity, size);
    if (entry == matrix.capacity) continue;
    fail(Fault::invalid_argument, "entry ", entry, " of ", given.name, " has index ",
         indices.integer(entry), " on axis ", axis, "; expected at least 0 and less than ", size);
  }
}

}  // namespace

void Validated::check_values(const OnHost& on_host) const {
  for (const Matrix* matrix : {&problem_.a, &problem_.b}) {
    if (matrix->format == Matrix::Format::csr) check_csr(*matrix, true, on_host);
    if (matrix->format == Matrix::Format::coo) check_coo(*matrix, on_host);
  }
  if (!problem_.out.is_dense() && !problem_.writes_offsets()) {
    check_csr(problem_.out, problem_.stage == Stage::backward, on_host);
  }
}

}  // namespace attentile::csr
