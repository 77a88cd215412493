// How the CPU selects keys. A task is a block of queries, with all their heads, against one part of
// the keys.
#pragma once

#include <cstdint>

#include "base/device_info.hpp"
#include "select/problem.hpp"

namespace attentile::selection {

inline constexpr int64_t kCpuTileBytes = 128;  // the scores of one query in one tile of keys
inline constexpr int64_t kCpuMostQueries = 96;
inline constexpr int64_t kCpuListHeaderBytes = 64;

struct CpuPlan {
  InstructionSet instruction_set = InstructionSet::baseline;
  bool pairs = false;  // multiplies bfloat16 without widening it
  int64_t workers = 1;
  int64_t block_queries = 1;
  int64_t parts = 1;
  int log2_heads = 0;

  // A worker's scratch memory. The block's heads come first, each a row of `pitch` numbers or
  // pairs.
  int64_t depth = 0;  // the steps of a product
  int64_t pitch = 0;
  int64_t weights_offset = 0;
  int64_t shifts_offset = 0;
  int64_t line_offset = 0;  // one head, widened
  int64_t keys_offset = 0;
  int64_t scratch_bytes = 0;

  // A list of candidates for each query of a block. With several parts each task has such lists,
  // and otherwise each worker.
  int64_t list_capacity = 0;
  int64_t list_bytes = 0;
  int64_t lists_offset = 0;
  int64_t workspace_bytes = 0;
};

}  // namespace attentile::selection
