// The sequences and rows that bad offsets, skipped indices and padding leave without a result.
#pragma once

#include <cmath>

#include "base/cuda/tile/numbers.cuh"
#include "delta/gpu/call.hpp"

namespace attentile::cuda::delta_kernels {

inline constexpr float kNaN = NAN;

// How many sequences come before the first with bad offsets. The whole block must call it.
ATTENTILE_DEVICE int count_good_sequences(const delta::Sequences& sequences) {
  int first_bad = sequences.count;
  if (!sequences.packed()) return first_bad;
#pragma unroll 1
  for (int index = threadIdx.x; index < sequences.count; index += blockDim.x) {
    if (!sequences.is_good(index)) first_bad = smaller(first_bad, index);
  }
  if (!__syncthreads_or(first_bad < sequences.count)) return sequences.count;
  __shared__ int least;
  if (threadIdx.x == 0) least = sequences.count;
  __syncthreads();
  atomicMin(&least, first_bad);
  __syncthreads();
  return least;
}

ATTENTILE_DEVICE int good_sequences(const Call& call) {
  return call.table.present() ? *call.table.good_sequences : count_good_sequences(call.sequences);
}

// Some heads, tokens and columns of one item.
struct Box {
  int item;
  Range<int> heads;
  Range<int> tokens;
  Range<int> columns;
};

// The work is shared by `blocks` blocks, of which this is number `block`.
ATTENTILE_DEVICE void fill(const Numbers& tensor, Box box, float value, int block = 0,
                           int blocks = 1) {
  const int64_t rows = tensor.present() ? int64_t{box.heads.size()} * box.tokens.size() : 0;
  const int warps = blockDim.x / kWarpThreads;
#pragma unroll 1
  for (int64_t row = block * warps + threadIdx.x / kWarpThreads; row < rows;
       row += blocks * warps) {
    const int64_t first =
        tensor.offset(box.item, box.heads.begin + static_cast<int>(row % box.heads.size()),
                      box.tokens.begin + static_cast<int>(row / box.heads.size()));
#pragma unroll 1
    for (int column = box.columns.begin + lane_index(); column < box.columns.end;
         column += kWarpThreads) {
      write_number(tensor, first + column * tensor.column, value);
    }
  }
}

// Calls fill_tokens(tokens, value, block, blocks) for the packed tokens of no good sequence.
template <typename Fill>
ATTENTILE_DEVICE void fill_outside(const Call& call, int good, Fill fill_tokens) {
  const int blocks = smaller<int>(gridDim.x, 1024);
  if (!call.sequences.packed() || blockIdx.x >= blocks) return;
  const Range<int> covered = call.sequences.covered(good);
#pragma unroll 1
  for (int after = 0; after < 2; ++after) {
    const Range<int> tokens{after ? covered.end : 0, after ? call.sequences.tokens : covered.begin};
    if (tokens.empty()) continue;
    fill_tokens(tokens, after && good < call.sequences.count ? kNaN : 0, blockIdx.x, blocks);
  }
}

// A head's matrix, in a tensor that has one for each sequence.
ATTENTILE_DEVICE void spoil_state(const Call& call, const States& states, int sequence, int head,
                                  Range<int> columns) {
  float* const matrix = states.matrix(sequence, head);
#pragma unroll 1
  for (int row = threadIdx.x; matrix != nullptr && row < call.key_features; row += blockDim.x) {
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column) {
      matrix[row * states.strides.row + column * states.column] = kNaN;
    }
  }
}

}  // namespace attentile::cuda::delta_kernels
