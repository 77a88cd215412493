#include "vnm/validate.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/matrix_batch.hpp"
#include "base/validation/sized_struct.hpp"
#include "vnm/product.hpp"

namespace attentile::vnm {
namespace {

using Matrices = std::array<MatrixArguments, 3>;
using Names = std::array<const char*, 4>;

constexpr Names kA = {"a", "a.values", "a.positions", "a.columns"};
constexpr Names kB = {"b", "b.values", "b.positions", "b.columns"};
constexpr Names kOut = {"out", "out.values", "out.positions", "out.columns"};
constexpr Names kSource = {"source", "source.values", "source.positions", "source.columns"};
constexpr Names kTarget = {"target", "target.values", "target.positions", "target.columns"};
constexpr Operand Operands::*kOperands[] = {&Operands::a, &Operands::b, &Operands::out};

template <typename Args>
Args read_args(const Args* args) {
  return read_sized_struct(args, {"args", sizeof(Args), 0, 0});
}

MatrixArguments named(const Names& names, const attentile_vnm_matrix& given) {
  const bool sparse = given.positions.dtype != ATTENTILE_ABSENT;
  return {names[0],
          &given,
          {names[sparse ? 1 : 0], &given.values},
          {names[2], &given.positions},
          {names[3], sparse ? &given.columns : nullptr}};
}

void check_tensors(const MatrixArguments& matrix, const Argument& model) {
  using enum ElementType;
  require_present(matrix.values);
  if (matrix.positions.present()) require_present(matrix.columns);
  for (const Argument& tensor : {matrix.values, matrix.positions, matrix.columns}) {
    if (tensor.present()) check_view(tensor);
    require_device_of(tensor, model);
    require_rank(tensor, 2, "[..., rows, columns]");
  }
  require_type(matrix.values, {float32, float16, bfloat16, float64});
  require_type_of(matrix.values, model);
  require_type(matrix.positions, {int32});
  require_type(matrix.columns, {int32});
  if (matrix.given->reserved != 0) {
    fail(Fault::invalid_argument, matrix.name, ".reserved is ", matrix.given->reserved,
         "; expected 0");
  }
}

Format read_format(const MatrixArguments& matrix) {
  const int64_t rows = matrix.values.size_from_end(1);
  if (!matrix.positions.present()) return {.rows = rows, .width = matrix.values.size_from_end(0)};
  const attentile_vnm_matrix& given = *matrix.given;
  if (given.v < 1 || given.m < 4) {
    fail(Fault::invalid_argument, matrix.name, " has v = ", given.v, " and m = ", given.m,
         "; expected v of at least 1 and m of at least 4");
  }
  if (given.width < 0 || given.width > std::numeric_limits<int32_t>::max()) {
    fail(Fault::invalid_argument, matrix.name, " has a width of ", given.width,
         "; expected 0 to 2^31 - 1 columns");
  }
  // Blocks larger than the matrix all mean the same. These sizes suit every tile, and are small.
  Format format = {.rows = rows,
                   .width = given.width,
                   .v = given.v < rows ? given.v : round_up(rows + 1, kCpuTileRows),
                   .m = std::min(given.m, std::max<int64_t>(given.width, 4))};
  format.gathered = format.width / format.m * 4 + std::min<int64_t>(format.width % format.m, 4);
  const auto require_matrix = [](const Argument& tensor, int64_t height, int64_t length) {
    require_shape(tensor, tensor.shape().without_last(2).followed_by({height, length}));
  };
  require_matrix(matrix.values, rows, format.kept());
  require_matrix(matrix.positions, rows, format.words());
  require_matrix(matrix.columns, format.blocks(), format.gathered);
  return format;
}

// What all but the last two axes of the tensors broadcast to.
Shape leading_axes(std::span<const Argument> tensors) {
  int rank = 0;
  for (const Argument& tensor : tensors) rank = std::max(rank, tensor.rank());
  Shape shape;
  for (int axis = rank - 1; axis >= 2; --axis) {
    const Argument* widest = tensors.data();
    for (const Argument& tensor : tensors) {
      const int64_t size = tensor.size_from_end(axis);
      if (widest->size_from_end(axis) == 1) widest = &tensor;
      if (size == 1 || size == widest->size_from_end(axis)) continue;
      fail(Fault::invalid_argument, widest->name(), " has batch shape ",
           widest->shape().without_last(2), " and ", tensor.name(), " has ",
           tensor.shape().without_last(2), "; each batch axis must match or be 1");
    }
    shape.append(widest->size_from_end(axis));
  }
  return shape;
}

void check_kinds(Task task, const Matrices& matrices) {
  const auto& [a, b, out] = matrices;
  const int sparse =
      int{a.positions.present()} + int{b.positions.present()} + int{out.positions.present()};
  if (sparse == 0) {
    fail(Fault::invalid_argument, "no matrix has positions; expected one to be V:N:M");
  }
  if (task != Task::product && sparse > 1) {
    fail(Fault::invalid_argument, "source and target have positions; expected one to be dense");
  }
  if (task == Task::prune && a.positions.present()) {
    fail(Fault::invalid_argument, "source has positions; expected it to be dense");
  }
}

void check_sizes(Task task, const Matrices& matrices, const Operands& operands) {
  const auto seen = [](const Operand& x) { return Shape{x.seen_rows(), x.seen_columns()}; };
  const auto& [a, b, out] = operands;
  if (task == Task::product && a.seen_columns() != b.seen_rows()) {
    fail(Fault::invalid_argument, "a has ", a.seen_columns(), " columns and b has ", b.seen_rows(),
         " rows; they must have the same number");
  }
  const Shape expected = task == Task::product ? Shape{a.seen_rows(), b.seen_columns()} : seen(a);
  if (seen(out) != expected) {
    fail(Fault::invalid_argument, matrices[2].name, " has matrices of ", seen(out), "; expected ",
         expected);
  }
}

void check_pattern(const MatrixArguments& matrix, const KeptElements& pattern) {
  const Format& format = pattern.format;
  for (int64_t row = 0; row < format.rows; ++row) {
    for (int64_t word = 0; word < format.words(); ++word) {
      if (pattern.is_valid(pattern.word(row, word), word)) continue;
      fail(Fault::invalid_argument, matrix.positions.name(), " holds 0x", std::hex,
           pattern.positions(row, word), std::dec, " in word ", word, " of row ", row,
           "; expected ascending pairs of positions that their groups have");
    }
  }
  for (int64_t block = 0; format.gathers() && block < format.blocks(); ++block) {
    for (int64_t slot = 0; slot < format.gathered; ++slot) {
      if (pattern.column(block, slot) >= 0) continue;
      const int64_t first = slot / 4 * format.m;
      fail(Fault::invalid_argument, matrix.columns.name(), " holds ", pattern.columns(block, slot),
           " in entry ", slot, " of row ", block, "; expected ascending columns from ", first,
           " to ", std::min(first + format.m, format.width) - 1);
    }
  }
}

}  // namespace

Validated::Validated(Task task, const attentile_vnm_conversion_args* args) {
  const attentile_vnm_conversion_args given = read_args(args);
  args_.a = given.source;
  args_.out = given.target;
  matrices_ = {named(kSource, args_.a), {}, named(kTarget, args_.out)};
  problem_.task = task;
  validate();
}

Validated::Validated(const attentile_vnm_product_args* args)
    : args_(read_args(args)),
      matrices_{named(kA, args_.a), named(kB, args_.b), named(kOut, args_.out)} {
  validate();
}

void Validated::validate() {
  // Three tensors of each matrix, of which the last few may be written.
  std::array<Argument, 9> tensors;
  std::array<MatrixBatch*, 9> batches{};
  const size_t first_written = problem_.task == Task::prune ? 6 : 8;
  for (size_t index = 0; index < matrices_.size(); ++index) {
    const MatrixArguments& matrix = matrices_[index];
    if (matrix.given == nullptr) continue;
    Operand& operand = operands_.*kOperands[index];
    check_tensors(matrix, matrices_[0].values);
    operand.format = read_format(matrix);
    std::ranges::copy(std::array{matrix.columns, matrix.positions, matrix.values},
                      &tensors[3 * index]);
    std::ranges::copy(std::array{&operand.columns, &operand.positions, &operand.values},
                      &batches[3 * index]);
  }
  check_kinds(problem_.task, matrices_);

  const Shape leading = leading_axes({tensors.data(), first_written});
  const Shape batch = leading.without_last(1);
  std::array<Layout*, 9> layouts{};
  size_t count = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Argument& tensor = tensors[index];
    if (!tensor.present()) continue;
    const bool written = index >= first_written;
    if (written) {
      require_shape(tensor,
                    leading.followed_by({tensor.size_from_end(1), tensor.size_from_end(0)}));
    }
    memory_.add(tensor, written ? Access::write : Access::read);
    *batches[index] = {tensor.view().data, layout_of(tensor, batch, 3)};
    layouts[count++] = &batches[index]->layout;
  }
  problem_.items = {merge_batch_axes(batch, {layouts.data(), count}), leading.from_end(0)};

  for (size_t index = 0; index < matrices_.size(); ++index) {
    const attentile_vnm_matrix* const given = matrices_[index].given;
    Operand& operand = operands_.*kOperands[index];
    if (given != nullptr && given->transposed != 0) operand = operand.flipped();
    Operand& described = problem_.operands.*kOperands[index] = operand;
    described.values.data = described.positions.data = described.columns.data = nullptr;
  }
  check_sizes(problem_.task, matrices_, operands_);
}

void Validated::check_patterns(const std::function<const void*(const Argument&)>& on_host) const {
  for (size_t index = 0; problem_.task != Task::prune && index < matrices_.size(); ++index) {
    const MatrixArguments& matrix = matrices_[index];
    Operand operand = operands_.*kOperands[index];
    if (!operand.sparse() || matrix.positions.empty() || matrix.columns.empty()) continue;
    operand.positions.data = const_cast<void*>(on_host(matrix.positions));
    operand.columns.data = const_cast<void*>(on_host(matrix.columns));
    const MatrixItems items =
        distinct_items(problem_.items, {operand.positions.layout, operand.columns.layout});
    for (int64_t item = 0; item < items.count(); ++item) {
      check_pattern(matrix, KeptElements(operand, items, item));
    }
  }
}

}  // namespace attentile::vnm
