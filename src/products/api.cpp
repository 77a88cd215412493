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
}  // namespace attentile::api

using attentile::api::Products;

using ScoresArgs = attentile_attention_scores_args;
using ScoresGradients = attentile_attention_scores_gradients;
constexpr Products kScores("attention_scores");
constexpr Products kScoresBackward("attention_scores backward");

attentile_status attentile_attention_scores(const ScoresArgs* args,
                                            const attentile_context* context) {
  return kScores.run(context, args);
}

attentile_status attentile_attention_scores_workspace(const ScoresArgs* args,
                                                      const attentile_context* context,
                                                      size_t* bytes) {
  return kScores.workspace(bytes, context, args);
}

attentile_status attentile_attention_scores_explain(const ScoresArgs* args,
                                                    const attentile_context* context,
                                                    const char** text) {
  return kScores.explain(text, context, args);
}

attentile_status attentile_attention_scores_backward(const ScoresArgs* args,
                                                     const ScoresGradients* gradients,
                                                     const attentile_context* context) {
  return kScoresBackward.run(context, args, gradients);
}

attentile_status attentile_attention_scores_backward_workspace(const ScoresArgs* args,
                                                               const ScoresGradients* gradients,
                                                               const attentile_context* context,
                                                               size_t* bytes) {
  return kScoresBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_attention_scores_backward_explain(const ScoresArgs* args,
                                                             const ScoresGradients* gradients,
                                                             const attentile_context* context,
                                                             const char** text) {
  return kScoresBackward.explain(text, context, args, gradients);
}

using TriangularArgs = attentile_triangular_matmul_args;
using TriangularGradients = attentile_triangular_matmul_gradients;
constexpr Products kTriangular("triangular_matmul");
constexpr Products kTriangularBackward("triangular_matmul backward");

attentile_status attentile_triangular_matmul(const TriangularArgs* args,
                                             const attentile_context* context) {
  return kTriangular.run(context, args);
}

attentile_status attentile_triangular_matmul_workspace(const TriangularArgs* args,
                                                       const attentile_context* context,
                                                       size_t* bytes) {
  return kTriangular.workspace(bytes, context, args);
}

attentile_status attentile_triangular_matmul_explain(const TriangularArgs* args,
                                                     const attentile_context* context,
                                                     const char** text) {
  return kTriangular.explain(text, context, args);
}

attentile_status attentile_triangular_matmul_backward(const TriangularArgs* args,
                                                      const TriangularGradients* gradients,
                                                      const attentile_context* context) {
  return kTriangularBackward.run(context, args, gradients);
}

attentile_status attentile_triangular_matmul_backward_workspace(
    const TriangularArgs* args, const TriangularGradients* gradients,
    const attentile_context* context, size_t* bytes) {
  return kTriangularBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_triangular_matmul_backward_explain(const TriangularArgs* args,
                                                              const TriangularGradients* gradients,
                                                              const attentile_context* context,
                                                              const char** text) {
  return kTriangularBackward.explain(text, context, args, gradients);
}

using BatchedArgs = attentile_batched_matmul_args;
using BatchedGradients = attentile_batched_matmul_gradients;
constexpr Products kBatched("batched_matmul");
constexpr Products kBatchedBackward("batched_matmul backward");

attentile_status attentile_batched_matmul(const BatchedArgs* args,
                                          const attentile_context* context) {
  return kBatched.run(context, args);
}

attentile_status attentile_batched_matmul_workspace(const BatchedArgs* args,
                                                    const attentile_context* context,
                                                    size_t* bytes) {
  return kBatched.workspace(bytes, context, args);
}

attentile_status attentile_batched_matmul_explain(const BatchedArgs* args,
                                                  const attentile_context* context,
                                                  const char** text) {
  return kBatched.explain(text, context, args);
}

attentile_status attentile_batched_matmul_backward(const BatchedArgs* args,
                                                   const BatchedGradients* gradients,
                                                   const attentile_context* context) {
  return kBatchedBackward.run(context, args, gradients);
}

attentile_status attentile_batched_matmul_backward_workspace(const BatchedArgs* args,
                                                             const BatchedGradients* gradients,
                                                             const attentile_context* context,
                                                             size_t* bytes) {
  return kBatchedBackward.workspace(bytes, context, args, gradients);
}

attentile_status attentile_batched_matmul_backward_explain(const BatchedArgs* args,
                                                           const BatchedGradients* gradients,
                                                           const attentile_context* context,
                                                           const char** text) {
  return kBatchedBackward.explain(text, context, args, gradients);
}
