// Checks attention's options, and puts them in the problem.
#include "base/validation/options.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "attention/validate.hpp"

namespace attentile {
namespace {

bool is_given(const attentile_tensor& tensor) { return tensor.dtype != ATTENTILE_ABSENT; }

void read_scale_and_softcap(const auto& args, AttentionProblem& problem) {
  // With no feature every product is 0, whatever finite number scales it.
  const auto features = static_cast<double>(std::max<int64_t>(problem.key_features, 1));
  problem.scale = scale_or(args, 1 / std::sqrt(features));
  require_option(std::isfinite(args.softcap) && args.softcap >= 0, "softcap", args.softcap,
                 "a finite number above 0");
  problem.softcap = args.softcap;
}

float read_cache_scale(const char* name, const attentile_tensor& cache,
                       const attentile_tensor& of_heads, int32_t has_uniform, double uniform) {
  if (has_uniform == 0 && !is_given(of_heads)) return 1;
  if (const auto type = static_cast<ElementType>(cache.dtype); type != ElementType::float8) {
    fail(Fault::invalid_argument, name, " is given and the cache has type ", name_of(type),
         "; expected a scale only for float8_e4m3fn");
  }
  if (has_uniform == 0) return 1;
  if (is_given(of_heads)) {
    fail(Fault::invalid_argument, "uniform_", name, " is ", uniform, " and ", name,
         " is given too; expected at most one of them");
  }
  require_option(uniform >= FLT_TRUE_MIN && uniform <= FLT_MAX, name, uniform,
                 "a finite float32 above 0");
  return static_cast<float>(uniform);
}

// One side of the band, after the offset has moved `inward` towards that side.
int64_t side_of(const char* name, int32_t bounded, int64_t given, int64_t inward) {
  if (bounded == 0) return Band::kUnbounded;
  if (given < 0) {
    fail(Fault::invalid_argument, "window has a ", name, " side of ", given,
         "; expected 0 or more, or none for no bound");
  }
  // No position is this far from any key.
  constexpr int64_t kBeyondEveryKey = 2 * Band::kMaxPosition;
  const int64_t side = std::max<int64_t>(given - std::max<int64_t>(inward, 0), 0);
  return side >= kBeyondEveryKey ? Band::kUnbounded : side;
}

// The caller's offset and window may be any 64-bit numbers. The problem's lie within
// Band::kMaxPosition, and keep the same keys.
void read_positions(const auto& args, AttentionProblem& problem) {
  if (args.has_query_offset != 0 && is_given(args.query_offsets)) {
    fail(Fault::invalid_argument, "query_offset is ", args.query_offset,
         " and query_offsets is given too; expected at most one of them");
  }
  problem.aligns_ends = args.has_query_offset == 0 && !is_given(args.query_offsets);
  const bool sequences_differ =
      problem.key_source != KeySource::dense || is_given(args.query_offsets);
  int64_t offset = sequences_differ ? 0 : problem.keys - problem.queries;
  if (args.has_query_offset != 0) offset = args.query_offset;

  // An offset at either limit still puts all queries on one side of all keys. Only the band's edge
  // on that side can cut the keys, and it stays where it was.
  problem.query_offset = std::clamp(offset, -Band::kMaxPosition, Band::kMaxPosition);
  const int64_t excess = offset - problem.query_offset;
  Band& band = problem.band;
  band.left = side_of("left", args.has_window_left, args.window_left, excess);
  band.right = side_of("right", args.has_window_right, args.window_right, -excess);
  if (args.causal != 0) band.right = 0;
  if (excess != 0 && is_given(args.alibi_slopes)) {
    fail(Fault::invalid_argument, "query_offset is ", offset,
         "; with alibi_slopes, expected -2^58 to 2^58");
  }
  if (sequences_differ) return;

  // Sides that hide no key are dropped, so that kernels see, for example, a causal call with one
  // query as the plain call that it is.
  if (band.left >= problem.query_offset + problem.queries - 1) band.left = Band::kUnbounded;
  if (band.right >= problem.keys - 1 - problem.query_offset) band.right = Band::kUnbounded;
}

}  // namespace

void read_options(const attentile_attention_args& args, AttentionProblem& problem) {
  read_scale_and_softcap(args, problem);
  require_option(args.dropout_p >= 0 && args.dropout_p <= 1, "dropout_p", args.dropout_p,
                 "a number from 0 to 1");
  if (args.dropout_p > 0 && !is_given(args.dropout_seed)) {
    fail(Fault::invalid_argument, "dropout_p is ", args.dropout_p,
         " and dropout_seed is absent; expected one int64");
  }
  problem.dropout_p = args.dropout_p;
  problem.deterministic = args.deterministic != 0;
  problem.batch_invariant = args.batch_invariant != 0;
  read_positions(args, problem);
}

void read_options(const attentile_attention_with_cache_args& args, AttentionProblem& problem) {
  if (args.reserved != 0) {
    fail(Fault::unsupported, "reserved is ", args.reserved, "; this release expects 0");
  }
  read_scale_and_softcap(args, problem);
  problem.k_scale = read_cache_scale("k_scale", args.k_cache, args.k_scale,
                                     args.has_uniform_k_scale, args.uniform_k_scale);
  problem.v_scale = read_cache_scale("v_scale", args.v_cache, args.v_scale,
                                     args.has_uniform_v_scale, args.uniform_v_scale);
  problem.batch_invariant = args.batch_invariant != 0;
  read_positions(args, problem);
}

}  // namespace attentile
