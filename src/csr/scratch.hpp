// What each step keeps in the workspace. All of it is bounded by the step's operands and result,
// and none of it by the number of products.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csr/steps.hpp"

namespace attentile::csr {

// A step whose `scratch` is null gets the right `bytes`, and null pointers.
struct Scratch {
  int64_t bytes = 0;
};

// An operand's arrays with unit stride and the types that the kernels read: each is the operand's
// own if that is like this, and otherwise a copy.
struct PackedOperand {
  bool copies_offsets = false;
  bool copies_columns = false;
  bool copies_values = false;
  int64_t* row_offsets = nullptr;
  int32_t* columns = nullptr;
  void* values = nullptr;  // wide
};

// ---- CPU ---------------------------------------------------------------------------------------

// The same amount of memory for each worker.
struct WorkerMemory {
  std::byte* first = nullptr;
  int64_t bytes = 0;

  template <typename T>
  ATTENTILE_HOST_DEVICE T* of(int64_t worker) const {
    return static_cast<T*>(static_cast<void*>(first + worker * bytes));
  }
};

// Marks are read so many at a time.
inline constexpr int64_t kMarkBlock = 64;

struct CpuExpandScratch : Scratch {
  CpuExpandScratch(const Expand& step, int64_t workers);
  WorkerMemory sums;
};

struct CpuSortScratch : Scratch {
  explicit CpuSortScratch(const Sort& step);
  int64_t* row_bounds;
  void* records;  // a column and a wide value for each entry
};

struct CpuProductScratch : Scratch {
  CpuProductScratch(const SparseProduct& step, int64_t workers);
  PackedOperand x, y;
  int64_t dense_width;    // in whole blocks of blocks; 0 if a dense row would dwarf the inputs
  int64_t most_distinct;  // columns in one row of the result
  WorkerMemory ready, marks, block_marks, sums, keys, key_sums, found_columns, found_values;
};

struct CpuGradientScratch : Scratch {
  CpuGradientScratch(const OperandGradient& step, int64_t workers);
  int64_t dense_width;
  double* sums;
  WorkerMemory ready, row;
};

// ---- GPU ---------------------------------------------------------------------------------------

inline constexpr int kScanBlocks = 512;
inline constexpr int kRadixBits = 8;
inline constexpr int kSortChunk = 2048;  // the entries that one block moves

// The block accumulator sees so many columns at a time. It needs 8 bytes for every 32 of them, and
// kSlotBytes for each distinct one, of which those that do not fit lie in the workspace.
inline constexpr int kWindowColumns = 1 << 18;
inline constexpr int kSlotBytes = 12;
inline constexpr int kBlockAccumulatorBytes = 84 * 1024;

inline constexpr int kRowQueues = 3;  // one for each accumulator but the first

// What a step's kernels tell each other. It starts as zeros.
struct Tally {
  using Count = unsigned long long;  // as atomicAdd takes it
  struct Queue {
    Count heavy, light, claimed;
  };

  Count faults, products;
  Queue queues[kRowQueues];
};

struct GpuCompressScratch : Scratch {
  explicit GpuCompressScratch(const Compress& step);
  int64_t* scan_sums;
};

struct GpuSortScratch : Scratch {
  explicit GpuSortScratch(const Sort& step);
  int64_t chunks;
  Tally* tally;
  int64_t* scan_sums;
  int64_t* digit_offsets;
  uint64_t* keys[2];
  float* values[2];
};

struct GpuProductScratch : Scratch {
  GpuProductScratch(const SparseProduct& step, int multiprocessors);
  PackedOperand packed;  // y, but for its offsets
  Tally* tally;
  int64_t* scan_sums;
  int64_t* row_products;
  int64_t* queued_rows;  // for each queue, room for all rows
  int64_t blocks;        // of the block accumulator
  int window_words;
  int shared_slots;
  int64_t slots_of_block;      // 0 if each entry of the result has a slot of its own instead
  unsigned long long* totals;  // a slot is one of each
  uint32_t* peaks;
};

}  // namespace attentile::csr
