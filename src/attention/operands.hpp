// The name, axes and types of each tensor of an attention call. Validation holds the caller's
// tensors to this table, and plans take shapes and names from it.
#pragma once

#include <array>
#include <cstdint>

#include "attention/problem.hpp"
#include "base/staging.hpp"

namespace attentile {

struct Operand {
  enum class Axis : uint8_t {
    none,
    one,
    two,
    query_heads,
    key_heads,
    value_heads,
    queries,
    keys,
    new_keys,
    key_features,
    value_features
  };
  enum class Types : uint8_t {
    floating,
    of_q,
    wide,
    of_q_or_float32,
    of_keys,  // q's, or in a cache float8
    float32,
    boolean,
    int32,
    int64,
    int32_or_int64
  };
  // How the tensor's shape must relate to the batch axes followed by `axes`.
  enum class Fit : uint8_t {
    sets_sizes,  // the problem's sizes are read from it, so `axes` only counts its inner axes
    exact,
    broadcasts,
    without_batch,  // it broadcasts to `axes` alone
  };

  Layout AttentionLayouts::*layout;
  void* AttentionData::*data;
  const char* name;
  std::array<Axis, 3> axes;  // head, row and column
  Types types = Types::of_q;
  Fit fit = Fit::exact;
  const Operand* gradient_of = nullptr;  // it then has that one's type and shape instead
};

namespace operand {

using enum Operand::Axis;
using enum Operand::Types;
using enum Operand::Fit;

inline constexpr std::array kQueries = {query_heads, queries, key_features};
inline constexpr std::array kKeys = {key_heads, keys, key_features};
inline constexpr std::array kValues = {value_heads, keys, value_features};
inline constexpr std::array kOutputs = {query_heads, queries, value_features};
inline constexpr std::array kScores = {query_heads, queries, keys};
inline constexpr std::array kPairs = {query_heads, queries, two};
inline constexpr std::array kRows = {query_heads, queries, none};
inline constexpr std::array kHeads = {query_heads, none, none};

#define ATTENTILE_OPERAND(constant, field, ...) \
  inline constexpr Operand constant { &AttentionLayouts::field, &AttentionData::field, __VA_ARGS__ }
#define ATTENTILE_GRADIENT(constant, field, name, of) \
  ATTENTILE_OPERAND(constant, field, "the gradient of " name, (of).axes, (of).types, exact, &(of))

ATTENTILE_OPERAND(kQ, q, "q", kQueries, floating, sets_sizes);
ATTENTILE_OPERAND(kK, k, "k", kKeys, of_keys, sets_sizes);
ATTENTILE_OPERAND(kV, v, "v", kValues, of_keys, sets_sizes);
ATTENTILE_OPERAND(kOut, out, "out", kOutputs);
ATTENTILE_OPERAND(kLse, lse, "lse", kRows, wide);
ATTENTILE_OPERAND(kRowStats, row_stats, "row_stats", kPairs, wide);
ATTENTILE_OPERAND(kWeights, weights, "weights", kScores);
ATTENTILE_OPERAND(kQueryOffsets, query_offsets, "query_offsets", {}, int32, broadcasts);
ATTENTILE_OPERAND(kKeyRanges, key_ranges, "key_ranges", kPairs, int32, broadcasts);
ATTENTILE_OPERAND(kMask, mask, "mask", kScores, boolean, broadcasts);
ATTENTILE_OPERAND(kBias, bias, "bias", kScores, of_q_or_float32, broadcasts);
ATTENTILE_OPERAND(kSlopes, alibi_slopes, "alibi_slopes", kHeads, of_q_or_float32, broadcasts);
ATTENTILE_OPERAND(kSinks, sinks, "sinks", kHeads, of_q_or_float32, without_batch);
ATTENTILE_OPERAND(kDropoutSeed, dropout_seed, "dropout_seed", {one}, int64, without_batch);

ATTENTILE_OPERAND(kGradOut, grad_out, "the gradient of out", kOutputs);
ATTENTILE_OPERAND(kGradLse, grad_lse, "the gradient of lse", kRows, wide);
ATTENTILE_OPERAND(kGradWeights, grad_weights, "the gradient of weights", kScores);
ATTENTILE_GRADIENT(kGradQ, grad_q, "q", kQ);
ATTENTILE_GRADIENT(kGradK, grad_k, "k", kK);
ATTENTILE_GRADIENT(kGradV, grad_v, "v", kV);
ATTENTILE_GRADIENT(kGradBias, grad_bias, "bias", kBias);
ATTENTILE_GRADIENT(kGradSinks, grad_sinks, "sinks", kSinks);
ATTENTILE_GRADIENT(kGradSlopes, grad_alibi_slopes, "alibi_slopes", kSlopes);
ATTENTILE_GRADIENT(kZeroGradBias, zero_grad_bias, "bias (zeros)", kBias);

ATTENTILE_OPERAND(kCuSeqlensQ, cu_seqlens_q, "cu_seqlens_q", {one}, int32_or_int64, sets_sizes);
ATTENTILE_OPERAND(kCuSeqlensK, cu_seqlens_k, "cu_seqlens_k", {one}, int32_or_int64, sets_sizes);
ATTENTILE_OPERAND(kCacheLengths, cache_lengths, "cache_lengths", {}, int32_or_int64, broadcasts);
ATTENTILE_OPERAND(kPageTable, page_table, "page_table", {one}, int32_or_int64, sets_sizes);
ATTENTILE_OPERAND(kNewK, new_k, "k", {key_heads, new_keys, key_features}, of_q, broadcasts);
ATTENTILE_OPERAND(kNewV, new_v, "v", {value_heads, new_keys, value_features}, of_q, broadcasts);
ATTENTILE_OPERAND(kKeyScale, k_scale, "k_scale", {key_heads}, float32, without_batch);
ATTENTILE_OPERAND(kValueScale, v_scale, "v_scale", {value_heads}, float32, without_batch);

#undef ATTENTILE_GRADIENT
#undef ATTENTILE_OPERAND

// All but those that say where sequences lie or are appended.
inline constexpr std::array kOfKernels = {
    &kQ,           &kK,           &kV,          &kOut,
    &kLse,         &kRowStats,    &kWeights,    &kQueryOffsets,
    &kKeyRanges,   &kMask,        &kBias,       &kSlopes,
    &kSinks,       &kDropoutSeed, &kGradOut,    &kGradLse,
    &kGradWeights, &kGradQ,       &kGradK,      &kGradV,
    &kGradBias,    &kGradSinks,   &kGradSlopes, &kZeroGradBias};

}  // namespace operand

inline int64_t size_of(Operand::Axis axis, const AttentionProblem& problem) {
  using Problem = AttentionProblem;
  static constexpr std::array kSizes = {
      &Problem::query_heads, &Problem::key_heads, &Problem::value_heads,  &Problem::queries,
      &Problem::keys,        &Problem::new_keys,  &Problem::key_features, &Problem::value_features};
  if (axis < operand::query_heads) return axis == operand::two ? 2 : 1;
  return problem.*kSizes[static_cast<size_t>(axis) - static_cast<size_t>(operand::query_heads)];
}

// An operand without rows counts as one that broadcasts over the queries.
inline MatrixShape shape_of(const Operand& tensor, const AttentionProblem& problem) {
  const auto [heads, rows, columns] = tensor.axes;
  return {problem.batch, size_of(heads, problem),
          rows == operand::none ? problem.queries : size_of(rows, problem),
          size_of(columns, problem)};
}

}  // namespace attentile
