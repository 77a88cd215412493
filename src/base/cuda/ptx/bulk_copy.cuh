// The copy engine (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/cache.cuh"

namespace attentile::cuda {

struct BoxOrigin {
  int column;
  int row;
  int head;
  int item;
};

ATTENTILE_DEVICE void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                               Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(done.address())
      : "memory");
}

// Starts to write a box, less whatever lies outside the tensor. Every thread that wrote to `shared`
// must have called fence_shared_writes() and then met this one at a barrier.
ATTENTILE_DEVICE void store_box(const CUtensorMap& map, const BoxOrigin& origin,
                                const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(shared_address(shared))
      : "memory");
}

// Makes one group of the boxes that this thread has started to store since the last.
ATTENTILE_DEVICE void commit_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Brings a box into the L2 cache.
ATTENTILE_DEVICE void prefetch_box(const CUtensorMap& map, const BoxOrigin& origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item));
}

// Addresses and size are multiples of 16 bytes.
ATTENTILE_DEVICE void copy_bytes(void* shared, const void* global, uint32_t bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

// Starts to add floats in shared memory to global memory, atomically.
ATTENTILE_DEVICE void start_bulk_add(void* global, const void* shared, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Waits until all but the latest kStillRunning of this thread's bulk adds and groups of stores have
// read their shared memory. A thread must not end before they all have.
template <int kStillRunning = 0>
ATTENTILE_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kStillRunning) : "memory");
}

// Fetches a tensor map ahead of its first copy.
ATTENTILE_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

ATTENTILE_DEVICE void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                               Barrier& done, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(done.address()), "l"(policy.bits)
      : "memory");
}

ATTENTILE_DEVICE void store_box(const CUtensorMap& map, const BoxOrigin& origin, const void* shared,
                                CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(shared_address(shared)), "l"(policy.bits)
      : "memory");
}

// As copy_box, to the same place and barrier in each block whose rank is a bit of `blocks`.
ATTENTILE_DEVICE void multicast_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                                    Barrier& done, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(done.address()), "h"(blocks)
      : "memory");
}

}  // namespace attentile::cuda
