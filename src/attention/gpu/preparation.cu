// The pass before the backward kernels. A thread block prepares one QueryBlock.
#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/passes.hpp"
#include "attention/gpu/saved_row.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

constexpr int kQueries = QueryBlock::kQueries;
constexpr int kThreadsPerRow = 4;
constexpr int kThreads = kQueries * kThreadsPerRow;

struct PreparationParameters {
  Geometry geometry;
  ScoreModifiers modifiers;
  GlobalRows out;
  GlobalRows grad_out;
  Strided<const float> row_stats;
  Strided<const float> grad_lse;
  QueryBlock* blocks;
  DropoutRow<uint32_t>* dropout_rows;
  int* counters;
  uint4* query_sums;
  int sum_vectors_per_block;
  int zeroed_blocks;
  SumTally* tallies;  // may be null
  BlockNumbering numbering;
  SavedRows saved;
};

// The first blocks go last, so that the next kernel finds what it needs first in the L2 cache.
ATTENTILE_DEVICE int block_index() { return gridDim.x - 1 - blockIdx.x; }

// This thread's share of out . grad_out.
template <typename Element>
ATTENTILE_DEVICE float partial_dot(const PreparationParameters& parameters, const RowSpan& rows,
                                   int token) {
  using Elements = Vector<Element>;
  const auto* const out =
      reinterpret_cast<const Elements*>(parameters.out.row<Element>(rows.item, rows.head, token));
  const auto* const grad_out = reinterpret_cast<const Elements*>(
      parameters.grad_out.row<Element>(rows.item, rows.head, token));
  float dot = 0;
#pragma unroll 4
  for (int i = threadIdx.x % kThreadsPerRow; i < parameters.out.columns / Elements::kWidth;
       i += kThreadsPerRow) {
    const Elements a = out[i];
    const Elements b = grad_out[i];
#pragma unroll
    for (int j = 0; j < Elements::kWidth; ++j) {
      dot = fmaf(static_cast<float>(a.elements[j]), static_cast<float>(b.elements[j]), dot);
    }
  }
  return dot;
}

template <typename Element>
ATTENTILE_DEVICE void describe_query(QueryBlock& block, const PreparationParameters& parameters,
                                     const RowSpan& rows, int entry, int token, float dot,
                                     float reference, float log_sum) {
  const int query = rows.first + entry;
  Range<int> keys;
  Exponent exponent;
  float delta = 0;
  if (log_sum != -kInfinity) {
    keys = parameters.geometry.keys_of(rows.item, rows.head, query);
    exponent = parameters.saved.exponent(parameters.modifiers, rows.item, rows.head, query, keys,
                                         reference, log_sum);
    const bool cancels =
        std::is_same_v<Element, float> && has_fixed_weight(parameters.modifiers, keys);
    delta = keys.empty() || cancels ? 0 : dot;
    if (parameters.grad_lse.present()) delta -= parameters.grad_lse.at(rows.item, rows.head, token);
  }
  block.shift[entry] = exponent.shift;
  block.reference[entry] = exponent.reference;
  block.delta[entry] = delta;
  block.key_begin[entry] = keys.begin;
  block.key_end[entry] = keys.end;
  if (parameters.dropout_rows != nullptr) {
    parameters.dropout_rows[int64_t{block_index()} * kQueries + entry] =
        dropout_row(parameters.modifiers, rows.item, rows.head, query);
  }
}

// For one warp.
ATTENTILE_DEVICE void summarise(QueryBlock& block, int queries) {
  Range<int> seen;
  Range<int> plain{0, INT_MAX};
  uint64_t blind = 0;
  for (int first = 0; first < kQueries; first += kWarpThreads) {
    const int entry = first + lane_index();
    const Range<int> keys{block.key_begin[entry], block.key_end[entry]};
    seen = seen.bounding_range(keys);
    plain = plain.intersect(block.reference[entry] == 0 ? keys : Range<int>{});
    blind |= uint64_t{__ballot_sync(kWholeWarp, keys.empty() && entry < queries)} << first;
  }
  seen = warp_bounding_range(seen);
  plain = warp_intersection(plain);
  if (lane_index() == 0) {
    block.seen = seen;
    block.plain = plain;
    block.blind = blind;
    block.unused = 0;
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    attention_backward_preparation(const __grid_constant__ PreparationParameters parameters) {
  __shared__ QueryBlock block;
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x < CommonGpuPlan::kCounters)
    parameters.counters[threadIdx.x] = 0;
  const RowSpan rows = parameters.numbering.rows_of(block_index());
  const int entry = threadIdx.x / kThreadsPerRow;
  const int token = parameters.geometry.query_tokens(rows.item).begin + rows.first + entry;
  // Asked for now, so that they arrive together with the rows.
  float reference = 0;
  float log_sum = -kInfinity;
  if (entry < rows.count) {
    reference = parameters.row_stats.at(rows.item, rows.head, token, 0);
    log_sum = parameters.row_stats.at(rows.item, rows.head, token, 1);
  }
  const float dot =
      row_total(entry < rows.count ? partial_dot<Element>(parameters, rows, token) : 0);
  if (threadIdx.x % kThreadsPerRow == 0)
    describe_query<Element>(block, parameters, rows, entry, token, dot, reference, log_sum);

  uint4* const sums =
      parameters.query_sums + int64_t{block_index()} * parameters.sum_vectors_per_block;
  if (block_index() < parameters.zeroed_blocks) {
    for (int i = threadIdx.x; i < parameters.sum_vectors_per_block; i += kThreads) sums[i] = {};
  }
  if (parameters.tallies != nullptr && threadIdx.x == 0) parameters.tallies[block_index()] = {};

  __syncthreads();
  if (threadIdx.x >= kWarpThreads) return;
  // Past a packed sequence's last query lie the next one's, which must count as blind.
  summarise(block, parameters.numbering.owners.present() ? kQueries : rows.count);
  __syncwarp();
  for (int i = threadIdx.x; i < sizeof(QueryBlock) / sizeof(uint4); i += kWarpThreads) {
    reinterpret_cast<uint4*>(parameters.blocks + block_index())[i] =
        reinterpret_cast<uint4*>(&block)[i];
  }
}

}  // namespace

void launch_backward_preparation(const LaunchArguments& args,
                                 const std::optional<SumUpkeepPlan>& upkeep) {
  const AttentionProblem& problem = args.problem;
  const AttentionOperands<Layout>& layouts = problem.layouts;
  const PreparationParameters parameters{
      args.geometry(),
      args.modifiers(),
      args.rows(args.data.out, layouts.out, problem.value_features),
      args.rows(args.data.grad_out, layouts.grad_out, problem.value_features),
      args.view<const float>(args.data.row_stats, layouts.row_stats),
      args.view<const float>(args.data.grad_lse, layouts.grad_lse),
      args.query_blocks(),
      args.dropout_rows(),
      args.scratch<int>(args.plan.counters_offset),
      args.scratch<uint4>(args.plan.query_sums_offset),
      static_cast<int>(args.plan.query_sum_bytes_per_block / sizeof(uint4)),
      upkeep ? upkeep->blocks_ahead : args.query_block_count(),
      upkeep ? args.scratch<SumTally>(upkeep->tallies_offset) : nullptr,
      args.block_numbering(),
      SavedRows(problem)};
  with_any_element(problem.type(), [&]<typename Element>() {
    launch_kernel<attention_backward_preparation<Element>>(args.query_block_count(), kThreads,
                                                           args.stream, parameters);
  });
}

}  // namespace attentile::cuda
