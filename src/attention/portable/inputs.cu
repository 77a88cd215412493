// Finds the kernels' operands, and makes those of a float32 call by splitting its rows.
#include <cfloat>

#include "attention/portable/dispatch.hpp"
#include "attention/portable/inputs.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kRowThreads = 8;
constexpr int kThreadColumns = 8;
constexpr int kBlockRows = kThreads / kRowThreads;

struct SplitJob {
  GlobalRows source;
  varlen::TileOwners owners;
  uint16_t* halves;
  float* magnitudes;
  int heads;
  int rows;
  int columns;
  unsigned blocks_per_head;
  unsigned first_block;
  bool by_feature;  // whether each feature gives a result of its own
};

struct SplitParameters {
  SplitJob jobs[4];
  int count;
};

struct Chunk {
  float4 vectors[2];

  ATTENTILE_DEVICE Chunk(const float* row, int column, int columns) {
    const auto* const first = reinterpret_cast<const float4*>(row + column);
    vectors[0] = first[0];
    vectors[1] = column + 4 < columns ? first[1] : float4{};
  }

  ATTENTILE_DEVICE float operator[](int i) const {
    return reinterpret_cast<const float*>(vectors)[i];
  }
};

// Whether the halves keep less than 21 bits of an element, because others in its row are far
// larger.
ATTENTILE_DEVICE bool is_dwarfed(float element, float gain) {
  return fabsf(element) >= FLT_MIN && fabsf(element * gain) < 0x1p-4F;
}

// For the whole block. Chance dwarfs an element here and there, which does no harm. It does if a
// row has many such, or if all the block's rows have theirs in the same feature.
ATTENTILE_DEVICE bool loses_features(const SplitJob& job, const float* source, int first, int end,
                                     float gain, bool only_row) {
  // A bit for each of a thread's columns.
  using Columns = unsigned long long;
  __shared__ struct { Columns kept, dwarfed, dwarfed_again; } features[kRowThreads];
  auto& shared = features[threadIdx.x % kRowThreads];
  const auto count_in_row = [](Columns columns) {
    return warp_total(__popcll(columns), kRowThreads);
  };
  constexpr int kStretch = 8 * sizeof(Columns) * kRowThreads;
  int lost_features = 0;
  int lost = 0;
  int others = 0;
#pragma unroll 1
  for (int start = 0; start < job.columns; start += kStretch) {
    if (threadIdx.x < kRowThreads) shared = {};
    __syncthreads();

    Columns kept = 0;
    Columns dwarfed = 0;
    Columns bit = 1;
#pragma unroll 1
    for (int column = start + first; column < smaller(end, start + kStretch);
         column += kRowThreads * kThreadColumns) {
      const Chunk chunk(source, column, job.source.columns);
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i, bit <<= 1) {
        dwarfed |= is_dwarfed(chunk[i], gain) ? bit : 0;
        kept |= fabsf(chunk[i]) >= FLT_MIN ? bit : 0;
      }
    }
    kept &= ~dwarfed;
    atomicOr(&shared.kept, kept);
    const Columns before = atomicOr(&shared.dwarfed, dwarfed);
    atomicOr(&shared.dwarfed_again, only_row ? dwarfed : dwarfed & before);
    __syncthreads();

    lost_features += count_in_row(dwarfed & shared.dwarfed_again & ~shared.kept);
    lost += count_in_row(dwarfed);
    others += count_in_row(kept);
    __syncthreads();
  }
  return (job.by_feature && lost_features > 0) || (lost >= 2 && 3 * lost >= others);
}

// A row is read twice, the second time from the L1 cache. No block has rows of two packed
// sequences, so that one cannot cover up the features that another loses.
__global__ void __launch_bounds__(kThreads)
    attention_split(const __grid_constant__ SplitParameters parameters) {
  int index = parameters.count - 1;
  while (blockIdx.x < parameters.jobs[index].first_block) --index;
  const SplitJob& job = parameters.jobs[index];
  const unsigned block = blockIdx.x - job.first_block;
  const int head = block / job.blocks_per_head;
  const int first_row = block % job.blocks_per_head * kBlockRows;
  RowSpan rows{head / job.heads, head % job.heads, first_row, job.rows - first_row};
  bool only_row = job.rows == 1;
  if (job.owners.present()) {
    rows = job.owners.tokens_from(head, first_row);
    if (rows.count <= 0) return;
    only_row = rows.count == 1 && job.owners.rows_from(head, first_row).first == 0;
  }
  const int row = rows.first + threadIdx.x / kRowThreads;
  const bool exists = row < rows.first + rows.count;
  const float* const source = job.source.row<float>(rows.item, rows.head, row);
  const int first = threadIdx.x % kRowThreads * kThreadColumns;
  const int end = exists ? job.columns : 0;

  float largest = 0;
  for (int column = first; column < end; column += kRowThreads * kThreadColumns) {
    const Chunk chunk(source, column, job.source.columns);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) largest = fmaxf(largest, fabsf(chunk[i]));
  }
  const float magnitude = split_magnitude(warp_maximum(largest, kRowThreads));
  const float gain = split_gain(magnitude);

  const int64_t number = int64_t{head} * job.rows + row;
  if (first == 0 && exists) job.magnitudes[number] = magnitude;
  uint16_t* const target = job.halves + number * 2 * job.columns;
  bool suspect = false;
  for (int column = first; column < end; column += kRowThreads * kThreadColumns) {
    const Chunk chunk(source, column, job.source.columns);
    uint32_t high[4];
    uint32_t low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      split_pair(chunk[2 * i] * gain, chunk[2 * i + 1] * gain, high[i], low[i]);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) suspect |= is_dwarfed(chunk[i], gain);
    *reinterpret_cast<uint4*>(target + column) = {high[0], high[1], high[2], high[3]};
    *reinterpret_cast<uint4*>(target + job.columns + column) = {low[0], low[1], low[2], low[3]};
  }
  // A NaN sends whatever depends on this row along the exact route.
  constexpr uint16_t kNotANumber = 0x7fff;
  if (__syncthreads_or(suspect) && loses_features(job, source, first, end, gain, only_row) &&
      first == 0)
    target[0] = kNotANumber;
}

struct Sources {
  GlobalRows q, k, v, grad_out;

  explicit Sources(const LaunchArguments& args) {
    const AttentionProblem& problem = args.problem;
    q = args.rows(args.data.q, problem.layouts.q, problem.key_features);
    k = args.rows(args.data.k, problem.layouts.k, problem.key_features);
    v = args.rows(args.data.v, problem.layouts.v, problem.value_features);
    grad_out = args.rows(args.data.grad_out, problem.layouts.grad_out, problem.value_features);
  }
};

OperandTensor operand(const GlobalRows& rows) {
  return {static_cast<const uint16_t*>(rows.data), rows.strides, rows.columns, nullptr, {}};
}

OperandTensor operand(const LaunchArguments& args, const PortableSplit& split) {
  const auto strides = [&](int64_t row) {
    return RowStrides{split.items > 1 ? split.heads * split.rows * row : 0,
                      split.heads > 1 ? split.rows * row : 0, row};
  };
  return {args.scratch<uint16_t>(split.halves_offset), strides(2 * split.columns),
          static_cast<int>(split.columns), args.scratch<float>(split.magnitudes_offset),
          strides(1)};
}

}  // namespace

Inputs::Inputs(const LaunchArguments& args, const PortableAttentionPlan& plan)
    : KernelInputs(args),
      grad_weights(args.numbers(args.data.grad_weights, args.problem.layouts.grad_weights)) {
  const Sources sources(args);
  const auto& splits = plan.splits;
  q = splits ? operand(args, splits->q) : operand(sources.q);
  k = splits ? operand(args, splits->k) : operand(sources.k);
  v = splits ? operand(args, splits->v) : operand(sources.v);
  grad_out =
      splits && splits->grad_out ? operand(args, *splits->grad_out) : operand(sources.grad_out);
}

void launch_splits(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  SplitParameters parameters{};
  int64_t blocks = 0;
  const auto add = [&](const GlobalRows& source, const PortableSplit& split,
                       const varlen::TileOwners& owners, bool by_feature) {
    const int64_t rows = owners.present() ? int64_t{owners.tiles} * owners.tile_rows : split.rows;
    const auto blocks_per_head = static_cast<unsigned>(ceil_div<int64_t>(rows, kBlockRows));
    parameters.jobs[parameters.count++] = {source,
                                           owners,
                                           args.scratch<uint16_t>(split.halves_offset),
                                           args.scratch<float>(split.magnitudes_offset),
                                           static_cast<int>(split.heads),
                                           static_cast<int>(split.rows),
                                           static_cast<int>(split.columns),
                                           blocks_per_head,
                                           static_cast<unsigned>(blocks),
                                           by_feature || split.columns <= kThreadColumns};
    blocks += split.items * split.heads * blocks_per_head;
  };
  const Sources sources(args);
  const bool backward = args.problem.pass == Pass::backward;
  add(sources.q, plan.splits->q, args.query_owners(), backward);
  if (backward) add(sources.grad_out, *plan.splits->grad_out, args.query_owners(), true);
  add(sources.k, plan.splits->k, args.key_owners(), backward);
  add(sources.v, plan.splits->v, args.key_owners(), true);
  launch_kernel<attention_split>(blocks, kThreads, args.stream, parameters);
}

}  // namespace attentile::cuda::portable
