#include "csr/plan.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/failure.hpp"
#include "base/staging.hpp"
#include "csr/scratch.hpp"

namespace attentile::csr {
namespace {

constexpr double kWorkOfOneThread = 1e4;  // in entries or elements

// The stride along a batch axis, counted from the last axis, as ItemStarts measures it.
int64_t item_stride(const Matrix& matrix, int axis) {
  if (!matrix.present() || matrix.shape.from_end(axis) == 1) return 0;
  if (matrix.is_dense()) return matrix.strides.from_end(axis);
  int64_t stride = 1;
  for (int inner = 2; inner < axis; ++inner) stride *= matrix.shape.from_end(inner);
  return stride;
}

// A sparse matrix is left as it is.
Matrix transposed_if_dense(Matrix matrix, bool transpose = true) {
  if (!matrix.is_dense() || !transpose) return matrix;
  std::swap(matrix.dense.height, matrix.dense.width);
  std::swap(matrix.dense.row_stride, matrix.dense.column_stride);
  return matrix;
}

// Lists a call's steps, and lays out what they keep in the workspace.
class Schedule {
 public:
  // `parallelism` counts a CPU's workers or a GPU's multiprocessors.
  Schedule(const Problem& problem, bool gpu, int64_t parallelism, std::byte* workspace)
      : problem_(problem), gpu_(gpu), parallelism_(parallelism), workspace_{workspace} {
    const bool backward = problem.stage == Stage::backward;
    if (!problem.b.present()) {
      backward ? convert_backward() : convert();
    } else if (problem.out.is_dense()) {
      multiply_with_dense();
    } else {
      backward ? multiply_sparse_backward() : multiply_sparse();
    }
  }

  int64_t bytes() const { return workspace_.layout.bytes(); }
  std::vector<Step> steps() && { return std::move(steps_); }

 private:
  // The call's batch axes that `out` has, or with `summed` those along which it broadcasts.
  Items items(const Matrix& x, const Matrix& y, const Matrix& out, bool summed = false) const {
    const Shape& full = problem_.out.shape;
    Items found;
    for (int axis = full.rank() - 1; axis >= 2; --axis) {
      const int64_t size = full.from_end(axis);
      if (size == 1 || (out.shape.from_end(axis) == 1) != summed) continue;
      found.count *= size;
      found.sizes[found.axes] = size;
      found.strides[found.axes++] = {item_stride(x, axis), item_stride(y, axis),
                                     item_stride(out, axis)};
    }
    return found;
  }

  void convert() {
    const Matrix a = transposed_if_dense(problem_.a, problem_.transpose);
    const Matrix& out = problem_.out;
    if (out.is_dense()) return expand(a, out);
    if (!a.is_dense()) return sort(a.sparse, out.sparse, problem_.transpose);
    Compress step{a.dense, out.sparse, items(a, {}, out), problem_.stage == Stage::count};
    if (gpu_) step.scratch = workspace_.take({GpuCompressScratch(step).bytes});
    steps_.emplace_back(step);
  }

  void convert_backward() {
    const Matrix& given = problem_.out;
    const Matrix& wanted = problem_.grad_a;
    if (!wanted.present()) return;
    if (wanted.is_dense()) return expand(given, wanted);
    steps_.emplace_back(Sample{given.dense, given.sparse, wanted.sparse, items(given, {}, wanted),
                               problem_.transpose});
  }

  void expand(const Matrix& x, const Matrix& out) {
    Expand step{x.sparse, transposed_if_dense(out, problem_.transpose).dense, items(x, {}, out)};
    if (!gpu_) step.scratch = workspace_.take({CpuExpandScratch(step, parallelism_).bytes});
    steps_.emplace_back(step);
  }

  void sort(const Entries& x, const Sparse& out, bool transpose) {
    Sort step{x, out, transpose};
    step.scratch =
        workspace_.take({gpu_ ? GpuSortScratch(step).bytes : CpuSortScratch(step).bytes});
    steps_.emplace_back(step);
  }

  // A transpose in the workspace, with wide values, so that adding duplicates rounds nothing.
  Matrix transposed_sparse(const Matrix& matrix) {
    if (matrix.height() > INT32_MAX) {
      fail(Fault::unsupported, matrix.name, " has ", matrix.height(),
           " rows, and the call needs its transpose; the limit is ", INT32_MAX);
    }
    Matrix result = matrix;
    Sparse& out = result.sparse;
    const ElementType wide = wide_type(matrix.type());
    std::swap(out.height, out.width);
    out.row_offsets = {workspace_.take({out.rows() + 1, sizeof(int64_t)}), 1, ElementType::int64};
    out.columns = {workspace_.take({out.capacity, sizeof(int32_t)}), 1, ElementType::int32};
    out.values = {workspace_.take({out.capacity, size_of(wide)}), 1, wide};
    sort(matrix.sparse, out, true);
    return result;
  }

  // The matrix, or a copy of it, with rows that the kernels can read as vectors.
  Matrix with_vector_rows(Matrix matrix) {
    Dense& dense = matrix.dense;
    const Shape batch = matrix.batch();
    const bool is_empty = std::ranges::count(matrix.shape, 0) > 0;
    if (is_empty || (!gpu_ && (dense.column_stride == 1 || dense.width == 1))) return matrix;

    // Staging knows one batch axis fewer, so the last stands in for its heads.
    Layout layout{.type = dense.type,
                  .alignment = 1 << std::countr_zero(reinterpret_cast<uintptr_t>(dense.data) | 16),
                  .head = item_stride(matrix, 2),
                  .row = dense.row_stride,
                  .column = dense.column_stride};
    MatrixShape shape{{}, batch.from_end(0), dense.height, dense.width};
    shape.batch.axes = std::max(batch.rank() - 1, 1);
    for (int axis = 0; axis + 1 < batch.rank(); ++axis) {
      shape.batch.sizes[axis] = batch.begin()[axis];
      layout.batch[axis] = matrix.strides.begin()[axis];
    }
    const Staging staging =
        stage_if_needed(layout, shape, Staging::Direction::in, workspace_.layout);
    if (!staging.needed()) return matrix;

    steps_.emplace_back(
        Copy{staging.copy, dense.data, workspace_.at(staging.offset), matrix.name, staging.reason});
    dense = {workspace_.at(staging.offset), dense.type, dense.height, dense.width, layout.row, 1};
    matrix.strides = Shape(layout.batch, std::max(batch.rank() - 1, 0))
                         .followed_by({layout.head, layout.row, 1});
    return matrix;
  }

  void dense_product(const Matrix& x, const Matrix& y, const Matrix& out) {
    steps_.emplace_back(
        DenseProduct{x.sparse, y.dense, out.dense, items(x, y, out), items(x, y, out, true)});
  }

  // With every dense matrix transposed, dense x CSR is transpose(CSR) x dense.
  void multiply_with_dense() {
    const bool flipped = problem_.a.is_dense();
    const Matrix& sparse = flipped ? problem_.b : problem_.a;
    const Matrix dense = transposed_if_dense(flipped ? problem_.a : problem_.b, flipped);
    const Matrix out = transposed_if_dense(problem_.out, flipped);
    if (problem_.stage == Stage::forward) {
      const Matrix rows = with_vector_rows(dense);
      return dense_product(flipped ? transposed_sparse(sparse) : sparse, rows, out);
    }
    const Matrix& grad_sparse = flipped ? problem_.grad_b : problem_.grad_a;
    const Matrix& grad_dense = flipped ? problem_.grad_a : problem_.grad_b;
    if (!grad_sparse.present() && !grad_dense.present()) return;
    const Matrix given = with_vector_rows(out);
    if (grad_sparse.present()) {
      const Matrix rows = with_vector_rows(dense);
      const Matrix& x = flipped ? rows : given;
      const Matrix& y = flipped ? given : rows;
      steps_.emplace_back(SampledProduct{x.dense, y.dense, grad_sparse.sparse,
                                         items(x, y, grad_sparse), items(x, y, grad_sparse, true)});
    }
    if (grad_dense.present()) {
      dense_product(flipped ? sparse : transposed_sparse(sparse), given,
                    transposed_if_dense(grad_dense, flipped));
    }
  }

  void multiply_sparse() {
    SparseProduct step{problem_.a.sparse, problem_.b.sparse, problem_.out.sparse,
                       items(problem_.a, problem_.b, problem_.out), problem_.stage == Stage::count};
    step.scratch =
        workspace_.take({gpu_ ? GpuProductScratch(step, static_cast<int>(parallelism_)).bytes
                              : CpuProductScratch(step, parallelism_).bytes});
    steps_.emplace_back(step);
  }

  void multiply_sparse_backward() {
    if (problem_.grad_a.present()) operand_gradient(problem_.b, problem_.grad_a, true);
    if (problem_.grad_b.present()) {
      operand_gradient(gpu_ ? transposed_sparse(problem_.a) : problem_.a, problem_.grad_b, false);
    }
  }

  void operand_gradient(const Matrix& x, const Matrix& out, bool left) {
    const Matrix& y = problem_.out;
    OperandGradient step{x.sparse, y.sparse, out.sparse, items(x, y, out), items(x, y, out, true),
                         left};
    if (!gpu_) step.scratch = workspace_.take({CpuGradientScratch(step, parallelism_).bytes});
    steps_.emplace_back(step);
  }

  const Problem& problem_;
  bool gpu_;
  int64_t parallelism_;
  WorkspaceBuffers workspace_;
  std::vector<Step> steps_;
};

double stored_size(const Matrix& matrix) {
  if (!matrix.is_dense()) return static_cast<double>(matrix.sparse.capacity + matrix.sparse.rows());
  double size = 1.0 / 16;  // vectors, not elements
  for (const int64_t length : matrix.shape) size *= static_cast<double>(length);
  return size;
}

}  // namespace

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu) {
  double work = stored_size(problem.a) + stored_size(problem.b) + stored_size(problem.out);
  if (problem.b.present()) {
    const auto inner = static_cast<double>(std::max<int64_t>(problem.a.width(), 1));
    double items = 1;
    for (const int64_t size : problem.out.batch()) items *= static_cast<double>(std::max(size, 1L));
    work += stored_size(problem.a) * stored_size(problem.b) / inner / items;
  }
  const int64_t workers = workers_for(work, kWorkOfOneThread, cpu.threads);
  return {problem, cpu.instruction_set, workers,
          Schedule(problem, false, workers, nullptr).bytes()};
}

GpuPlan plan_for(const Problem& problem, const GpuTarget& target) {
  require_gpu_takes(target, "a", problem.a.type());
  const int multiprocessors = target.gpu.multiprocessors;
  return {problem, multiprocessors, Schedule(problem, true, multiprocessors, nullptr).bytes()};
}

std::vector<Step> CpuPlan::steps(std::byte* workspace) const {
  return Schedule(problem, false, workers, workspace).steps();
}

std::vector<Step> GpuPlan::steps(std::byte* workspace) const {
  return Schedule(problem, true, multiprocessors, workspace).steps();
}

}  // namespace attentile::csr
