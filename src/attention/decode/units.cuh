// The units in which work is shared out: what a task costs, and which of them each block takes.
#pragma once

#include "attention/decode/task.cuh"

namespace attentile::cuda::decode {

// A tile's keys are a power of two.
ATTENTILE_DEVICE int tiles_in(Range<int> keys, const DecodeTiles& tiles) {
  return (keys.size() + tiles.keys - 1) >> (__ffs(tiles.keys) - 1);
}

// What each of a sequence's tasks costs.
struct TaskCost {
  int tasks;
  int levels = 0;   // of its chunks; without any, the whole task counts as one
  int start_units;  // that starting and ending cost, as measured on an H200
  int chunk_units;  // those included

  // The queries in the middle stand for all of a long sequence's.
  ATTENTILE_DEVICE TaskCost(const Parameters& call, const DecodeTiles& tiles,
                            const Sequence& sequence)
      : tasks(tiles.tasks(sequence.queries())) {
    const int margin = larger(sequence.queries() - DecodeTiles::kMaxRows, 0) / 2;
    const Range<int> tokens = sequence.tokens();
    int key_tiles =
        tiles_in(sequence.band_of(tokens.begin + margin, tokens.end - margin - 1), tiles);
    if (call.chunks.present()) [[unlikely]]
      levels = call.chunks.levels(tasks, key_tiles);
    // Arithmetic binds the tasks that have the most rows.
    const int rows = sequence.queries() * tiles.group_heads;
    if (call.cache.packed() && rows > DecodeTiles::kMaxRows / 2) key_tiles *= 2;
    start_units = 3 + smaller(rows, DecodeTiles::kMaxRows / 2) / DecodeTiles::kWarpRows;
    chunk_units = (key_tiles >> levels >> call.unit_shift) + start_units;
  }

  ATTENTILE_DEVICE int units() const { return chunk_units << levels; }
  ATTENTILE_DEVICE int first_chunk_from(int unit) const {
    return ceil_div<unsigned>(unit, chunk_units);
  }
};

// Equal runs of all the units, one for each block that has a multiprocessor.
class Runs {
 public:
  // The spare blocks come first, so that they have left by the time that the last ones start.
  ATTENTILE_DEVICE Runs(const Parameters& call, int total)
      : call_(&call), total_(total), blocks_(gridDim.x) {
    if (call.busy_multiprocessors != nullptr) [[unlikely]] {
      const unsigned idle = call.multiprocessors - *call.busy_multiprocessors;
      blocks_ = larger(gridDim.x * idle / call.multiprocessors, 1U);
    }
  }

  ATTENTILE_DEVICE Range<int> of(int block) const {
    const int run = block - first_block();
    return run < 0 ? Range<int>{} : Range<int>{start_of(run), start_of(run + 1)};
  }

  ATTENTILE_DEVICE int owner_of(int unit) const {
    const int64_t runs = smaller(blocks_, total_);
    return first_block() + static_cast<int>(((unit + 1) * runs - 1) / total_);
  }

 private:
  ATTENTILE_DEVICE int first_block() const { return gridDim.x - blocks_; }

  ATTENTILE_DEVICE int over_blocks(unsigned count) const {
    if (first_block() == 0) [[likely]]
      return call_->blocks.divide(count).quotient;
    return count / blocks_;
  }

  // With fewer units than blocks, the last blocks get none.
  ATTENTILE_DEVICE int start_of(int run) const {
    const int each = over_blocks(total_);
    const int rest = total_ - each * blocks_;
    return each == 0 ? smaller(run, rest) : run * each + over_blocks(run * rest);
  }

  const Parameters* call_;
  int total_;
  int blocks_;
};

}  // namespace attentile::cuda::decode
