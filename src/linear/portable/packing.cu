// The steps before and after the sweeps of a packed call, which alone read the caller's offsets.
#include "base/cuda/runtime/grid_loops.cuh"
#include "delta/gpu/outside_rows.cuh"
#include "linear/gpu/launches.hpp"

namespace attentile::cuda::linear_kernels {
namespace {

using delta_kernels::count_good_sequences;
using delta_kernels::fill;
using delta_kernels::kNaN;

// Every block looks for bad offsets itself.
constexpr int64_t kMostBlocks = 128;

// Numbers the runs of `length` tokens without a table: a good sequence's runs start here, and end
// before the next one's. Some numbers stay unused.
ATTENTILE_DEVICE int64_t first_run(const delta::Sequences& sequences, int index, int length) {
  return sequences.offsets[index] / length + index;
}

// The run with this number, among those of `length` tokens.
ATTENTILE_DEVICE TokenRun find_run(const PackedLayout& layout, int good, int64_t number,
                                   int length) {
  const delta::Sequences& sequences = layout.sequences;
  int sequence = -1;
  for (int after = good; sequence + 1 < after;) {
    const int middle = (sequence + after) / 2;
    (first_run(sequences, middle, length) <= number ? sequence : after) = middle;
  }
  if (sequence < 0) return {};
  const Range<int> tokens = sequences.at(sequence).tokens;
  const int64_t skipped = (number - first_run(sequences, sequence, length)) * length;
  if (skipped >= tokens.size()) return {};
  const int begin = tokens.begin + static_cast<int>(skipped);
  const int64_t stretch_chunks = layout.stretch_tokens / kChunkTokens;
  return {begin, begin + smaller(length, tokens.end - begin),
          first_run(sequences, sequence, layout.stretch_tokens) * stretch_chunks +
              skipped / kChunkTokens};
}

__global__ void __launch_bounds__(kLoopThreads)
    layout_kernel(const __grid_constant__ PackedLayout layout) {
  const int good = count_good_sequences(layout.sequences);
  for_each_thread_task(layout.segments + layout.stretches, [&](int64_t number) {
    const bool is_segment = number < layout.segments;
    layout.runs[number] = find_run(layout, good, is_segment ? number : number - layout.segments,
                                   is_segment ? layout.segment_tokens : layout.stretch_tokens);
  });
  for_each_thread_task(layout.sequences.count + 1, [&](int64_t sequence) {
    const int last = smaller(static_cast<int>(sequence), good);
    layout.first_segments[sequence] =
        good == 0 ? 0 : static_cast<int>(first_run(layout.sequences, last, layout.segment_tokens));
  });
}

__global__ void __launch_bounds__(kLoopThreads)
    leftovers_kernel(const __grid_constant__ PackedLeftovers step) {
  const delta::Sequences& sequences = step.sequences;
  const int good = count_good_sequences(sequences);
  const Range<int> covered = sequences.covered(good);
#pragma unroll 1
  for (int index = 0; index < step.count; ++index) {
    const PackedLeftovers::Result& result = step.results[index];
    const auto fill_rows = [&](int item, Range<int> rows, float value) {
      fill(result.tensor, {item, {0, result.heads}, rows, {0, result.columns}}, value, blockIdx.x,
           gridDim.x);
    };
    if (result.state_rows >= 0) {
      for (int bad = good; bad < sequences.count; ++bad)
        fill_rows(bad, {0, result.state_rows}, kNaN);
    } else {
      fill_rows(0, {0, covered.begin}, 0);
      fill_rows(0, {covered.end, sequences.tokens}, good < sequences.count ? kNaN : 0);
    }
  }
}

}  // namespace

void launch(const PackedLayout& layout, void* stream) {
  const int64_t entries = layout.segments + layout.stretches + 1;
  launch_kernel<layout_kernel>(smaller(ceil_div<int64_t>(entries, kLoopThreads), kMostBlocks),
                               kLoopThreads, stream, layout);
}

void launch(const PackedLeftovers& step, void* stream) {
  launch_kernel<leftovers_kernel>(clamped<int64_t>(step.sequences.tokens / 8, 1, kMostBlocks),
                                  kLoopThreads, stream, step);
}

}  // namespace attentile::cuda::linear_kernels
