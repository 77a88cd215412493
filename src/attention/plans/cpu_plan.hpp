// How a softmax attention call is cut into work for CPU threads. See docs/internals/cpu.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/problem.hpp"
#include "base/device_info.hpp"

namespace attentile {

// A row is one query of one head. A block holds rows that share their keys and values.
inline constexpr int64_t kCpuMaxBlockRows = 256;
inline constexpr int64_t kCpuMaxDecodeRows = 8;
// Listed float32 keys take so long to copy that it pays to read them in place for more rows.
inline constexpr int64_t kCpuMaxListedDecodeRows = 16;
inline constexpr int64_t kCpuTileKeys = 96;
// Running sums start afresh after this many tiles, so rounding errors stay small in long rows.
inline constexpr int64_t kCpuSegmentTiles = 64;
// Adding up more float32 terms than this one by one costs more accuracy than a gradient can spare.
inline constexpr int64_t kCpuMaxPlainTerms = 1024;
// The keys of one work item of the bias gradient.
inline constexpr int64_t kCpuBiasKeys = 4 * kCpuTileKeys;
// Buffers are padded to these, which suit the vectors of every instruction set.
inline constexpr int64_t kCpuRowGranule = 32;
inline constexpr int64_t kCpuFeatureGranule = 16;
// Between the keys of a tile's factors, as pairs of rows: an odd number of cache lines.
inline constexpr int64_t kCpuKeptPitch = kCpuMaxBlockRows / 2 + kCpuFeatureGranule;

// What multiplies bfloat16 factors without widening them, if anything does. See cpu/pairs.hpp.
enum class PairProduct : uint8_t { none, avx512_bf16, amx };

// The rows of one key head are padded to a power of two when decoding.
ATTENTILE_HOST_DEVICE int64_t padded_decode_rows(int64_t rows) {
  return rows > 8 ? 16 : rows > 4 ? 8 : rows + (rows == 3 ? 1 : 0);
}

// One worker's buffers, as offsets in bytes. All hold the wide type unless noted.
struct CpuScratchLayout {
  int64_t queries = 0;  // a block's, arranged for the score product
  int64_t keys = 0;     // a tile's
  int64_t values = 0;
  int64_t scores = 0;
  int64_t sums = 0;  // a block's running output, or gradient of q

  // Forward only: a block's results so far, and those over its latest keys.
  int64_t totals = 0;
  int64_t segment_totals = 0;

  // Backward only.
  int64_t query_rows = 0;
  int64_t grad_out = 0;
  int64_t grad_out_rows = 0;
  int64_t grad_scores = 0;
  int64_t cap_slopes = 0;
  int64_t bias_sums = 0;  // float64

  // With pairs only, which also take the place of the wide type in the factors' buffers above.
  int64_t paired_keys = 0;  // a tile of v going forward, and of k going backward
  int64_t paired_weights = 0;
  int64_t paired_gradients = 0;
  int64_t bfloat16_keys = 0;  // a tile of a float8 cache, to make pairs from
  int64_t bfloat16_values = 0;

  int64_t bytes = 0;
};

// What the backward pass adds up over the keys of a row.
struct CpuRowSums {
  double residual;       // the logits' gradients, less what they should add up to
  double rounding;       // what rounding them to pairs added, in the gradient of q
  double slope;          // the gradient of ALiBi's slope
  double mean_distance;  // from the query, by the weights
  double largest_key;    // no key's magnitudes add up to more
  bool has_residual;     // false unless the row's statistics are those of these keys alone
};

// A gradient group's sums for one gradient, in bytes.
struct CpuSumsLayout {
  int64_t offset = 0;
  int64_t errors = 0;  // from each sum to its rounding error; 0 if too few terms add up to need it
};

// A gradient group is the batch items and heads that add to the same gradients of q, k or v.
struct GradientGroupLayout {
  bool shares_axis[kMaxBatchAxes] = {};  // whether a gradient group spans this batch axis
  int64_t query_heads = 1;
  int64_t count = 0;
  // A gradient group's queries are dealt into this many parts, to occupy as many threads. Those
  // that share a copy of the sums for k and v take turns at its keys, which are dealt into
  // key_parts.
  int64_t parts = 1;
  int64_t key_parts = 1;
  int64_t at_once = 0;  // the gradient groups that have sums at the same time

  CpuSumsLayout grad_q;
  CpuSumsLayout grad_k;
  CpuSumsLayout grad_v;
  int64_t key_rows = 0;    // in the sums of one head of k or v
  int64_t copy_bytes = 0;  // from one copy of those sums to the next
  int64_t bytes = 0;
};

// What more copies of the sums for k and v would cost.
struct CpuCopyCosts {
  int64_t most = 1;
  double time = 0;  // of each, as a share of the gradient group's
};

// A forward pass over a cache gives each sequence a plan of its own when it runs, as only then are
// the lengths known. So does one of packed sequences under batch_invariant.
struct CpuAttentionPlan {
  Pass pass = Pass::forward;
  InstructionSet instruction_set = InstructionSet::baseline;
  PairProduct pairs = PairProduct::none;
  int64_t threads = 1;

  bool decode = false;        // a block has too few rows to fill vectors with
  int64_t folded_heads = 1;   // the query heads in a block
  int64_t folded_groups = 1;  // decoding forward: the key heads that those have between them
  int64_t block_queries = 1;
  int64_t query_blocks = 0;  // for each batch item and group of folded heads
  int64_t blocks = 0;        // in all
  int64_t key_splits = 1;    // forward: the work items that share a block's keys
  // Under batch_invariant segments start at multiples of this, and a split is one segment. They are
  // merged in order, so it changes no bit whether one worker takes them all or many share them.
  int64_t segment_tiles = kCpuSegmentTiles;
  int64_t key_pitch = 0;  // the elements between rows of key features in a buffer
  int64_t value_pitch = 0;

  // What the blocks cover, and their places among the work of all the call's plans.
  int64_t first_item = 0;
  Range<int64_t> queries;
  int64_t first_key = 0;  // tiles are counted from it
  int64_t first_work = 0;
  int64_t first_merge = 0;

  CpuScratchLayout scratch;
  GradientGroupLayout gradient_group;

  // Offsets in the workspace, whose start holds each worker's scratch.
  std::optional<int64_t> sequence_plans;
  int64_t split_totals = 0;
  int64_t split_bytes = 0;  // their size
  int64_t row_terms = 0;
  int64_t row_sums = 0;
  int64_t group_sums = 0;
  int64_t workspace_bytes = 0;

  ATTENTILE_HOST_DEVICE int64_t end_of_work() const { return first_work + blocks * key_splits; }
  ATTENTILE_HOST_DEVICE int64_t end_of_merges() const {
    return first_merge + (key_splits > 1 ? blocks : 0);
  }
};

CpuAttentionPlan plan_cpu_attention(const AttentionProblem& problem, const CpuInfo& cpu);

// The steps of that, which the plan for listed keys also takes. A block sees at most `keys`.
CpuAttentionPlan start_cpu_plan(const AttentionProblem& problem, const CpuInfo& cpu);
void form_gradient_groups(const AttentionProblem& problem, CpuAttentionPlan& plan);
void choose_parts(const AttentionProblem& problem, int64_t keys, CpuCopyCosts copies,
                  CpuAttentionPlan& plan);
void lay_out_gradient_sums(const AttentionProblem& problem, int64_t key_rows, bool query_errors,
                           bool key_errors, CpuAttentionPlan& plan);
void lay_out_workspace(const AttentionProblem& problem, int64_t keys, int64_t sequence_plans,
                       CpuAttentionPlan& plan);

// An odd number of granules, so that a column of a tile spreads over all cache sets.
int64_t cpu_pitch_for(int64_t features);

// The batch items of a tensor that one gradient group has.
int64_t own_items(const AttentionProblem& problem, const GradientGroupLayout& gradient_group,
                  const Layout& tensor);

// Lines of "name: value", each ended by a newline.
std::string describe(const CpuAttentionPlan& plan);

}  // namespace attentile
