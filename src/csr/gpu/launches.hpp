// Enqueues the kernels of each step.
#pragma once

#include <cstdint>

#include "csr/scratch.hpp"
#include "csr/steps.hpp"

namespace attentile::cuda::csr_kernels {

using namespace csr;

struct Card {
  void* stream;
  int multiprocessors;
};

void launch(const Compress& step, const Card& card);
void launch(const Expand& step, const Card& card);
void launch(const Sort& step, const Card& card);
void launch(const Sample& step, const Card& card);
void launch(const SparseProduct& step, const Card& card);
void launch(const OperandGradient& step, const Card& card);
void launch(const DenseProduct& step, const Card& card);
void launch(const SampledProduct& step, const Card& card);

// Turns `count` int64 counts into count + 1 offsets, in place; or into -1 if there is a tally with
// a fault. `sums` has room for kScanBlocks.
void scan_offsets(const Array& counts, int64_t count, int64_t* sums, const Tally* tally,
                  void* stream);

// Waits for the stream, and returns what scan_offsets() left in the last offset.
int64_t wait_for_total(const int64_t* last_offset, void* stream);

void clear_tally(Tally* tally, void* stream);

// Adds a fault to the tally if the offsets are bad or, `with_columns`, the columns.
void find_faults(const Sparse& matrix, bool with_columns, Tally* tally, void* stream);

}  // namespace attentile::cuda::csr_kernels
