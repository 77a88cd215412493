// Turns any mix of dense, V:N:M and transposed operands into the steps that kernels take.
#include <cstdlib>
#include <numeric>
#include <utility>

#include "base/validation/matrix_batch.hpp"
#include "vnm/gpu_kernel.hpp"
#include "vnm/plan.hpp"

namespace attentile::vnm {
namespace {

constexpr double kWorkOfOneThread = 2e5;  // in multiply-adds

struct Named {
  Operand matrix;
  const char* name;

  Named flipped() const { return {matrix.flipped(), name}; }
};

bool runs_down(const Layout& layout) {
  return layout.row != 0 && std::abs(layout.row) < std::abs(layout.column);
}

class StepWriter {
 public:
  StepWriter(const Steps& plan, std::byte* workspace, Runner& runner)
      : items_(plan.problem.items),
        type_(plan.problem.type()),
        cpu_(std::get_if<CpuInfo>(&plan.target)),
        gpu_(std::get_if<GpuTarget>(&plan.target)),
        workspace_{workspace},
        runner_(runner) {}

  int64_t workspace_bytes() const { return workspace_.layout.bytes(); }

  void prune(const MatrixBatch& dense, const Operand& sparse) {
    const Format& format = sparse.format;
    CellWalk walk{CellWalkKind::sum_columns, items_, sparse, dense, {}, format.blocks()};
    if (format.gathers()) {
      walk.other = temporary(items_, format.blocks(), format.width, wide_type(type_));
      walk.cells = ceil_div<int64_t>(format.width, gpu_ != nullptr ? 1 : kCpuSumSpan);
      runner_.run(walk);
    }
    walk.kind = CellWalkKind::choose_columns;
    walk.cells = format.groups();
    runner_.run(walk);
    visit_cells(CellWalkKind::pack, items_, sparse, dense, format.rows, format.words());
  }

  // `rows` and `columns` are those of `dense`, which on a GPU may be padded.
  void expand(const MatrixItems& items, const Operand& sparse, const MatrixBatch& dense,
              int64_t rows, int64_t columns, bool marks_gaps = false) {
    const MatrixBatch target = sparse.transposed ? dense.transposed() : dense;
    if (sparse.transposed) std::swap(rows, columns);
    visit_cells(CellWalkKind::expand, items, sparse, target, rows,
                gpu_ != nullptr ? columns : sparse.format.groups(), marks_gaps);
  }

  void sample(const MatrixBatch& dense, const Operand& sparse) {
    visit_cells(CellWalkKind::sample, items_, sparse, dense, sparse.format.rows,
                sparse.format.kept());
  }

  void multiply(const Named& a, const Named& b, const Operand& out) {
    // Only a left operand that is not transposed suits the sparse tensor cores.
    const auto merit = [](const Operand& left) { return !left.sparse() ? 0 : 2 - left.transposed; };
    const bool swapped =
        out.sparse() ? out.transposed : merit(b.matrix.flipped()) > merit(a.matrix);
    const Named left = swapped ? b.flipped() : a;
    const Named right = swapped ? a.flipped() : b;
    const Operand result = swapped ? out.flipped() : out;
    if (gpu_ == nullptr) {
      multiply_on_cpu(left, right, result);
    } else if (!result.sparse()) {
      multiply_on_gpu(left, right, result.values);
    } else if (!a.matrix.sparse() && !b.matrix.sparse() && gathering_columns_pays(result.format)) {
      multiply_gathered_columns(left, right, result);
    } else {
      runner_.note_copy("out", "it is picked from a dense product");
      const MatrixBatch full = temporary(items_, result.format.rows, result.format.width, type_);
      multiply_on_gpu(left, right, full);
      sample(full, result);
    }
  }

 private:
  // Walks between a sparse and a dense matrix, in the dense one's memory order.
  void visit_cells(CellWalkKind kind, const MatrixItems& items, const Operand& sparse,
                   const MatrixBatch& dense, int64_t rows, int64_t cells, bool marks_gaps = false) {
    runner_.run(
        CellWalk{kind, items, sparse, dense, {}, rows, cells, runs_down(dense.layout), marks_gaps});
  }

  // Its rows are whole vectors.
  MatrixBatch temporary(const MatrixItems& items, int64_t rows, int64_t columns, ElementType type) {
    int64_t pitch = padded_columns(columns, type);
    // Rows a power of two apart would share a few sets of the CPU's caches.
    const int64_t cache_line = 4 * padded_columns(1, type);
    if (cpu_ != nullptr && pitch * size_of(type) % 512 == 0) pitch += cache_line;
    return {workspace_.take({items.count(), rows, pitch, size_of(type)}),
            packed_layout(items, rows, pitch, type)};
  }

  MatrixBatch staged(MatrixBatch matrix, int64_t rows, int64_t columns, const char* name) {
    const Staging staging =
        stage_if_needed(matrix.layout, {items_.batch, items_.heads, rows, columns},
                        Staging::Direction::in, workspace_.layout);
    if (!staging.needed()) return matrix;
    runner_.note_copy(name, staging.reason);
    void* const packed = workspace_.at(staging.offset);
    runner_.run(staging.copy, std::exchange(matrix.data, packed), packed);
    return matrix;
  }

  // The operand as a dense matrix with contiguous rows. `why` says why a V:N:M one must be so.
  MatrixBatch dense_rows(const Named& operand, const char* why) {
    const auto& [matrix, name] = operand;
    const int64_t rows = matrix.seen_rows();
    const int64_t columns = matrix.seen_columns();
    if (!matrix.sparse()) {
      if (gpu_ != nullptr) return staged(matrix.values, rows, columns, name);
      if (matrix.values.layout.column == 1 || columns <= 1) return matrix.values;
    }
    const MatrixItems items = distinct_items(
        items_, {matrix.values.layout, matrix.positions.layout, matrix.columns.layout});
    const MatrixBatch result = temporary(items, rows, columns, type_);
    runner_.note_copy(name, matrix.sparse() ? why : "the product reads it across its strides");
    if (matrix.sparse()) {
      expand(items, matrix, result, rows, gpu_ != nullptr ? result.layout.row : columns,
             cpu_ != nullptr);
    } else {
      runner_.run(CellWalk{CellWalkKind::copy, items, {}, matrix.values, result, rows, columns});
    }
    return result;
  }

  void multiply_on_cpu(const Named& left, const Named& right, const Operand& out) {
    Product product;
    product.items = items_;
    product.dense_has_gaps = right.matrix.sparse();
    if (out.sparse()) {
      product.other_has_gaps = left.matrix.sparse();
      product.kind = ProductKind::sampled;
      product.first = out;
      product.other = dense_rows(left, kOneSparseMatrix);
      product.dense = dense_rows(right.flipped(), kOneSparseMatrix);
      product.columns = left.matrix.seen_columns();
    } else {
      product.kind = left.matrix.transposed ? ProductKind::transposed : ProductKind::sparse;
      product.first = left.matrix;
      product.dense = dense_rows(right, kOneSparseMatrix);
      product.other = out.values;
      product.columns = out.format.width;
      product.dense_has_empty_rows = right.matrix.transposed && right.matrix.format.gathers();
    }
    const Format& format = product.first.format;
    const double work =
        work_of(items_.count(), format.rows, format.kept() + 8, product.columns + 8);
    const int64_t workers = workers_for(work, kWorkOfOneThread, cpu_->threads);
    runner_.run(product, workspace_.take({workers, cpu_scratch_rows(product), kCpuPanelBytes}),
                workers);
  }

  void multiply_on_gpu(const Named& left, const Named& right, const MatrixBatch& out) {
    Product product;
    product.items = items_;
    product.other = out;
    product.columns = right.matrix.seen_columns();
    product.first = left.matrix;
    Format& format = product.first.format;
    const bool tiles_fit = !format.gathers() || format.v % kGpuTiles[kFloat32Tile].rows == 0;
    if (left.matrix.sparse() && !left.matrix.transposed && tiles_fit) {
      const MatrixBatch& values = left.matrix.values;
      product.values_by_words = has_rows_of(4, values.layout, format.kept()) &&
                                !has_rows_of(kVectorBytes, values.layout, format.kept());
      if (!product.values_by_words) {
        product.first.values = staged(values, format.rows, format.kept(), left.name);
      }
    } else {
      take_dense_left(product, left);
    }
    if (const char* const objection = hopper_objection(*gpu_, type_)) {
      runner_.note_hopper_declined(objection);
      product.dense = dense_rows(right, kOneSparseMatrix);
      fit_to_portable(product, gpu_->gpu);
      if (product.kind == ProductKind::sparse) reserve_pattern(product);
    } else {
      take_right_on_hopper(product, right);
      fit_to_hopper(product, gpu_->gpu);
    }
    runner_.run(product, nullptr, 0);
    if (right.matrix.sparse() || (left.matrix.sparse() && product.kind == ProductKind::dense)) {
      runner_.run(NanRedo{items_, left.matrix, right.matrix, out, left.matrix.seen_rows(),
                          product.columns, left.matrix.seen_columns()});
    }
  }

  // With nothing to gather, the copy engine reads it whichever way it lies.
  void take_right_on_hopper(Product& product, const Named& right) {
    const Format& format = product.first.format;
    const Layout across = right.matrix.values.transposed().layout;
    if (!format.gathers() && !right.matrix.sparse() && has_rows_of(kVectorBytes, across, 0) &&
        has_map(across, product.columns, format.width)) {
      product.dense = right.matrix.values;
      product.dense_load = DenseLoad::columns;
      return;
    }
    product.dense = dense_rows(right, kOneSparseMatrix);
    if (!format.gathers() && has_map(product.dense.layout, format.width, product.columns)) {
      product.dense_load = DenseLoad::rows;
    }
  }

  // Blocks that fill only a part of Hopper's largest tile must drop more columns to make up for it.
  bool gathering_columns_pays(const Format& format) const {
    const int64_t shared_rows = std::gcd<int64_t>(format.v, kGpuTiles[0].rows);
    return hopper_objection(*gpu_, type_) == nullptr &&
           shared_rows >= kGpuTiles[kFloat32Tile].rows &&
           format.m * shared_rows > 4 * kGpuTiles[0].rows;
  }

  // Each block of rows gets only the columns that it keeps, and its values are half of those.
  void multiply_gathered_columns(const Named& left, const Named& right, const Operand& out) {
    Operand picked = out;
    picked.format.m = 4;
    picked.format.width = out.format.gathered;
    runner_.note_copy("out", "it is picked from the columns that its blocks keep");
    Product product;
    product.items = items_;
    product.columns = picked.format.width;
    product.other = temporary(items_, out.format.rows, product.columns, type_);
    take_dense_left(product, left);
    product.dense = dense_rows(right.flipped(), kOneSparseMatrix).transposed();
    product.dense_load = DenseLoad::gathered_columns;
    product.chooser = out;
    fit_to_hopper(product, gpu_->gpu);
    runner_.run(product, nullptr, 0);
    sample(product.other, picked);
  }

  // To mma.sp, a dense matrix is a 2:4 one of twice the width, whose right operand has gaps.
  void take_dense_left(Product& product, const Named& left) {
    const int64_t depth = left.matrix.seen_columns();
    product.kind = ProductKind::dense;
    product.first = {};
    product.first.format = {.rows = left.matrix.seen_rows(), .width = depth, .gathered = 2 * depth};
    product.first.values = dense_rows(left, out_of_reach(left.matrix));
  }

  static const char* out_of_reach(const Operand& left) {
    if (left.transposed) return "the tensor cores take no sparsity across the sum";
    const bool odd = left.format.gathers() && left.format.v % kGpuTiles[kFloat32Tile].rows != 0;
    return odd ? "v is no multiple of 32" : kOneSparseMatrix;
  }

  void reserve_pattern(Product& product) {
    constexpr ElementType kWords = ElementType::int32;
    const Operand& first = product.first;
    const Format& format = first.format;
    PreparedPattern& prepared = product.prepared;
    prepared.items = distinct_items(items_, {first.positions.layout, first.columns.layout});
    prepared.padded_rows = round_up<int64_t>(format.rows, kGpuTiles[product.tile].rows);
    prepared.metadata =
        temporary(prepared.items, format.steps(), prepared.padded_rows * kStepWords, kWords);
    prepared.spoiled = temporary(prepared.items, 1, prepared.padded_rows, kWords);
    if (!format.gathers()) return;
    prepared.sources =
        temporary(prepared.items, format.blocks(), format.steps() * kStepColumns, kWords);
  }

  static constexpr const char* kOneSparseMatrix = "a product takes one sparse matrix";

  MatrixItems items_;
  ElementType type_;
  const CpuInfo* cpu_;
  const GpuTarget* gpu_;
  WorkspaceBuffers workspace_;
  Runner& runner_;
};

}  // namespace

int64_t Steps::visit(const Operands& operands, std::byte* workspace, Runner& runner) const {
  const auto& [a, b, out] = operands;
  if (problem.items.count() == 0 || out.format.rows == 0 || out.format.width == 0) return 0;
  StepWriter writer(*this, workspace, runner);
  if (problem.task == Task::product) {
    writer.multiply({a, "a"}, {b, "b"}, out);
  } else if (a.sparse()) {
    writer.expand(problem.items, a, out.values, out.format.rows, out.format.width);
  } else {
    const MatrixBatch dense = out.transposed ? a.values.transposed() : a.values;
    problem.task == Task::prune ? writer.prune(dense, out) : writer.sample(dense, out);
  }
  return writer.workspace_bytes();
}

}  // namespace attentile::vnm
