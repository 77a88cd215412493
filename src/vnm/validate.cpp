#include "vnm/validate.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/matrix_batch.hpp"
#include "vnm/product.hpp"

namespace attentile::vnm {
namespace {

using Matrices = std::array<MatrixArguments, 3>;
using Names = std::array<const char*, 4>;

constexpr Names kProductNames[] = {{"a", "a.values", "a.positions", "a.columns"},
                                   {"b", "b.values", "b.positions", "b.columns"},
                                   {"out", "out.values", "out.positions", "out.columns"}};
constexpr Names kConversionNames[] = {
    {"source", "source.values", "source.positions", "source.columns"},
    {},
    {"target", "target.values", "target.positions", "target.columns"}};
constexpr Operand Operands::*kOperands[] = {&Operands::a, &Operands::b, &Operands::out};

template <typename Args>
Args read_args(const Args* args) {
  return read_sized_struct(args, {"args", sizeof(Args), 0, 0});
}

MatrixArguments take_matrix(const Names& names, const attentile_vnm_matrix& given, Access to_values,
                            Access to_pattern, CallMemory& memory) {
  const bool sparse = given.positions.dtype != ATTENTILE_ABSENT;
  const MatrixArguments matrix{
      names[0], memory.take_required(names[sparse ? 1 : 0], &given.values, to_values),
      memory.take(names[2], &given.positions, to_pattern),
      sparse ? memory.take_required(names[3], &given.columns, to_pattern) : Argument()};
  for (const Argument& tensor : {matrix.values, matrix.positions, matrix.columns}) {
    require_rank(tensor, 2, "[..., rows, columns]");
  }
  require_floating(matrix.values);
  require_type_of(matrix.values, memory.first());
  require_type(matrix.positions, {ElementType::int32});
  require_type(matrix.columns, {ElementType::int32});
  if (given.reserved != 0) {
    fail(Fault::invalid_argument, matrix.name, ".reserved is ", given.reserved, "; expected 0");
  }
  return matrix;
}

Format read_format(const MatrixArguments& matrix, const attentile_vnm_matrix& given) {
  const int64_t rows = matrix.values.size_from_end(1);
  if (!matrix.positions.present()) return {.rows = rows, .width = matrix.values.size_from_end(0)};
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

// What all but the last two axes of the tensors that the call reads broadcast to.
Shape leading_axes(Task task, const Matrices& matrices) {
  const auto& [a, b, out] = matrices;
  const MatrixArguments read = task == Task::prune ? MatrixArguments{} : out;
  return broadcast_batch({a.columns, a.positions, a.values, b.columns, b.positions, b.values,
                          read.columns, read.positions},
                         2);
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
  if (task == Task::product) require_inner_sizes(a.seen_columns(), b.seen_rows());
  const Shape expected = task == Task::product ? Shape{a.seen_rows(), b.seen_columns()} : seen(a);
  if (seen(out) != expected) {
    fail(Fault::invalid_argument, matrices[2].name, " has matrices of ", seen(out), "; expected ",
         expected);
  }
}

void check_pattern(const MatrixArguments& matrix, const SparsityPattern& pattern) {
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
  problem_.task = task;
  validate({&given.source, nullptr, &given.target});
}

Validated::Validated(const attentile_vnm_product_args* args) {
  const attentile_vnm_product_args given = read_args(args);
  validate({&given.a, &given.b, &given.out});
}

void Validated::validate(const std::array<const attentile_vnm_matrix*, 3>& given) {
  const Task task = problem_.task;
  const auto to_values = [](size_t index) { return index == 2 ? Access::write : Access::read; };
  const auto to_pattern = [&](size_t index) {
    return task == Task::prune ? to_values(index) : Access::read;
  };
  for (size_t index = 0; index < given.size(); ++index) {
    if (given[index] == nullptr) continue;
    const Names& names = (task == Task::product ? kProductNames : kConversionNames)[index];
    matrices_[index] =
        take_matrix(names, *given[index], to_values(index), to_pattern(index), memory_);
    (data_.*kOperands[index]).format = read_format(matrices_[index], *given[index]);
  }
  check_kinds(task, matrices_);

  const Shape leading = leading_axes(task, matrices_);
  BatchLayouts layouts(leading.without_last(1));
  const auto place = [&](MatrixBatch& batch, const Argument& tensor, Access access) {
    if (access == Access::write) {
      require_shape(tensor,
                    leading.followed_by({tensor.size_from_end(1), tensor.size_from_end(0)}));
    }
    batch.data = tensor.view().data;
    layouts.set(batch.layout, tensor, 3);
  };
  for (size_t index = 0; index < given.size(); ++index) {
    Operand& operand = data_.*kOperands[index];
    place(operand.columns, matrices_[index].columns, to_pattern(index));
    place(operand.positions, matrices_[index].positions, to_pattern(index));
    place(operand.values, matrices_[index].values, to_values(index));
  }
  problem_.items = {layouts.merge(), leading.from_end(0)};

  for (size_t index = 0; index < given.size(); ++index) {
    Operand& operand = data_.*kOperands[index];
    if (given[index] != nullptr && given[index]->transposed != 0) operand = operand.flipped();
    Operand& described = problem_.operands.*kOperands[index] = operand;
    described.values.data = described.positions.data = described.columns.data = nullptr;
  }
  check_sizes(task, matrices_, data_);
}

void Validated::check_values(const OnHost& on_host) const {
  for (size_t index = 0; problem_.task != Task::prune && index < matrices_.size(); ++index) {
    const MatrixArguments& matrix = matrices_[index];
    Operand operand = data_.*kOperands[index];
    if (!operand.sparse() || matrix.positions.empty() || matrix.columns.empty()) continue;
    operand.positions.data = const_cast<std::byte*>(on_host(matrix.positions));
    operand.columns.data = const_cast<std::byte*>(on_host(matrix.columns));
    const MatrixItems items =
        distinct_items(problem_.items, {operand.positions.layout, operand.columns.layout});
    for (int64_t item = 0; item < items.count(); ++item) {
      check_pattern(matrix, SparsityPattern(operand, items, item));
    }
  }
}

}  // namespace attentile::vnm
