#include "linear/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile {
namespace {

using Args = attentile_linear_attention_args;
using Gradients = attentile_linear_attention_gradients;
using Arguments = LinearOperands<Argument>;

constexpr StructFormat kArgsFormat = {"args", offsetof(Args, denominators), offsetof(Args, q),
                                      offsetof(Args, scale)};
constexpr StructFormat kGradientsFormat = {"gradients", offsetof(Gradients, final_kv),
                                           offsetof(Gradients, out), sizeof(Gradients)};
constexpr double kDefaultEps = 1e-6;

LinearOperands<TensorUse> uses_of(bool backward, const Args& args, const Gradients& gradients) {
  LinearOperands<TensorUse> uses = {.q = {&args.q, 3},
                                    .k = {&args.k, 3},
                                    .v = {&args.v, 3},
                                    .log_decay = {&args.log_decay, 2},
                                    .key_lengths = {&args.key_lengths, 0},
                                    .initial_kv = {&args.initial_kv, 3},
                                    .initial_k_sum = {&args.initial_k_sum, 2}};
  if (!backward) {
    uses.out = {&args.out, 3, Access::write};
    uses.denominators = {&args.denominators, 2, Access::write};
    uses.final_kv = {&args.final_kv, 3, Access::write};
    uses.final_k_sum = {&args.final_k_sum, 2, Access::write};
    return uses;
  }
  if (args.normalize != 0) {
    uses.out = {&args.out, 3};
    uses.denominators = {&args.denominators, 2};
  }
  uses.grad_out = {&gradients.out, 3};
  uses.grad_final_kv = {&gradients.final_kv, 3};
  uses.grad_final_k_sum = {&gradients.final_k_sum, 2};
  uses.grad_q = {&gradients.q, 3, Access::write};
  uses.grad_k = {&gradients.k, 3, Access::write};
  uses.grad_v = {&gradients.v, 3, Access::write};
  uses.grad_log_decay = {&gradients.log_decay, 2, Access::write};
  uses.grad_initial_kv = {&gradients.initial_kv, 3, Access::write};
  uses.grad_initial_k_sum = {&gradients.initial_k_sum, 2, Access::write};
  return uses;
}

void read_options(const Args& args, LinearProblem& problem) {
  require_unset("reserved", args.reserved);
  problem.causal = args.causal != 0;
  problem.normalize = args.normalize != 0;
  problem.feature_map = read_feature_map(args.feature_map);
  problem.scale = scale_or(args, 1);
  problem.eps = args.has_eps != 0 ? args.eps : kDefaultEps;
  require_option(std::isfinite(problem.eps) && problem.eps >= 0, "eps", problem.eps,
                 "a finite number, at least 0");
}

// Rounded to the type of the sums, such a number would silently become 0 or an infinity.
void require_within_sums(const char* name, double number, ElementType type) {
  using Limits = std::numeric_limits<float>;
  const double size = std::abs(number);
  if (type == ElementType::float64 || size == 0) return;
  if (size >= Limits::min() && size <= Limits::max()) return;
  fail(Fault::unsupported, name, " is ", number,
       "; unless q is float64 it must be 0 or of a size from ", Limits::min(), " to ",
       Limits::max());
}

void check_presence(const Arguments& given, const LinearProblem& problem) {
  for (const Argument& argument : {given.q, given.k, given.v}) require_present(argument);
  if (!problem.backward || problem.normalize) require_present(given.out);
  if (problem.backward) require_present(given.grad_out);
  if (problem.backward && problem.normalize) require_present(given.denominators);
  if (given.denominators.present() && !problem.normalize) {
    fail(Fault::invalid_argument, "denominators are asked for without normalize; expected both");
  }
  if (given.log_decay.present() && !problem.causal) {
    fail(Fault::invalid_argument,
         "log_decay is given without causal; decay needs an order in time");
  }
}

void check_types(const Arguments& given) {
  using enum ElementType;
  require_floating(given.q);
  for (const Argument& argument : {given.k, given.v, given.out, given.grad_out}) {
    require_type_of(argument, given.q);
  }
  require_type(given.log_decay, {given.q.type(), float32});
  require_type(given.key_lengths, {int32, int64});
  for (const Argument& argument :
       {given.initial_kv, given.initial_k_sum, given.denominators, given.final_kv,
        given.final_k_sum, given.grad_final_kv, given.grad_final_k_sum}) {
    require_type(argument, {wide_type(given.q.type())});
  }
}

void read_sizes(const Arguments& given, LinearProblem& problem) {
  for (const Argument& argument : {given.q, given.k, given.v}) {
    require_rank(argument, 2, "[..., heads, tokens, features]");
  }
  problem.query_heads = given.q.size_from_end(2);
  problem.key_heads = common_size(given.k, given.v, 2, "heads");
  problem.queries = given.q.size_from_end(1);
  problem.keys = common_size(given.k, given.v, 1, "tokens");
  problem.key_features = common_size(given.q, given.k, 0, "features");
  problem.value_features = given.v.size_from_end(0);
  if (problem.causal) common_size(given.q, given.k, 1, "tokens", "with causal ");
  require_grouped_heads(given.q, given.k);
}

// A state's batch axes and heads may broadcast, but features that did would hide a mistake.
void require_state(const Argument& state, const Shape& full, int feature_axes) {
  for (int axis = 0; state.present() && axis < feature_axes; ++axis) {
    if (axis >= state.rank() || state.size_from_end(axis) != full.from_end(axis)) {
      require_shape(state, full);
    }
  }
  require_broadcasts_to(state, full);
}

void check_shapes(const Arguments& given, const Shape& batch, const LinearProblem& problem) {
  const int64_t features = std::max(problem.key_features, problem.value_features);
  const Shape largest =
      batch.followed_by({std::max(problem.query_heads, problem.key_heads),
                         std::max({problem.queries, problem.keys, features}), features});
  if (!within_extent(largest)) {
    fail(Fault::invalid_argument, "q, k, v and the state together broadcast to ", largest,
         "; expected at most 2^58 elements");
  }
  const bool has_heads = std::max({given.q.rank(), given.k.rank(), given.v.rank()}) > 2;
  const Shape key_heads = has_heads ? batch.followed_by({problem.key_heads}) : batch;
  const Shape query_heads = has_heads ? batch.followed_by({problem.query_heads}) : batch;
  const Shape rows = query_heads.followed_by({problem.queries});
  const Shape k_sum = key_heads.followed_by({problem.key_features});
  const Shape kv = k_sum.followed_by({problem.value_features});

  require_broadcasts_to(given.log_decay, key_heads.followed_by({problem.keys}));
  require_broadcasts_to(given.key_lengths, batch);
  require_state(given.initial_kv, kv, 2);
  require_state(given.initial_k_sum, k_sum, 1);
  for (const Argument& argument : {given.out, given.grad_out}) {
    require_shape(argument, rows.followed_by({problem.value_features}));
  }
  require_shape(given.denominators, rows);
  for (const Argument& each : {given.final_kv, given.grad_final_kv}) require_shape(each, kv);
  for (const Argument& each : {given.final_k_sum, given.grad_final_k_sum}) {
    require_shape(each, k_sum);
  }
  require_gradient_of(given.grad_q, given.q);
  require_gradient_of(given.grad_k, given.k);
  require_gradient_of(given.grad_v, given.v);
  require_gradient_of(given.grad_log_decay, given.log_decay);
  require_gradient_of(given.grad_initial_kv, given.initial_kv);
  require_gradient_of(given.grad_initial_k_sum, given.initial_k_sum);
}

}  // namespace

ValidatedLinear::ValidatedLinear(const Args* given_args, IfBackward<Gradients> given_gradients) {
  const Args args = read_sized_struct(given_args, kArgsFormat);
  const Gradients gradients = read_sized_struct(given_gradients, kGradientsFormat);
  problem_.backward = given_gradients.has_value();
  const LinearOperands<TensorUse> uses = uses_of(problem_.backward, args, gradients);
  Arguments given;
  for_each_linear_operand(
      [&](const char* name, const TensorUse& use, Argument& argument) {
        argument = memory_.take(name, use.view, use.access);
      },
      uses, given);
  log_decay_ = given.log_decay;
  key_lengths_ = given.key_lengths;
  read_options(args, problem_);
  check_presence(given, problem_);
  check_types(given);
  read_sizes(given, problem_);
  const Shape batch = broadcast_batch({given.q, given.k, given.v});
  check_shapes(given, batch, problem_);

  BatchLayouts layouts(batch);
  for_each_linear_operand(
      [&](const char*, const TensorUse& use, const Argument& argument, Layout& layout, void*& at) {
        // An empty gradient's strides say nothing of which axes it is summed over.
        if (problem_.backward && use.access == Access::write && argument.empty()) return;
        layouts.set(layout, argument, use.inner_axes);
        at = argument.view().data;
      },
      uses, given, problem_.layouts, data_);
  problem_.batch = layouts.merge();
  require_within_sums("scale", problem_.scale, problem_.type());
}

}  // namespace attentile
