// The memory-bound passes that run around every family's attention kernels.
#pragma once

#include "attention/gpu/launch_arguments.hpp"

namespace attentile::cuda {

// Fills in what Slice::geometry() points to, for the mask and the bias.
void launch_scans(const Slice& slice);

// Fills in the QueryBlocks and the dropout rows, and zeroes the counters and the query sums.
void launch_backward_preparation(const Slice& slice);

// Adds up the sinks' gradient from the QueryBlocks, and writes it after the last slice.
void launch_sink_gradient(const Slice& slice);

}  // namespace attentile::cuda
