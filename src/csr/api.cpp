// The C ABI of batched CSR matrices.
#include <algorithm>

#include "base/api/operation.hpp"
#include "base/api/results.hpp"
#include "csr/plan.hpp"
#include "csr/validate.hpp"

namespace attentile::api {

using Csr = Operation<csr::Validated>;

ATTENTILE_DEFINE_PASS(attentile_csr_convert_count, Csr("csr_convert_count"),
                      (const attentile_csr_convert_args* args), csr::Stage::count, args)
ATTENTILE_DEFINE_PASS(attentile_csr_convert, Csr("csr_convert"),
                      (const attentile_csr_convert_args* args), csr::Stage::forward, args)
ATTENTILE_DEFINE_PASS(attentile_csr_convert_backward, Csr("csr_convert_backward"),
                      (const attentile_csr_convert_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_count, Csr("csr_bmm_count"),
                      (const attentile_csr_bmm_args* args), csr::Stage::count, args)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm, Csr("csr_bmm"), (const attentile_csr_bmm_args* args),
                      csr::Stage::forward, args)
ATTENTILE_DEFINE_PASS(attentile_csr_bmm_backward, Csr("csr_bmm_backward"),
                      (const attentile_csr_bmm_args* args,
                       const attentile_csr_gradients* gradients),
                      csr::Stage::backward, args, gradients)

namespace {

struct Operand {
  bool is_dense;
  Argument values;
  Shape shape;

  Operand(const char* name, const attentile_csr_or_dense& given)
      : is_dense(given.csr.values.dtype == ATTENTILE_ABSENT),
        values(input(name, is_dense ? given.dense : given.csr.values)),
        shape(is_dense ? values.shape()
                       : Shape(given.csr.shape,
                               std::clamp<int64_t>(given.csr.rank, 0, ATTENTILE_MAX_RANK))) {}
};

template <typename Args>
attentile_tensor describe_out(Args* args, const Args& known, const attentile_tensor* result,
                              const Operand& a, const Shape& shape, bool keeps_capacity) {
  if (known.size < offsetof(Args, out) + sizeof(known.out)) refuse_result();
  if (result == &args->out.dense) return row_major(a.values, shape, a.values.type());
  const int64_t counted = known.entries == nullptr ? 0 : *known.entries;
  return describe_csr(args->out.csr, result, a.values, shape,
                      keeps_capacity ? a.values.size_from_end(0) : counted);
}

}  // namespace

ATTENTILE_API attentile_status attentile_csr_convert_result(attentile_csr_convert_args* args,
                                                            attentile_tensor* result) {
  return describe_result("csr_convert", args, result, [&](const auto& known) {
    const Operand a("a", known.a);
    const Shape transposed =
        a.shape.without_last(2).followed_by({a.shape.from_end(0), a.shape.from_end(1)});
    return describe_out(args, known, result, a, known.transpose != 0 ? transposed : a.shape,
                        !a.is_dense);
  });
}

ATTENTILE_API attentile_status attentile_csr_bmm_result(attentile_csr_bmm_args* args,
                                                        attentile_tensor* result) {
  return describe_result("csr_bmm", args, result, [&](const auto& known) {
    const Operand a("a", known.a), b("b", known.b);
    const Shape shape = broadcast({a.shape.without_last(2), b.shape.without_last(2)})
                            .followed_by({a.shape.from_end(1), b.shape.from_end(0)});
    return describe_out(args, known, result, a, shape, false);
  });
}

}  // namespace attentile::api
