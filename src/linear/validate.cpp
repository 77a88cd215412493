#include "linear/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"
#include "delta/checks.hpp"
#include "linear/as_delta.hpp"

namespace attentile {
namespace {

using Args = attentile_linear_attention_args;
using Gradients = attentile_linear_attention_gradients;
using Arguments = LinearOperands<Argument>;

constexpr StructFormat kArgsFormat = {"args", offsetof(Args, denominators), offsetof(Args, q),
                                      offsetof(Args, scale)};
constexpr StructFormat kLaterTensorsFormat = {"args", offsetof(Args, denominators),
                                              offsetof(Args, feature_log_decay), sizeof(Args)};
constexpr StructFormat kGradientsFormat = {"gradients", offsetof(Gradients, final_kv),
                                           offsetof(Gradients, out), sizeof(Gradients)};
constexpr double kDefaultEps = 1e-6;

LinearOperands<TensorUse> uses_of(bool backward, const Args& args, const Gradients& gradients) {
  LinearOperands<TensorUse> uses = {.q = {&args.q, 3},
                                    .k = {&args.k, 3},
                                    .v = {&args.v, 3},
                                    .log_decay = {&args.log_decay, 2},
                                    .feature_log_decay = {&args.feature_log_decay, 3},
                                    .key_lengths = {&args.key_lengths, 0},
                                    .cu_seqlens = {&args.cu_seqlens, 0},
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
  uses.grad_feature_log_decay = {&gradients.feature_log_decay, 3, Access::write};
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

void check_presence(const Arguments& given, const LinearProblem& problem) {
  for (const Argument& argument : {given.q, given.k, given.v}) require_present(argument);
  if (!problem.backward || problem.normalize) require_present(given.out);
  if (problem.backward) require_present(given.grad_out);
  if (problem.backward && problem.normalize) require_present(given.denominators);
  if (given.denominators.present() && !problem.normalize) {
    fail(Fault::invalid_argument, "denominators are asked for without normalize; expected both");
  }
  for (const Argument& decay : {given.log_decay, given.feature_log_decay}) {
    if (!decay.present() || problem.causal) continue;
    fail(Fault::invalid_argument, decay.name(),
         " is given without causal; decay needs an order in time");
  }
  if (given.cu_seqlens.present() && given.key_lengths.present()) {
    fail(Fault::invalid_argument,
         "cu_seqlens and key_lengths are both given; expected at most one");
  }
}

void check_types(const Arguments& given) {
  using enum ElementType;
  require_floating(given.q);
  for (const Argument& argument : {given.k, given.v, given.out, given.grad_out}) {
    require_type_of(argument, given.q);
  }
  require_type(given.log_decay, {given.q.type(), float32});
  require_type(given.feature_log_decay, {given.q.type(), float32});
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
  if (given.cu_seqlens.present()) common_size(given.q, given.k, 1, "tokens", "with cu_seqlens ");
  require_grouped_heads(given.q, given.k);
  if (given.feature_log_decay.present()) {
    delta::require_features(given.k, given.v, "with feature_log_decay, ");
  }
}

void count_sequences(const Arguments& given, const Shape& batch, LinearProblem& problem) {
  const int64_t features = std::max(problem.key_features, problem.value_features);
  const Shape largest =
      batch.followed_by({std::max(problem.query_heads, problem.key_heads),
                         std::max({problem.queries, problem.keys, features}), features});
  if (!within_extent(largest)) {
    fail(Fault::invalid_argument, "q, k, v and the state together broadcast to ", largest,
         "; expected at most 2^58 elements");
  }
  problem.sequences = delta::count_sequences(given.cu_seqlens, batch);
}

void check_shapes(const Arguments& given, const Shape& batch, const LinearProblem& problem) {
  const bool packed = given.cu_seqlens.present();
  const bool has_heads = std::max({given.q.rank(), given.k.rank(), given.v.rank()}) > 2;
  const Shape key_heads = has_heads ? batch.followed_by({problem.key_heads}) : batch;
  const Shape query_heads = has_heads ? batch.followed_by({problem.query_heads}) : batch;
  const Shape rows = query_heads.followed_by({problem.queries});
  const Shape keys = key_heads.followed_by({problem.keys});
  Shape k_sum = packed ? Shape{problem.sequences} : batch;
  if (has_heads) k_sum.append(problem.key_heads);
  k_sum.append(problem.key_features);
  const Shape kv = k_sum.followed_by({problem.value_features});

  const bool in_full = packed || given.feature_log_decay.present();
  const int head_axes = in_full && has_heads ? 1 : 0;
  delta::require_last_axes(given.log_decay, keys, in_full ? head_axes + 1 : 0);
  delta::require_last_axes(given.feature_log_decay, keys.followed_by({problem.key_features}),
                           head_axes + 2);
  require_broadcasts_to(given.key_lengths, batch);
  delta::require_last_axes(given.initial_kv, kv, head_axes + 2);
  delta::require_last_axes(given.initial_k_sum, k_sum, head_axes + 1);
  if (packed) {
    require_shape(given.initial_kv, kv);
    require_shape(given.initial_k_sum, k_sum);
  }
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
  require_gradient_of(given.grad_feature_log_decay, given.feature_log_decay);
  require_gradient_of(given.grad_initial_kv, given.initial_kv);
  require_gradient_of(given.grad_initial_k_sum, given.initial_k_sum);
}

// In a packed call, the first axis of these counts the sequences.
void list_by_sequence(const Arguments& given, const LinearOperands<TensorUse>& uses,
                      LinearOperands<Layout>& layouts) {
  const Argument* const listed[] = {
      &given.cu_seqlens,       &given.initial_kv,      &given.initial_k_sum,
      &given.final_kv,         &given.final_k_sum,     &given.grad_final_kv,
      &given.grad_final_k_sum, &given.grad_initial_kv, &given.grad_initial_k_sum};
  for_each_linear_operand(
      [&](const char*, const TensorUse& use, const Argument& argument, Layout& layout) {
        if (!layout.present() || std::ranges::find(listed, &argument) == std::end(listed)) return;
        layout = delta::listed_layout(argument, use.inner_axes);
      },
      uses, given, layouts);
}

}  // namespace

ValidatedLinear::ValidatedLinear(const Args* given_args, IfBackward<Gradients> given_gradients) {
  const Args args = read_sized_struct(given_args, kArgsFormat);
  check_sized_struct(given_args, sizeof(Args), kLaterTensorsFormat);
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
  feature_log_decay_ = given.feature_log_decay;
  key_lengths_ = given.key_lengths;
  cu_seqlens_ = given.cu_seqlens;
  read_options(args, problem_);
  check_presence(given, problem_);
  check_types(given);
  read_sizes(given, problem_);
  const Shape batch = broadcast_batch({given.q, given.k, given.v});
  count_sequences(given, batch, problem_);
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
  if (problem_.packed()) list_by_sequence(given, uses, problem_.layouts);
  delta::require_within_sums("scale", problem_.scale, problem_.type());
  if (problem_.packed() || feature_log_decay_.present()) {
    delta::require_within_limits(as_delta(problem_));
  }
}

void ValidatedLinear::check_values(const OnHost& on_host) const {
  delta::check_key_lengths(key_lengths_, on_host, problem_.keys);
  delta::check_offsets(cu_seqlens_, on_host, problem_.keys);
  delta::check_log_decay(log_decay_, on_host);
  delta::check_log_decay(feature_log_decay_, on_host);
}

}  // namespace attentile
