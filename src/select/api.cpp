// The C ABI of selecting keys.
#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "select/plan.hpp"
#include "select/validate.hpp"

namespace attentile::api {

ATTENTILE_DEFINE_PASS(attentile_sparse_select, Operation<selection::Validated>("sparse.select"),
                      (const attentile_sparse_select_args* args), args)

ATTENTILE_API attentile_status attentile_sparse_select_result(attentile_sparse_select_args* args,
                                                              attentile_tensor* result) {
  return describe_result("sparse.select", args, result, [&](const auto& known) {
    if (result != &args->indices) refuse_result();
    const Argument q = input("q", known.q), k = input("k", known.k);
    const Shape shape =
        selection::indices_shape(q, k, input("weights", known.weights), known.top_k);
    return row_major(q, shape, ElementType::int32);
  });
}

}  // namespace attentile::api
