#include "linear/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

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

// How a pass uses one tensor. With no view, it ignores it.
struct LinearUse {
  const attentile_tensor* view = nullptr;
  int inner_axes = 0;
  Access access = Access::read;
};

LinearOperands<LinearUse> uses_of(bool backward, const Args& args, const Gradients& gradients) {
  LinearOperands<LinearUse> uses = {.q = {&args.q, 3},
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
  if (args.feature_map < ATTENTILE_NO_FEATURE_MAP || args.feature_map > ATTENTILE_ELU_PLUS_ONE) {
    fail(Fault::invalid_argument, "feature_map is ", args.feature_map,
         "; expected an attentile_feature_map");
  }
  if (args.reserved != 0) {
    fail(Fault::invalid_argument, "reserved is ", args.reserved, "; expected 0");
  }
  problem.causal = args.causal != 0;
  problem.normalize = args.normalize != 0;
  problem.feature_map = static_cast<FeatureMap>(args.feature_map);
  problem.scale = args.has_scale != 0 ? args.scale : 1;
  problem.eps = args.has_eps != 0 ? args.eps : kDefaultEps;
  if (!std::isfinite(problem.scale)) {
    fail(Fault::invalid_argument, "scale is ", problem.scale, "; expected a finite number");
  }
  if (!std::isfinite(problem.eps) || problem.eps < 0) {
    fail(Fault::invalid_argument, "eps is ", problem.eps, "; expected a finite number, at least 0");
  }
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
  for (const Argument& argument : {given.k, given.v}) require_present(argument);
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
  require_type(given.q, {float32, float16, bfloat16, float64});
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

// Returns the size that both have along an axis, counted from the last.
int64_t matching_size(const Argument& a, const Argument& b, int axis, const char* what,
                      const char* condition = "") {
  if (a.size_from_end(axis) == b.size_from_end(axis)) return a.size_from_end(axis);
  fail(Fault::invalid_argument, a.name(), " has ", a.size_from_end(axis), " ", what, " and ",
       b.name(), " has ", b.size_from_end(axis), "; ", condition, "they must have the same number");
}

void read_sizes(const Arguments& given, LinearProblem& problem) {
  for (const Argument& argument : {given.q, given.k, given.v}) {
    require_rank(argument, 2, "[..., heads, tokens, features]");
  }
  problem.query_heads = given.q.size_from_end(2);
  problem.key_heads = matching_size(given.k, given.v, 2, "heads");
  problem.queries = given.q.size_from_end(1);
  problem.keys = matching_size(given.k, given.v, 1, "tokens");
  problem.key_features = matching_size(given.q, given.k, 0, "features");
  problem.value_features = given.v.size_from_end(0);
  if (problem.causal) matching_size(given.q, given.k, 1, "tokens", "with causal ");
  if (problem.query_heads > 0 &&
      (problem.key_heads == 0 || problem.query_heads % problem.key_heads != 0)) {
    fail(Fault::invalid_argument, "q has ", problem.query_heads, " heads and k has ",
         problem.key_heads, "; the query heads must be a multiple of the key heads");
  }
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

// gradients_ stays unset, since the forward pass never reads it.
ValidatedLinear::ValidatedLinear(const Args* args) : args_(read_sized_struct(args, kArgsFormat)) {
  validate();
}

ValidatedLinear::ValidatedLinear(const Args* args, const Gradients* gradients)
    : args_(read_sized_struct(args, kArgsFormat)),
      gradients_(read_sized_struct(gradients, kGradientsFormat)) {
  problem_.backward = true;
  validate();
}

void ValidatedLinear::validate() {
  const LinearOperands<LinearUse> uses = uses_of(problem_.backward, args_, gradients_);
  Arguments given;
  require_present(q());
  for_each_linear_operand(
      [&](const char* name, const LinearUse& use, Argument& argument) {
        argument = Argument(name, use.view);
        if (argument.present()) check_view(argument);
        require_device_of(argument, q());
      },
      uses, given);
  read_options(args_, problem_);
  check_presence(given, problem_);
  check_types(given);
  read_sizes(given, problem_);
  const Shape batch = broadcast_batch({given.q, given.k, given.v});
  check_shapes(given, batch, problem_);

  std::array<Layout*, sizeof(LinearData) / sizeof(void*)> layouts{};
  size_t count = 0;
  for_each_linear_operand(
      [&](const char*, const LinearUse& use, const Argument& given_as, Layout& layout, void*& at) {
        // An empty gradient's strides say nothing of which axes it is summed over.
        const bool is_gradient = problem_.backward && use.access == Access::write;
        if (!given_as.present() || (is_gradient && given_as.empty())) return;
        memory_.add(given_as, use.access);
        at = given_as.view().data;
        layout = layout_of(given_as, batch, use.inner_axes);
        layouts[count++] = &layout;
      },
      uses, given, problem_.layouts, data_);
  problem_.batch = merge_batch_axes(batch, {layouts.data(), count});
  require_within_sums("scale", problem_.scale, problem_.type());
}

}  // namespace attentile
