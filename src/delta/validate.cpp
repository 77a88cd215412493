#include "delta/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"
#include "delta/checks.hpp"

namespace attentile {
namespace {

using Args = attentile_delta_rule_args;
using PoolArgs = attentile_delta_rule_with_states_args;
using Gradients = attentile_delta_rule_gradients;
using Arguments = DeltaOperands<Argument>;
using Uses = DeltaOperands<TensorUse>;

template <typename Struct>
constexpr StructFormat kArgsFormat = {"args", offsetof(Struct, out) + sizeof(attentile_tensor),
                                      offsetof(Struct, q), offsetof(Struct, scale)};
constexpr StructFormat kGradientsFormat = {"gradients", offsetof(Gradients, final_state),
                                           offsetof(Gradients, out), sizeof(Gradients)};

Uses inputs_of(const auto& args) {
  return {.q = {&args.q, 3},
          .k = {&args.k, 3},
          .v = {&args.v, 3},
          .beta = {&args.beta, 2},
          .log_decay = {&args.log_decay, 2},
          .feature_log_decay = {&args.feature_log_decay, 3},
          .cu_seqlens = {&args.cu_seqlens, 0}};
}

void add_gradients(const Gradients& gradients, Uses& uses) {
  uses.grad_out = {&gradients.out, 3};
  uses.grad_final_state = {&gradients.final_state, 3};
  uses.grad_q = {&gradients.q, 3, Access::write};
  uses.grad_k = {&gradients.k, 3, Access::write};
  uses.grad_v = {&gradients.v, 3, Access::write};
  uses.grad_beta = {&gradients.beta, 2, Access::write};
  uses.grad_log_decay = {&gradients.log_decay, 2, Access::write};
  uses.grad_feature_log_decay = {&gradients.feature_log_decay, 3, Access::write};
  uses.grad_initial_state = {&gradients.initial_state, 3, Access::write};
}

void check_types(const Arguments& given) {
  using enum ElementType;
  require_floating(given.q);
  for (const Argument& each : {given.k, given.v, given.out, given.grad_out}) {
    require_type_of(each, given.q);
  }
  for (const Argument& gate : {given.beta, given.log_decay, given.feature_log_decay}) {
    require_type(gate, {given.q.type(), float32});
  }
  for (const Argument& state : {given.initial_state, given.final_state, given.grad_final_state}) {
    require_type(state, {wide_type(given.q.type())});
  }
  require_type(given.state_indices, {int32, int64});
}

void read_sizes(const Arguments& given, DeltaProblem& problem) {
  for (const Argument& each : {given.q, given.k, given.v}) {
    require_rank(each, 3, "[..., heads, tokens, features]");
  }
  problem.key_heads = common_size(given.q, given.k, 2, "heads");
  problem.value_heads = given.v.size_from_end(2);
  problem.tokens = common_size(given.q, given.k, 1, "tokens");
  common_size(given.k, given.v, 1, "tokens");
  problem.key_features = common_size(given.q, given.k, 0, "features");
  problem.value_features = given.v.size_from_end(0);
  if (problem.group() * problem.key_heads != problem.value_heads) {
    fail(Fault::invalid_argument, "v has ", problem.value_heads, " heads and k has ",
         problem.key_heads, "; the value heads must be a multiple of the key heads");
  }
  delta::require_features(given.k, given.v);
}

void count_sequences(const Arguments& given, const Shape& batch, DeltaProblem& problem) {
  const Shape largest = batch.followed_by({std::max(problem.key_heads, problem.value_heads),
                                           std::max(problem.tokens, problem.key_features),
                                           std::max(problem.key_features, problem.value_features)});
  if (!within_extent(largest)) {
    fail(Fault::invalid_argument, "q, k, v and the state together broadcast to ", largest,
         "; expected at most 2^58 elements");
  }
  problem.sequences = delta::count_sequences(given.cu_seqlens, batch);
  if (!given.cu_seqlens.present() && given.state_indices.present() && batch.rank() > 1) {
    fail(Fault::invalid_argument, "q, k and v have batch shape ", batch,
         "; expected one batch axis, with an item for each sequence");
  }
  require_shape(given.state_indices, {problem.sequences});
}

void check_shapes(const Arguments& given, const Shape& batch, const DeltaProblem& problem) {
  const Shape rows = batch.followed_by({problem.value_heads, problem.tokens});
  for (const Argument& gate : {given.beta, given.log_decay}) {
    delta::require_last_axes(gate, rows, 2);
  }
  delta::require_last_axes(given.feature_log_decay, rows.followed_by({problem.key_features}), 3);
  for (const Argument& each : {given.out, given.grad_out}) {
    require_shape(each, rows.followed_by({problem.value_features}));
  }

  const bool indexed = given.state_indices.present();
  const bool listed = indexed || given.cu_seqlens.present();
  const Shape states =
      (listed ? Shape{indexed ? problem.slots : problem.sequences} : batch)
          .followed_by({problem.value_heads, problem.key_features, problem.value_features});
  delta::require_last_axes(given.initial_state, states, 3);
  if (listed) require_shape(given.initial_state, states);
  require_shape(given.final_state, states);
  require_shape(given.grad_final_state, states);

  require_gradient_of(given.grad_q, given.q);
  require_gradient_of(given.grad_k, given.k);
  require_gradient_of(given.grad_v, given.v);
  require_gradient_of(given.grad_beta, given.beta);
  require_gradient_of(given.grad_log_decay, given.log_decay);
  require_gradient_of(given.grad_feature_log_decay, given.feature_log_decay);
  require_gradient_of(given.grad_initial_state, given.initial_state);
}

// Whether the operand's first axis counts sequences or slots, when the call has such a list.
bool is_listed(const Argument& operand, const Arguments& given) {
  const Argument* const listed[] = {&given.cu_seqlens,       &given.state_indices,
                                    &given.initial_state,    &given.final_state,
                                    &given.grad_final_state, &given.grad_initial_state};
  return std::ranges::find(listed, &operand) != std::end(listed);
}

}  // namespace

void ValidatedDelta::take(const Uses& uses) {
  for_each_delta_operand(
      [&](const char* name, const TensorUse& use, Argument& argument) {
        if (use.view != nullptr) argument = memory_.take(name, use.view, use.access);
      },
      uses, given_);
  for (const Argument& each : {given_.q, given_.k, given_.v, given_.beta}) require_present(each);
  require_present(problem_.backward ? given_.grad_out : given_.out);
}

void ValidatedDelta::finish(const Uses& uses, const auto& args) {
  check_types(given_);
  read_sizes(given_, problem_);
  const Shape batch = broadcast_batch({given_.q, given_.k, given_.v});
  count_sequences(given_, batch, problem_);
  check_shapes(given_, batch, problem_);
  delta::require_within_limits(problem_);
  problem_.scale = scale_or(args, 1 / std::sqrt(static_cast<double>(problem_.key_features)));
  delta::require_within_sums("scale", problem_.scale, given_.q.type());
  problem_.l2_norm = args.l2_norm != 0;

  const bool has_list = given_.cu_seqlens.present() || given_.state_indices.present();
  BatchLayouts layouts(batch);
  for_each_delta_operand(
      [&](const char*, const TensorUse& use, const Argument& argument, Layout& layout, void*& at) {
        // An empty gradient's strides say nothing of which axes it is summed over.
        const bool is_gradient = problem_.backward && use.access == Access::write;
        if (!argument.present() || (is_gradient && argument.empty())) return;
        if (has_list && is_listed(argument, given_)) {
          layout = delta::listed_layout(argument, use.inner_axes);
        } else {
          layouts.set(layout, argument, use.inner_axes);
        }
        at = argument.view().data;
      },
      uses, given_, problem_.layouts, data_);
  problem_.batch = layouts.merge();
}

ValidatedDelta::ValidatedDelta(const Args* given_args, IfBackward<Gradients> given_gradients) {
  const Args args = read_sized_struct(given_args, kArgsFormat<Args>);
  const Gradients gradients = read_sized_struct(given_gradients, kGradientsFormat);
  problem_.backward = given_gradients.has_value();
  Uses uses = inputs_of(args);
  uses.initial_state = {&args.initial_state, 3};
  if (problem_.backward) {
    add_gradients(gradients, uses);
  } else {
    uses.out = {&args.out, 3, Access::write};
    uses.final_state = {&args.final_state, 3, Access::write};
  }
  take(uses);
  finish(uses, args);
}

ValidatedDelta::ValidatedDelta(const PoolArgs* given_args) {
  const PoolArgs args = read_sized_struct(given_args, kArgsFormat<PoolArgs>);
  Uses uses = inputs_of(args);
  uses.state_indices = {&args.state_indices, 0};
  uses.out = {&args.out, 3, Access::write};
  take(uses);
  require_present(given_.state_indices);
  const Argument states = memory_.take_required("states", &args.states, Access::write);
  require_rank(states, 4, "[slots, heads, key features, value features]");
  given_.initial_state = given_.final_state = states;
  uses.initial_state.inner_axes = uses.final_state.inner_axes = 3;
  problem_.slots = states.size_from_end(3);
  finish(uses, args);
}

}  // namespace attentile
