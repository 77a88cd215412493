#include "attention/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "attention/options.hpp"
#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {
namespace {

using Args = attentile_attention_args;
using Gradients = attentile_attention_gradients;
using Arguments = AttentionOperands<Argument>;

constexpr StructFormat kArgsFormat = {.name = "args",
                                      .least_bytes = offsetof(Args, lse),
                                      .tensors_begin = offsetof(Args, q),
                                      .tensors_end = offsetof(Args, scale)};
constexpr StructFormat kGradientsFormat = {.name = "gradients",
                                           .least_bytes = offsetof(Gradients, lse),
                                           .tensors_begin = offsetof(Gradients, out),
                                           .tensors_end = offsetof(Gradients, partial_rows)};

// How a pass uses one tensor. With no view, it ignores it.
struct Use {
  const attentile_tensor* view = nullptr;
  int inner_axes = 0;  // how many of head, row and column it has
  Access access = Access::read;
};

AttentionOperands<Use> uses_of(Pass pass, const Args& args, const Gradients& gradients) {
  const Access of_results = pass == Pass::forward ? Access::write : Access::read;
  AttentionOperands<Use> uses = {.q = {&args.q, 3},
                                 .k = {&args.k, 3},
                                 .v = {&args.v, 3},
                                 .out = {&args.out, 3, of_results},
                                 .row_stats = {&args.row_stats, 3, of_results},
                                 .query_offsets = {&args.query_offsets, 0},
                                 .key_ranges = {&args.key_ranges, 3},
                                 .mask = {&args.mask, 3},
                                 .bias = {&args.bias, 3},
                                 .alibi_slopes = {&args.alibi_slopes, 1},
                                 .sinks = {&args.sinks, 1},
                                 .dropout_seed = {&args.dropout_seed, 0}};
  if (pass == Pass::forward) {
    uses.lse = {&args.lse, 2, Access::write};
    uses.weights = {&args.weights, 3, Access::write};
    return uses;
  }
  uses.grad_out = {&gradients.out, 3};
  uses.grad_lse = {&gradients.lse, 2};
  uses.grad_weights = {&gradients.weights, 3};
  uses.grad_q = {&gradients.q, 3, Access::write};
  uses.grad_k = {&gradients.k, 3, Access::write};
  uses.grad_v = {&gradients.v, 3, Access::write};
  uses.grad_bias = {&gradients.bias, 3, Access::write};
  uses.grad_sinks = {&gradients.sinks, 1, Access::write};
  uses.grad_alibi_slopes = {&gradients.alibi_slopes, 1, Access::write};
  return uses;
}

Arguments checked_arguments(Pass pass, const AttentionOperands<Use>& uses) {
  Arguments given;
  for_each_operand(
      [&](const char* name, const Use& use, Argument& argument) {
        argument = Argument(name, use.view);
        if (!argument.present()) return;
        require_present(given.q);  // it comes first, and the others are compared with it
        check_view(argument);
        require_device_of(argument, given.q);
      },
      uses, given);
  for (const Argument& argument : {given.q, given.k, given.v, given.out}) require_present(argument);
  if (pass == Pass::backward) {
    require_present(given.row_stats);
    require_present(given.grad_out);
  }
  return given;
}

void check_types(const Arguments& given) {
  using enum ElementType;
  require_type(given.q, {float32, float16, bfloat16, float64});
  for (const Argument& argument :
       {given.k, given.v, given.out, given.weights, given.grad_out, given.grad_weights}) {
    require_type_of(argument, given.q);
  }
  for (const Argument& argument : {given.lse, given.row_stats, given.grad_lse}) {
    require_type(argument, {wide_type(given.q.type())});
  }
  for (const Argument& argument : {given.bias, given.alibi_slopes, given.sinks}) {
    require_type(argument, {given.q.type(), float32});
  }
  require_type(given.query_offsets, {int32});
  require_type(given.key_ranges, {int32});
  require_type(given.mask, {boolean});
  require_type(given.dropout_seed, {int64});
}

void read_sizes(const Arguments& given, AttentionProblem& problem) {
  for (const Argument& argument : {given.q, given.k, given.v}) {
    require_rank(argument, 2, "[..., heads, tokens, features]");
  }
  problem.query_heads = given.q.size_from_end(2);
  problem.key_heads = shared_heads(given.k, "key", problem.query_heads);
  problem.value_heads = shared_heads(given.v, "value", problem.query_heads);
  problem.queries = given.q.size_from_end(1);
  problem.keys = given.k.size_from_end(1);
  problem.key_features = given.q.size_from_end(0);
  problem.value_features = given.v.size_from_end(0);
  require_same_size(given.q, given.k, 0, "features");
  require_same_size(given.k, given.v, 1, "tokens");
}

// Broadcasting and shared heads can make a call far larger than any of its tensors.
void check_call_size(const Shape& batch, const AttentionProblem& problem) {
  const Shape largest =
      batch.followed_by({std::max({problem.query_heads, problem.key_heads, problem.value_heads}),
                         std::max(problem.queries, problem.keys),
                         std::max(problem.key_features, problem.value_features)});
  if (within_extent(largest)) return;
  fail(Fault::invalid_argument, "q, k and v together broadcast to ", largest,
       "; expected at most 2^58 elements");
}

void check_shapes(const Arguments& given, const Shape& batch, const AttentionProblem& problem) {
  const bool has_head_axis = std::max({given.q.rank(), given.k.rank(), given.v.rank()}) > 2;
  const Shape heads = has_head_axis ? batch.followed_by({problem.query_heads}) : batch;
  const Shape rows = heads.followed_by({problem.queries});
  const Shape outputs = rows.followed_by({problem.value_features});
  const Shape pairs = rows.followed_by({2});
  const Shape scores = rows.followed_by({problem.keys});

  require_broadcasts_to(given.query_offsets, batch);
  require_key_ranges(given.key_ranges, rows);
  require_broadcasts_to(given.mask, scores);
  require_broadcasts_to(given.bias, scores);
  require_broadcasts_to(given.alibi_slopes, heads);
  require_broadcasts_to(given.sinks, {problem.query_heads});
  require_broadcasts_to(given.dropout_seed, {1});

  require_shape(given.out, outputs);
  require_shape(given.lse, rows);
  require_shape(given.row_stats, pairs);
  require_shape(given.weights, scores);

  require_shape(given.grad_out, outputs);
  require_shape(given.grad_lse, rows);
  require_shape(given.grad_weights, scores);
  require_gradient_of(given.grad_q, given.q);
  require_gradient_of(given.grad_k, given.k);
  require_gradient_of(given.grad_v, given.v);
  require_gradient_of(given.grad_bias, given.bias);
  require_gradient_of(given.grad_sinks, given.sinks);
  require_gradient_of(given.grad_alibi_slopes, given.alibi_slopes);
}

void read_score_options(const Args& args, const Arguments& given, AttentionProblem& problem) {
  read_scale_and_softcap(args, problem);
  if (std::isnan(args.dropout_p) || args.dropout_p < 0 || args.dropout_p > 1) {
    fail(Fault::invalid_argument, "dropout_p is ", args.dropout_p,
         "; expected a number from 0 to 1");
  }
  if (args.dropout_p > 0 && !given.dropout_seed.present()) {
    fail(Fault::invalid_argument, "dropout_p is ", args.dropout_p,
         " and dropout_seed is absent; expected one int64");
  }
  problem.dropout_p = args.dropout_p;
  problem.deterministic = args.deterministic != 0;
}

void read_geometry(const Args& args, const Arguments& given, AttentionProblem& problem) {
  const PlacedBand placed = place_attention_band(args, problem.keys - problem.queries);
  problem.query_offset = placed.query_offset;
  problem.band = given.query_offsets.present()
                     ? placed.band
                     : without_idle_sides(placed, problem.queries, problem.keys);
}

// Adding one number to a whole row changes only its LSE and a sink's share. Without those the terms
// of the bias's gradient cancel, and summing them would leave only their roundings.
bool bias_gradient_vanishes(const AttentionOperands<Layout>& layouts) {
  return layouts.grad_bias.present() && layouts.grad_bias.column == 0 && !layouts.sinks.present() &&
         !layouts.grad_lse.present();
}

void read_partial_rows(const Gradients& gradients, const Arguments& given,
                       AttentionProblem& problem) {
  problem.partial_rows = gradients.partial_rows != 0;
  if (problem.partial_rows && given.grad_weights.present()) {
    fail(Fault::invalid_argument,
         "partial_rows is set and the gradient of weights is given; expected at most one of them");
  }
}

}  // namespace

Args read_attention_args(const Args* args) { return read_sized_struct(args, kArgsFormat); }

Gradients read_attention_gradients(const Gradients* given) {
  return read_sized_struct(given, kGradientsFormat);
}

// gradients_ stays unset, since the forward pass never reads it.
ValidatedAttention::ValidatedAttention(const Args* args) : args_(read_attention_args(args)) {
  validate(Pass::forward);
}

ValidatedAttention::ValidatedAttention(const Args* args, const Gradients* gradients)
    : args_(read_attention_args(args)), gradients_(read_attention_gradients(gradients)) {
  validate(Pass::backward);
}

void ValidatedAttention::validate(Pass pass) {
  const AttentionOperands<Use> uses = uses_of(pass, args_, gradients_);
  const Arguments given = checked_arguments(pass, uses);
  device_ = given.q.device();
  problem_.pass = pass;
  check_types(given);
  read_sizes(given, problem_);
  const Shape batch = broadcast_batch({given.q, given.k, given.v});
  check_call_size(batch, problem_);
  check_shapes(given, batch, problem_);
  read_score_options(args_, given, problem_);
  read_geometry(args_, given, problem_);
  if (pass == Pass::backward) read_partial_rows(gradients_, given, problem_);

  std::array<Layout*, sizeof(AttentionData) / sizeof(void*)> layouts{};
  size_t count = 0;
  for_each_operand(
      [&](const char*, const Use& use, const Argument& argument, Layout& layout, void*& data) {
        if (!argument.present()) return;
        // An empty gradient's strides say nothing of which axes it is summed over.
        if (pass == Pass::backward && use.access == Access::write && argument.empty()) return;
        memory_.add(argument, use.access);
        layout = layout_of(argument, batch, use.inner_axes);
        layouts[count++] = &layout;
        data = argument.view().data;
      },
      uses, given, problem_.layouts, data_);
  problem_.batch = merge_batch_axes(batch, {layouts.data(), count});
  if (!problem_.partial_rows && bias_gradient_vanishes(problem_.layouts)) {
    std::swap(problem_.layouts.grad_bias, problem_.layouts.zero_grad_bias);
    std::swap(data_.grad_bias, data_.zero_grad_bias);
  }
}

}  // namespace attentile
