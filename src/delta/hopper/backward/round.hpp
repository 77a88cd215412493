// The backward pass for some of the heads: what its three kernels are given, and their launches.
#pragma once

#include <cstddef>

#include "base/divisor.hpp"
#include "delta/gpu/call.hpp"
#include "delta/hopper_backward_plan.hpp"

namespace attentile::cuda::delta_kernels::backward {

using namespace delta::hopper_backward;

// The tiles of q and k are used as they are, so the norms, the scale and a head's decay come as
// factors for each token. "In" is the decay from the chunk's start, and "out" that to its end. With
// a decay for each feature both are 1, because the tiles of the record include them.
struct alignas(16) SweepNumbers {
  // By direction, forward first: what the state's product with a key is multiplied by, which is
  // -norm in or norm out; and the same for the update, which is beta norm out or -beta norm in.
  float read[2][kChunkTokens];
  float write[2][kChunkTokens];
  float query_in[kChunkTokens];                 // scale norm in
  float carry[kMostKeyPanels * kPanelColumns];  // the whole chunk's decay of each feature
  int split;  // whether the chunk is so ill-conditioned that its operands come in two pieces
};

struct ChunkNumbers {
  SweepNumbers sweep;
  Chunk chunk;
  int head;
  int key_head;
  int member;  // of its group
  alignas(16) float beta[kChunkTokens];
  float norms[2][kChunkTokens];  // of q and k: 1 / length with the L2 norm, and otherwise 1
  float writer[kChunkTokens];    // beta times k's norm
  float log_decay[kChunkTokens];
  // Its running sum, in base 2. One float would lose the weak decays that follow a strong one.
  float sum_high[kChunkTokens];
  float sum_low[kChunkTokens];
};
static_assert(sizeof(ChunkNumbers) <= kChunkNumbersBytes);

// A log decay at or below this gives a decay of exactly 0.
inline constexpr float kResetLogDecay = -110;

struct Round {
  Call call;
  RecordLayout layout;
  int first_key_head = 0;
  int key_heads = 0;
  Divisor by_key_heads{};
  Divisor by_group;
  int block_slices = 0;
  std::byte* all_numbers = nullptr;
  std::byte* records[2] = {};  // by piece
  std::byte* head_sums = nullptr;

  // Heads count from the round's first in all of these.
  ATTENTILE_HOST_DEVICE int value_heads() const { return key_heads * call.group; }
  ATTENTILE_HOST_DEVICE int index(int chunk, int head) const {
    return chunk * value_heads() + head;
  }
  ATTENTILE_HOST_DEVICE ChunkNumbers* numbers(int index) const {
    return reinterpret_cast<ChunkNumbers*>(all_numbers + int64_t{index} * kChunkNumbersBytes);
  }
  ATTENTILE_HOST_DEVICE std::byte* record(int index, int piece) const {
    return (piece == 0 ? records[0] : records[1]) + int64_t{index} * layout.bytes;
  }
  ATTENTILE_HOST_DEVICE RowSpan value_rows(const Chunk& chunk, int head) const {
    return {chunk.item, first_key_head * call.group + head, chunk.first, chunk.count};
  }
  ATTENTILE_HOST_DEVICE RowSpan key_rows(const Chunk& chunk, int key_head) const {
    return {chunk.item, first_key_head + key_head, chunk.first, chunk.count};
  }
  ATTENTILE_HOST_DEVICE void raise_flag(int sequence, int head) const {
    call.raise_flag(sequence, first_key_head * call.group + head);
  }
};

void launch_preparation(const Round& round, void* stream);
void launch_sweeps(const Round& round, void* stream);
void launch_gradients(const Round& round, int blocks, void* stream);

}  // namespace attentile::cuda::delta_kernels::backward
