// The lists of a call, as the CPU kernels receive them.
#pragma once

#include <cstdint>

#include "attention/cached/cache_index.hpp"
#include "attention/sparse/cpu_plan.hpp"
#include "attention/sparse/problem.hpp"

namespace attentile::cpu {

struct GivenLists {
  const ListShape& shape;
  const CpuListsPlan& plan;
  AnyIntegers indices;  // none lies past the last block of keys

  // Where a list starts among the indices.
  ATTENTILE_HOST_DEVICE int64_t start_of(const AttentionProblem& problem, int64_t item,
                                         int64_t query_head, int64_t list) const {
    const int64_t head = query_head / (problem.query_heads / shape.heads);
    return shape.indices.batch_offset(problem.batch, item) + head * shape.indices.head +
           list * shape.indices.row;
  }

  ATTENTILE_HOST_DEVICE int64_t entry(int64_t start, int64_t index) const {
    return indices[start + index * shape.indices.column];
  }
};

// The top `bits` of a hash that spreads consecutive numbers evenly (Fibonacci hashing).
ATTENTILE_HOST_DEVICE uint64_t hash_of(int64_t number, int bits) {
  return static_cast<uint64_t>(number) * 0x9e3779b97f4a7c15U >> (64 - bits);
}

}  // namespace attentile::cpu
