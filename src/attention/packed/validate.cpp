#include "attention/packed/validate.hpp"

#include <algorithm>
#include <utility>

#include "attention/band.hpp"
#include "attention/options.hpp"
#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {
namespace {

using Args = attentile_attention_args;
using Gradients = attentile_attention_gradients;

constexpr StructFormat kSequencesFormat = {
    .name = "sequences",
    .least_bytes = offsetof(attentile_sequences, cu_seqlens_k),
    .tensors_begin = offsetof(attentile_sequences, cu_seqlens_q),
    .tensors_end = offsetof(attentile_sequences, max_seqlen_q)};

constexpr int64_t kMaxCount = int64_t{1} << 30;

void refuse(const char* name, const attentile_tensor& tensor) {
  if (tensor.dtype == ATTENTILE_ABSENT) return;
  fail(Fault::invalid_argument, name, " is given; packed sequences take no mask, bias, key_ranges ",
       "or weights");
}

// From [tokens, heads, features] to [heads, tokens, features].
void put_heads_first(const char* name, attentile_tensor& tensor) {
  const Argument argument(name, &tensor);
  if (!argument.present()) return;
  check_view(argument);
  if (argument.rank() != 3) {
    fail(Fault::invalid_argument, name, " has shape ", argument.shape(),
         "; expected [tokens, heads, features]");
  }
  std::swap(tensor.shape[0], tensor.shape[1]);
  std::swap(tensor.strides[0], tensor.strides[1]);
}

// Shapes are compared before the axes swap, so that an error shows them as the caller gave them.
void require_like(const char* name, attentile_tensor& tensor, const attentile_tensor& rows,
                  const attentile_tensor& columns) {
  const Argument argument(name, &tensor);
  if (!argument.present()) return;
  check_view(argument);
  require_shape(argument, {rows.shape[0], rows.shape[1], columns.shape[2]});
  put_heads_first(name, tensor);
}

// The call as dense attention over all tokens, without what belongs to each sequence.
Args dense_args(const Args& given) {
  Args args = given;
  args.size = sizeof(args);
  refuse("mask", args.mask);
  refuse("bias", args.bias);
  refuse("key_ranges", args.key_ranges);
  refuse("weights", args.weights);
  for (const auto& [name, tensor] : {std::pair{"q", &args.q}, {"k", &args.k}, {"v", &args.v}}) {
    require_present({name, tensor});
    put_heads_first(name, *tensor);
  }
  require_like("out", args.out, given.q, given.v);
  args.query_offsets = args.alibi_slopes = {};
  args.has_query_offset = args.has_window_left = args.has_window_right = args.causal = 0;
  return args;
}

ValidatedAttention validate_dense(const Args& given) {
  const Args args = dense_args(given);
  return ValidatedAttention(&args);
}

ValidatedAttention validate_dense(const Args& given, const Gradients* given_gradients) {
  const Args args = dense_args(given);
  Gradients gradients = read_attention_gradients(given_gradients);
  gradients.size = sizeof(gradients);
  refuse("the gradient of weights", gradients.weights);
  require_like("the gradient of out", gradients.out, given.q, given.v);
  require_like("the gradient of q", gradients.q, given.q, given.q);
  require_like("the gradient of k", gradients.k, given.k, given.k);
  require_like("the gradient of v", gradients.v, given.v, given.v);
  gradients.alibi_slopes = {};
  return {&args, &gradients};
}

int64_t longest_of(const char* name, int64_t given, int64_t tokens) {
  if (given < 0) fail(Fault::invalid_argument, name, " is ", given, "; expected 0 or more");
  return given == 0 ? tokens : std::min(given, tokens);
}

void check_side(const Argument& tensor, const void* first, const char* side, int64_t tokens,
                int64_t longest) {
  const varlen::Offsets offsets = offsets_in(tensor, first);
  for (int64_t index = 0; index < tensor.size_from_end(0); ++index) {
    const int64_t before = index == 0 ? 0 : offsets[index - 1];
    const int64_t offset = offsets[index];
    if (offset < before || offset > tokens) {
      fail(Fault::invalid_argument, tensor.name(), "[", index, "] is ", offset, "; expected ",
           before, " to ", tokens, ", the tokens of ", side);
    }
    if (index > 0 && offset - before > longest) {
      fail(Fault::invalid_argument, "sequence ", index - 1, " has ", offset - before, " tokens in ",
           side, "; max_seqlen_", side, " is ", longest);
    }
  }
}

}  // namespace

varlen::Offsets offsets_in(const Argument& tensor, const void* first) {
  return {first, tensor.stride_from_end(0), tensor.type() == ElementType::int64};
}

ValidatedVarlen::ValidatedVarlen(const Args* args, const attentile_sequences* sequences)
    : args_(read_attention_args(args)),
      sequences_(read_sized_struct(sequences, kSequencesFormat)),
      dense_(validate_dense(args_)) {
  validate();
}

ValidatedVarlen::ValidatedVarlen(const Args* args, const attentile_sequences* sequences,
                                 const Gradients* gradients)
    : args_(read_attention_args(args)),
      sequences_(read_sized_struct(sequences, kSequencesFormat)),
      grad_alibi_slopes_(read_attention_gradients(gradients).alibi_slopes),
      dense_(validate_dense(args_, gradients)) {
  validate();
  read_slope_gradient();
}

void ValidatedVarlen::validate() {
  problem_.tokens = dense_.problem();
  data_ = dense_.data();
  memory_ = dense_.memory();
  read_sequences();
  read_positions();
}

void ValidatedVarlen::read_sequences() {
  const AttentionProblem& tokens = problem_.tokens;
  problem_.shares_offsets = sequences_.cu_seqlens_k.dtype == ATTENTILE_ABSENT;
  require_present(query_offsets());
  for (const Argument& offsets : {query_offsets(), key_offsets()}) {
    check_view(offsets);
    require_device_of(offsets, {"q", &args_.q});
    require_type(offsets, {ElementType::int32, ElementType::int64});
    if (offsets.rank() != 1 || offsets.empty()) {
      fail(Fault::invalid_argument, offsets.name(), " has shape ", offsets.shape(),
           "; expected one axis, with one more entry than there are sequences");
    }
    require_shape(offsets, query_offsets().shape());
    memory_.add(offsets, Access::read);
  }
  problem_.sequences = query_offsets().size_from_end(0) - 1;
  problem_.longest_queries = longest_of("max_seqlen_q", sequences_.max_seqlen_q, tokens.queries);
  problem_.longest_keys = longest_of("max_seqlen_k", sequences_.max_seqlen_k, tokens.keys);

  const int64_t row = std::max({tokens.query_heads, tokens.key_heads, tokens.value_heads}) *
                      std::max({tokens.key_features, tokens.value_features, int64_t{2}});
  for (const auto& [count, what] : {std::pair{problem_.sequences, " sequences"},
                                    {std::max(tokens.queries, tokens.keys), " tokens"},
                                    {row, " elements in a token"}}) {
    if (count > kMaxCount)
      fail(Fault::unsupported, "there are ", count, what, "; the limit is 2^30");
  }
}

void ValidatedVarlen::read_positions() {
  AttentionProblem& tokens = problem_.tokens;
  const Argument q("q", &args_.q);
  const Argument offsets("query_offsets", &args_.query_offsets);
  const Argument slopes("alibi_slopes", &args_.alibi_slopes);
  for (const Argument& argument : {offsets, slopes}) {
    if (!argument.present()) continue;
    check_view(argument);
    require_device_of(argument, q);
    memory_.add(argument, Access::read);
  }
  require_type(offsets, {ElementType::int32});
  require_type(slopes, {q.type(), ElementType::float32});
  require_broadcasts_to(offsets, {problem_.sequences});
  require_broadcasts_to(slopes, {problem_.sequences, tokens.query_heads});
  if (offsets.present()) {
    tokens.layouts.query_offsets = layout_of(offsets, {problem_.sequences}, 0);
    data_.query_offsets = offsets.view().data;
  }
  if (slopes.present()) {
    tokens.layouts.alibi_slopes = layout_of(slopes, {problem_.sequences}, 1);
    data_.alibi_slopes = slopes.view().data;
  }
  problem_.has_query_offset = args_.has_query_offset != 0;
  const PlacedBand placed = place_attention_band(args_, 0);
  tokens.band = placed.band;
  tokens.query_offset = placed.query_offset;
}

void ValidatedVarlen::read_slope_gradient() {
  const Argument gradient("the gradient of alibi_slopes", &grad_alibi_slopes_);
  if (!gradient.present()) return;
  check_view(gradient);
  require_device_of(gradient, {"q", &args_.q});
  require_gradient_of(gradient, {"alibi_slopes", &args_.alibi_slopes});
  if (gradient.empty()) return;
  memory_.add(gradient, Access::write);
  problem_.tokens.layouts.grad_alibi_slopes = layout_of(gradient, {problem_.sequences}, 1);
  data_.grad_alibi_slopes = gradient.view().data;
}

void ValidatedVarlen::check_offsets(
    const std::function<const std::byte*(const Argument&)>& on_host) const {
  check_side(query_offsets(), on_host(query_offsets()), "q", problem_.tokens.queries,
             problem_.longest_queries);
  check_side(key_offsets(), on_host(key_offsets()), "k", problem_.tokens.keys,
             problem_.longest_keys);
}

}  // namespace attentile
