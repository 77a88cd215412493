// The layout of a compact trace. For each span it holds the slice of each block as the bfloat16
// fragments that the block multiplies, so that both its writer and its reader move whole vectors
// between registers and memory. Whatever lies outside the state is zero.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/cache.cuh"
#include "linear/gpu/pieces.cuh"
#include "linear/sweep_task.hpp"

namespace attentile::cuda::linear_kernels {

template <int kPanels>
class CompactState {
  static constexpr int kSteps = kSide / 16;

 public:
  // `head` is where the head's first span starts, or null if the trace does not serve the head.
  ATTENTILE_DEVICE CompactState(const Sweep& sweep, const HeadView& trace, BFloat16* head,
                                int x_slice, int u_slice)
      : trace_(trace), data_(head) {
    if (present()) data_ += (x_slice * sweep.u_slices + u_slice) * trace.layout.row;
  }

  // The slice that a sweep's block writes.
  ATTENTILE_DEVICE CompactState(const Sweep& sweep, const SweepTask& task)
      : CompactState(sweep, sweep.trace.matrix, sweep.trace.matrix.find<BFloat16>(task.head_id),
                     task.x_slice, task.u_slice) {}

  ATTENTILE_DEVICE bool present() const { return data_ != nullptr; }

  ATTENTILE_DEVICE void store(int64_t span, const SplitFragments<1> (&state)[kPanels]) const {
    uint4* const vectors = vectors_of(span) + group_thread();
#pragma unroll
    for (int step = 0; step < kPanels * kSteps; ++step) {
      const uint32_t* const four = state[step / kSteps].pieces[0].words + step % kSteps * 4;
      vectors[step * kGroupThreads] = {four[0], four[1], four[2], four[3]};
    }
  }

  ATTENTILE_DEVICE void load(int64_t span, SplitFragments<1> (&state)[kPanels]) const {
    const uint4* const vectors = vectors_of(span) + group_thread();
#pragma unroll
    for (int step = 0; step < kPanels * kSteps; ++step) {
      const uint4 vector = stream_vector(vectors + step * kGroupThreads, true);
      uint32_t* const four = state[step / kSteps].pieces[0].words + step % kSteps * 4;
      four[0] = vector.x;
      four[1] = vector.y;
      four[2] = vector.z;
      four[3] = vector.w;
    }
  }

  // For a warpgroup: brings it into the L2 cache.
  ATTENTILE_DEVICE void prefetch(int64_t span) const {
    constexpr int kLineVectors = 8;
    const int vector = group_thread() * kLineVectors;
    prefetch_line(vectors_of(span) + vector, vector < kPanels * kSteps * kGroupThreads);
  }

  ATTENTILE_DEVICE uint32_t* words(int64_t span) const {
    return reinterpret_cast<uint32_t*>(vectors_of(span));
  }

  // Of the slice's row `u`, and its columns `x`, which is even, and x + 1.
  static ATTENTILE_DEVICE unsigned word_offset(unsigned u, unsigned x) {
    const unsigned thread = u / 16 * kWarpThreads + u % 8 * 4 + x % 8 / 2;
    return (x / 16 * kGroupThreads + thread) * 4 + x % 16 / 8 * 2 + u % 16 / 8;
  }

 private:
  ATTENTILE_DEVICE uint4* vectors_of(int64_t span) const {
    return reinterpret_cast<uint4*>(data_ + span * trace_.part);
  }

  const HeadView& trace_;
  BFloat16* data_;
};

}  // namespace attentile::cuda::linear_kernels
