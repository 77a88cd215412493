// Checks a call of sparse scores, once for all back ends.
#pragma once

#include <cstdint>

#include "attentile/attentile.h"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"
#include "scores/problem.hpp"

namespace attentile::sparse_scores {

// A valid call. Its constructor throws Failure on anything else.
class Validated {
 public:
  Validated(const attentile_sparse_scores_args* args, bool counts);

  // memory() points into the object's own copy of the struct.
  Validated(const Validated&) = delete;
  Validated& operator=(const Validated&) = delete;

  const Problem& problem() const { return problem_; }
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return Argument("q", &args_.q).device(); }
  Argument row_offsets() const { return {"out.row_offsets", &args_.out.row_offsets}; }
  int64_t* entries() const { return args_.entries; }

  // For the call that reads the offsets. `first` is the first of them, in host memory.
  void check_offsets(const void* first) const;

 private:
  void read_result(const Shape& shape);

  attentile_sparse_scores_args args_;
  Problem problem_;
  CallMemory memory_;
};

}  // namespace attentile::sparse_scores
