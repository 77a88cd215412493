// Makes the table of chunks, and zeroes the flags.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "delta/gpu/launches.hpp"
#include "delta/gpu/outside_rows.cuh"

namespace attentile::cuda::delta_kernels {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;

ATTENTILE_DEVICE int chunks_of(const Call& call, int index) {
  const delta::Sequence sequence = call.sequences.at(index);
  const int length = sequence.fate == delta::Fate::run ? sequence.tokens.size() : 0;
  return length > call.table.few_tokens ? ceil_div(length, kChunkTokens) : 0;
}

ATTENTILE_DEVICE Chunk find_chunk(const Call& call, int number) {
  const int* const first_chunks = call.table.first_chunks;
  int low = 0;
  for (int high = call.sequences.count - 1; low < high;) {
    const int middle = low + (high - low) / 2;
    if (first_chunks[middle + 1] > number) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const delta::Sequence sequence = call.sequences.at(low);
  const int first = sequence.tokens.begin + (number - first_chunks[low]) * kChunkTokens;
  return {low, sequence.item, first, smaller(sequence.tokens.end - first, kChunkTokens)};
}

ATTENTILE_DEVICE void make_table(const Call& call) {
  const ChunkTable& table = call.table;
  const int good = count_good_sequences(call.sequences);
  if (threadIdx.x == 0) *table.good_sequences = good;
  int total = 0;
  for (int first = 0; first <= call.sequences.count; first += kThreads) {
    const int index = first + threadIdx.x;
    const Prefix<int> chunks = block_prefix<kWarps>(index < good ? chunks_of(call, index) : 0);
    if (index <= call.sequences.count) table.first_chunks[index] = total + chunks.before;
    total += chunks.total;
  }
  if (table.chunks == nullptr) return;
  __syncthreads();
  for (int64_t number = threadIdx.x; number < call.most_chunks; number += kThreads) {
    table.chunks[number] = number < total ? find_chunk(call, static_cast<int>(number)) : Chunk{};
  }
}

ATTENTILE_HOST_DEVICE int zeros_of(const Call& call) {
  return call.flags != nullptr ? delta::kCounters + call.sequences.count * call.value_heads : 0;
}

__global__ void __launch_bounds__(kThreads) setup_kernel(const __grid_constant__ Call call) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < zeros_of(call)) call.counters[index] = 0;
  if (blockIdx.x == 0 && call.table.present()) make_table(call);
}

}  // namespace

void launch_setup(const Call& call, void* stream) {
  launch_kernel<setup_kernel>(larger(ceil_div(zeros_of(call), kThreads), 1), kThreads, stream,
                              call);
}

}  // namespace attentile::cuda::delta_kernels
