// Streams the records of a sequence's chunks through a ring of slots in shared memory.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/ptx/opaque.cuh"
#include "delta/portable/launches.hpp"
#include "delta/portable/tiles.cuh"

namespace attentile::cuda::delta_kernels::portable {

using delta::kSlotBytes;

// The parts of a record, each of which fits a slot, in the order in which a sweep uses them.
struct RecordParts {
  static constexpr int kMostParts = 25;
  struct alignas(8) Part {
    int offset;
    int bytes;
  };

  int count = 0;
  Part parts[kMostParts];

  void add(int offset, int bytes) { parts[count++] = {offset, bytes}; }

  void add_steps(int offset, int steps, int step_bytes) {
    const int most = kSlotBytes / step_bytes;
    for (int first = 0; first < steps; first += most) {
      add(offset + first * step_bytes, smaller(most, steps - first) * step_bytes);
    }
  }
};

// A place in shared memory. Its address is kept too, since finding it again takes Hopper long.
struct SharedBytes {
  const std::byte* pointer = nullptr;
  uint32_t address = 0;

  ATTENTILE_DEVICE SharedBytes operator+(int bytes) const {
    return {pointer + bytes, address + bytes};
  }
  ATTENTILE_DEVICE const float* floats() const { return reinterpret_cast<const float*>(pointer); }
};

class RecordRing {
 public:
  // Each next record lies `stride` bytes further on. Threads from `first_copier` on make the
  // copies.
  ATTENTILE_DEVICE RecordRing(const RecordParts& parts, std::byte* slots, int slot_count,
                              const std::byte* first_record, int stride, int records,
                              int first_copier)
      : parts_(parts),
        slots_{slots, unhoisted(shared_address(slots))},
        slot_count_(slot_count),
        record_(first_record),
        stride_(stride),
        records_left_(records),
        first_copier_(first_copier) {
#pragma unroll 1
    for (int slot = 0; slot < slot_count - 1; ++slot) fetch(slot);
    in_use_ = slot_count - 1;
  }

  // The next part, which lasts until the next call. It is also a block barrier.
  ATTENTILE_DEVICE SharedBytes next() {
    if (copies()) wait<delta::kMostSlots>();
    __syncthreads();
    fetch(in_use_);
    in_use_ = in_use_ + 1 == slot_count_ ? 0 : in_use_ + 1;
    return slots_ + in_use_ * kSlotBytes;
  }

 private:
  ATTENTILE_DEVICE bool copies() const { return threadIdx.x >= first_copier_; }

  template <int kCount>
  ATTENTILE_DEVICE void wait() const {
    if constexpr (kCount > 2) {
      if (slot_count_ != kCount) return wait<kCount - 1>();
    }
    wait_for_copies<kCount - 2>();
  }

  ATTENTILE_DEVICE void fetch(int slot) {
    constexpr int kRoundBytes = kGroupThreads * 16;
    if (!copies()) return;
    const RecordParts::Part part = parts_.parts[part_];
#pragma unroll 1
    for (int own = threadIdx.x * 16; own >= 0 && records_left_ > 0;
         own -= (kGroupThreads - first_copier_) * 16) {
      const uint32_t target = slots_.address + slot * kSlotBytes + own;
      const std::byte* const source = held(record_ + part.offset + own);
#pragma unroll
      for (int at = 0; at < kSlotBytes; at += kRoundBytes) {
        if (at < part.bytes - own) copy_vector(target + at, source + at);
      }
    }
    commit_copies();
    if (++part_ < parts_.count) return;
    part_ = 0;
    record_ += stride_;
    --records_left_;
  }

  const RecordParts& parts_;
  SharedBytes slots_;
  int slot_count_;
  const std::byte* record_;
  int stride_;
  int records_left_;
  int first_copier_;
  int part_ = 0;
  int in_use_ = 0;
};

}  // namespace attentile::cuda::delta_kernels::portable
