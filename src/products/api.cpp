// The C ABI of the score products.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "products/cpu/run.hpp"
#include "products/gpu/run.hpp"
#include "products/plan.hpp"
#include "products/validate.hpp"

namespace attentile::api {
namespace {

struct LaunchProducts {
  void operator()(const products::ValidatedCall& call, const products::CpuPlan& plan,
                  std::byte* workspace, const Context& context) const {
    cpu::run_products(call.data(), plan, workspace, context.threads());
  }

  void operator()(const products::ValidatedCall& call, const products::GpuPlan& plan,
                  std::byte* workspace, const Context& context) const {
    if constexpr (kWithCuda) cuda::run_products(call.data(), plan, workspace, context.queue());
  }
};

using Products = Operation<products::ValidatedCall, LaunchProducts>;

}  // namespace

ATTENTILE_DEFINE_PASS(attentile_attention_scores, Products("attention_scores"),
                      (const attentile_attention_scores_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_attention_scores_backward, Products("attention_scores backward"),
                      (const attentile_attention_scores_args* args,
                       const attentile_attention_scores_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_triangular_matmul, Products("triangular_matmul"),
                      (const attentile_triangular_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_triangular_matmul_backward, Products("triangular_matmul backward"),
                      (const attentile_triangular_matmul_args* args,
                       const attentile_triangular_matmul_gradients* gradients),
                      args, gradients)

ATTENTILE_DEFINE_PASS(attentile_batched_matmul, Products("batched_matmul"),
                      (const attentile_batched_matmul_args* args), args)
ATTENTILE_DEFINE_PASS(attentile_batched_matmul_backward, Products("batched_matmul backward"),
                      (const attentile_batched_matmul_args* args,
                       const attentile_batched_matmul_gradients* gradients),
                      args, gradients)

}  // namespace attentile::api
