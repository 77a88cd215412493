// The operators of the score products.
#include <algorithm>

#include "blas.hpp"
#include "call.hpp"

namespace attentile::torch {
namespace {

enum class Kind { forward, into, backward };

// The steps of a product of `left` and `right`, up to run().
template <Kind kKind>
void declare(Call& call, const char* left_name, attentile_tensor& left, const char* right_name,
             attentile_tensor& right, attentile_tensor& out,
             std::array<attentile_tensor*, 3> gradients, const auto& read_options) {
  call.input(left_name, left);
  call.input(right_name, right);
  if (kKind == Kind::into) call.mutable_input("out", out);
  if (kKind == Kind::backward) call.input("grad_out", *gradients[2]);
  read_options();
  if (kKind == Kind::forward) call.result("out", out);
  if (kKind != Kind::backward) return;
  call.read_wanted_gradients();
  call.gradient(*gradients[0], left);
  call.gradient(*gradients[1], right);
}

template <Kind kKind>
void scores(Call& call) {
  auto args = sized_struct<attentile_attention_scores_args>();
  auto gradients = sized_struct<attentile_attention_scores_gradients>();
  declare<kKind>(call, "q", args.q, "k", args.k, args.out,
                 {&gradients.q, &gradients.k, &gradients.out}, [&] {
                   args.has_scale = call.optional_real("scale", args.scale);
                   args.causal = call.flag("causal");
                   args.feature_map = static_cast<int32_t>(call.integer("feature_map"));
                   args.no_fill = !call.optional_real("fill", args.fill);
                 });
  if (kKind != Kind::backward) return call.run(ATTENTILE_FORWARD(attentile_attention_scores, args));
  call.run(ATTENTILE_BACKWARD(attentile_attention_scores, args), &gradients);
}

template <Kind kKind>
void triangular(Call& call) {
  auto args = sized_struct<attentile_triangular_matmul_args>();
  auto gradients = sized_struct<attentile_triangular_matmul_gradients>();
  declare<kKind>(call, "p", args.p, "v", args.v, args.out,
                 {&gradients.p, &gradients.v, &gradients.out},
                 [&] { args.transpose = call.flag("transpose"); });
  if (kKind != Kind::backward)
    return call.run(ATTENTILE_FORWARD(attentile_triangular_matmul, args));
  call.run(ATTENTILE_BACKWARD(attentile_triangular_matmul, args), &gradients);
}

// One list, as each costs PyTorch more than the rest of a small call: None for the default, or the
// two contracted axes, and then perhaps the number of batching axes, x's and y's.
void read_axes(Call& call, attentile_batched_matmul_args& args) {
  std::array<int64_t, 3 + 2 * ATTENTILE_MAX_BATCHING_DIMS> axes{};
  const int64_t given = call.integers("axes", axes, /*optional=*/true);
  args.has_contracting_dims = 1;
  args.contracting_dims[0] = given < 0 ? -1 : axes[0];
  args.contracting_dims[1] = given < 0 ? -2 : axes[1];
  args.has_batching_dims = given > 2;
  args.batching_count = axes[2];
  const int64_t count = std::clamp<int64_t>(axes[2], 0, ATTENTILE_MAX_BATCHING_DIMS);
  std::copy_n(&axes[3], count, args.batching_dims[0]);
  std::copy_n(&axes[3] + count, count, args.batching_dims[1]);
}

// With `blas`, PyTorch's BLAS computes the results that it can, and the library the rest.
template <Kind kKind>
void batched(Call& call) {
  auto args = sized_struct<attentile_batched_matmul_args>();
  auto gradients = sized_struct<attentile_batched_matmul_gradients>();
  bool blas = false;
  declare<kKind>(call, "x", args.x, "y", args.y, args.out,
                 {&gradients.x, &gradients.y, &gradients.out}, [&] {
                   read_axes(call, args);
                   blas = call.flag("blas");
                 });
  if (!call.prepare(ATTENTILE_RESULTS(attentile_batched_matmul, args))) return;
  if (kKind == Kind::forward) {
    if (!blas || !multiply_by_blas(call, args)) {
      call.execute(ATTENTILE_PASS(attentile_batched_matmul), &args);
    }
  } else if (!blas || !differentiate_by_blas(call, args, gradients)) {
    call.execute(ATTENTILE_PASS(attentile_batched_matmul_backward), &args, &gradients);
  }
  call.finish();
}

ATTENTILE_OPERATOR(attention_scores, scores<Kind::forward>);
ATTENTILE_OPERATOR(attention_scores_out, scores<Kind::into>);
ATTENTILE_OPERATOR(attention_scores_backward, scores<Kind::backward>);
ATTENTILE_OPERATOR(triangular_matmul, triangular<Kind::forward>);
ATTENTILE_OPERATOR(triangular_matmul_out, triangular<Kind::into>);
ATTENTILE_OPERATOR(triangular_matmul_backward, triangular<Kind::backward>);
ATTENTILE_OPERATOR(batched_matmul, batched<Kind::forward>);
ATTENTILE_OPERATOR(batched_matmul_backward, batched<Kind::backward>);

}  // namespace
}  // namespace attentile::torch
