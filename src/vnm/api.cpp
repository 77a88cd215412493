// The C ABI of V:N:M matrices.
#include <algorithm>
#include <limits>

#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::api {

using Vnm = Operation<vnm::Validated>;

ATTENTILE_DEFINE_PASS(attentile_vnm_prune, Vnm("vnm_prune"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::prune, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_convert, Vnm("vnm_convert"),
                      (const attentile_vnm_conversion_args* args), vnm::Task::convert, args)
ATTENTILE_DEFINE_PASS(attentile_vnm_product, Vnm("vnm_product"),
                      (const attentile_vnm_product_args* args), args)

namespace {

// How many values (2 in a group) or gathered columns (4) a row has.
int64_t row_length(const attentile_vnm_matrix& matrix, int64_t per_group) {
  const int64_t m = std::max<int64_t>(matrix.m, 4);
  const int64_t width = std::clamp<int64_t>(matrix.width, 0, std::numeric_limits<int32_t>::max());
  return width / m * per_group + std::min(width % m, per_group);
}

bool is_sparse(const attentile_vnm_matrix& matrix) {
  return matrix.positions.dtype != ATTENTILE_ABSENT;
}

// The batch axes of the tensors that say what is kept.
Shape pattern_batch(const attentile_vnm_matrix& matrix) {
  if (!is_sparse(matrix)) return {};
  return broadcast({input("positions", matrix.positions).shape().without_last(2),
                    input("columns", matrix.columns).shape().without_last(2)});
}

// An input, as a call sees it.
struct Factor {
  Argument values;
  Shape batch;
  int64_t rows;
  int64_t columns;

  Factor(const char* name, const attentile_vnm_matrix& matrix)
      : values(input(name, matrix.values)),
        batch(broadcast({values.shape().without_last(2), pattern_batch(matrix)})),
        rows(values.size_from_end(1)),
        columns(is_sparse(matrix) ? matrix.width : values.size_from_end(0)) {
    if (matrix.transposed != 0) std::swap(rows, columns);
  }
};

// The values of `out`, which has the rows of `left` and the columns of `right`.
attentile_tensor values_of(const attentile_vnm_matrix& out, const Factor& left,
                           const Factor& right) {
  const Shape batch = broadcast({left.batch, right.batch, pattern_batch(out)});
  int64_t rows = left.rows, columns = right.columns;
  if (out.transposed != 0) std::swap(rows, columns);
  if (is_sparse(out)) columns = row_length(out, 2);
  return row_major(left.values, batch.followed_by({rows, columns}), left.values.type());
}

}  // namespace

ATTENTILE_API attentile_status attentile_vnm_prune_result(attentile_vnm_conversion_args* args,
                                                          attentile_tensor* result) {
  return describe_result("vnm_prune", args, result, [&](const auto& known) {
    const Factor source("source", known.source);
    const int64_t rows = known.target.transposed != 0 ? source.columns : source.rows;
    const int64_t gathered = row_length(known.target, 4);
    const auto matrices = [&](int64_t height, int64_t length, ElementType type) {
      return row_major(source.values, source.batch.followed_by({height, length}), type);
    };
    if (result == &args->target.values) {
      return matrices(rows, row_length(known.target, 2), source.values.type());
    }
    if (result == &args->target.positions) {
      return matrices(rows, ceil_div<int64_t>(gathered, 32), ElementType::int32);
    }
    if (result != &args->target.columns) refuse_result();
    const int64_t blocks = rows <= 0 ? 0 : (rows - 1) / std::max<int64_t>(known.target.v, 1) + 1;
    return matrices(blocks, gathered, ElementType::int32);
  });
}

ATTENTILE_API attentile_status attentile_vnm_convert_result(attentile_vnm_conversion_args* args,
                                                            attentile_tensor* result) {
  return describe_result("vnm_convert", args, result, [&](const auto& known) {
    if (result != &args->target.values) refuse_result();
    const Factor source("source", known.source);
    return values_of(known.target, source, source);
  });
}

ATTENTILE_API attentile_status attentile_vnm_product_result(attentile_vnm_product_args* args,
                                                            attentile_tensor* result) {
  return describe_result("vnm_product", args, result, [&](const auto& known) {
    if (result != &args->out.values) refuse_result();
    return values_of(known.out, {"a", known.a}, {"b", known.b});
  });
}

}  // namespace attentile::api
