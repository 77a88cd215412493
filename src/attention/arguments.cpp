// Says which operand each field of the C structs is, and whether the pass reads or writes it.
#include <cstddef>

#include "attention/validate.hpp"
#include "base/failure.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {
namespace {

using namespace operand;
using Args = attentile_attention_args;
using CacheArgs = attentile_attention_with_cache_args;
using Gradients = attentile_attention_gradients;

// The caller's struct where it lies, or else a copy in which the fields that it lacks are zero.
template <typename Struct>
const Struct& whole(const Struct* given, Struct& copy, const StructFormat& format) {
  if (check_sized_struct(given, sizeof(Struct), format) == sizeof(Struct)) return *given;
  return copy = read_sized_struct(given, format);
}

template <typename Struct>
constexpr StructFormat kArgsFormat = {.name = "args",
                                      .least_bytes = offsetof(Struct, lse),
                                      .tensors_begin = offsetof(Struct, q),
                                      .tensors_end = offsetof(Struct, scale)};
constexpr StructFormat kCacheArgsFormat = [] {
  StructFormat format = kArgsFormat<CacheArgs>;
  format.later_tensors_begin = offsetof(CacheArgs, cu_seqlens_q);
  format.later_tensors_end = offsetof(CacheArgs, uniform_k_scale);
  return format;
}();
constexpr StructFormat kGradientsFormat = {.name = "gradients",
                                           .least_bytes = offsetof(Gradients, lse),
                                           .tensors_begin = offsetof(Gradients, out),
                                           .tensors_end = offsetof(Gradients, partial_rows)};
constexpr StructFormat kSequencesFormat = {
    .name = "sequences",
    .least_bytes = offsetof(attentile_sequences, cu_seqlens_k),
    .tensors_begin = offsetof(attentile_sequences, cu_seqlens_q),
    .tensors_end = offsetof(attentile_sequences, max_seqlen_q)};

}  // namespace

Argument ValidatedAttention::operator[](const Operand& operand) const {
  for (const Given& each : given()) {
    if (each.operand == &operand) return each.argument();
  }
  return {operand.name, nullptr};
}

void ValidatedAttention::take_required(const Operand& operand, const attentile_tensor& view,
                                       Access access, const char* name) {
  const Argument argument(name != nullptr ? name : operand.name, &view);
  require_present(argument);
  const bool spans_keys = operand.axes == kScores || &operand == &kKeyRanges;
  if (problem_.key_source == KeySource::packed && spans_keys && operand.gradient_of == nullptr) {
    fail(Fault::invalid_argument, argument.name(),
         " is given; packed sequences take no mask, bias, key_ranges or weights");
  }
  check_view(argument);
  given_[count_++] = {&operand, argument.name(), &view, access};
  require_device_of(argument, given_[0].argument());
}

void ValidatedAttention::take(const Operand& operand, const attentile_tensor& view, Access access) {
  if (view.dtype != ATTENTILE_ABSENT) take_required(operand, view, access);
}

void ValidatedAttention::take_masks_and_modifiers(const auto& args) {
  take(kQueryOffsets, args.query_offsets);
  take(kKeyRanges, args.key_ranges);
  take(kMask, args.mask);
  take(kBias, args.bias);
  take(kSlopes, args.alibi_slopes);
  take(kSinks, args.sinks);
}

const Args& ValidatedAttention::take(const Args* given) {
  const Args& args = whole(given, args_, kArgsFormat<Args>);
  take_required(kQ, args.q);
  take_required(kK, args.k);
  take_required(kV, args.v);
  if (problem_.pass == Pass::forward) {
    take_required(kOut, args.out, Access::write);
    take(kLse, args.lse, Access::write);
    take(kRowStats, args.row_stats, Access::write);
    take(kWeights, args.weights, Access::write);
  } else {
    take_required(kOut, args.out);
    take_required(kRowStats, args.row_stats);
  }
  take_masks_and_modifiers(args);
  take(kDropoutSeed, args.dropout_seed);
  return args;
}

void ValidatedAttention::take(const Gradients* given) {
  const Gradients& gradients = whole(given, gradients_, kGradientsFormat);
  take_required(kGradOut, gradients.out);
  take(kGradLse, gradients.lse);
  take(kGradWeights, gradients.weights);
  take(kGradQ, gradients.q, Access::write);
  take(kGradK, gradients.k, Access::write);
  take(kGradV, gradients.v, Access::write);
  take(kGradBias, gradients.bias, Access::write);
  take(kGradSinks, gradients.sinks, Access::write);
  take(kGradSlopes, gradients.alibi_slopes, Access::write);
  problem_.partial_rows = gradients.partial_rows != 0;
}

void ValidatedAttention::take(const attentile_sequences* given) {
  const attentile_sequences& sequences = whole(given, sequences_, kSequencesFormat);
  take_required(kCuSeqlensQ, sequences.cu_seqlens_q);
  take(kCuSeqlensK, sequences.cu_seqlens_k);
  problem_.longest_queries = sequences.max_seqlen_q;
  problem_.longest_keys = sequences.max_seqlen_k;
}

ValidatedAttention::ValidatedAttention(const CacheArgs* given) {
  const CacheArgs& args = whole(given, cache_args_, kCacheArgsFormat);
  const Access of_caches = args.k.dtype != ATTENTILE_ABSENT ? Access::write : Access::read;
  take_required(kQ, args.q);
  take_required(kK, args.k_cache, of_caches, "k_cache");
  take_required(kV, args.v_cache, of_caches, "v_cache");
  take_required(kOut, args.out, Access::write);
  take(kLse, args.lse, Access::write);
  take_masks_and_modifiers(args);
  take(kNewK, args.k);
  take(kNewV, args.v);
  take_required(kCacheLengths, args.cache_lengths);
  take(kPageTable, args.page_table);
  take(kCuSeqlensQ, args.cu_seqlens_q);
  take(kKeyScale, args.k_scale);
  take(kValueScale, args.v_scale);
  problem_.key_source = KeySource::cache;
  if (args.cu_seqlens_q.dtype != ATTENTILE_ABSENT) problem_.query_layout = QueryLayout::packed;
  problem_.longest_queries = args.max_seqlen_q;
  check_tensors();
  read_options(args, problem_);
  lay_out_tensors();
}

}  // namespace attentile
