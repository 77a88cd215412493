// Lets idle warps of the Hopper kernel that sums dQ zero those sums ahead of it and round them
// behind it. The passes before and after the kernel then take only the first and the last.
#pragma once

#include <cstdint>

namespace attentile {

// There is one for each QueryBlock, zero at the start. A stream is the QueryBlocks that one head's
// tiles of keys add to, and keeps its counts in its first.
struct SumTally {
  int zeroed_blocks;
  int finished_works;
  int rounded;  // whether this block's dQ has been written
};

// Offsets are into the workspace.
struct SumUpkeepPlan {
  int64_t tallies_offset = 0;
  int64_t counter_offset = 0;  // hands out the blocks to zero
  int stream_blocks = 0;
  int blocks_ahead = 0;  // whole streams; so many are zeroed before the kernel starts
};

}  // namespace attentile
