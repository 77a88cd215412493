// How the CPU runs a call of attention to listed keys. See docs/internals/cpu.md.
#pragma once

#include <cstdint>

#include "attention/plans/cpu_plan.hpp"

namespace attentile {

// What the dense kernels need besides their own plan. Offsets are in bytes.
struct CpuListsPlan {
  int64_t keys = 0;  // that one list has room for
  // Whether a block takes the queries of several lists, and goes through the keys that any names.
  bool merged = false;
  int64_t places = 0;           // that a block's keys come from: in its list, or among all keys
  int64_t blocks_per_list = 1;  // of each group of folded heads, unless lists are merged

  // Each worker's buffers for ListedKeys.
  int64_t scratch = 0;  // in the workspace
  int64_t scratch_bytes = 0;
  int64_t positions = 0;  // that each buffer has room for
  int64_t listed_keys = 0;
  int64_t seeing_rows = 0;
  int64_t listing_rows = 0;  // these three for merged lists only
  int64_t repeating_rows = 0;
  int64_t repeats = 0;

  // Backward: if a gradient group lists fewer blocks of keys than there are, it has sums for only
  // that many, and a KeySlots to find them by.
  int64_t slots = 0;
  int table_bits = 0;  // 0 without a table
  int64_t tables = 0;  // in the workspace
  int64_t table_bytes = 0;
};

struct CpuSparsePlan {
  CpuAttentionPlan kernels;
  CpuListsPlan lists;
  int64_t workspace_bytes = 0;
};

}  // namespace attentile
