// Checks a call of sparse scores, once for all back ends.
#pragma once

#include <cstdint>

#include "base/validation/validated_call.hpp"
#include "scores/problem.hpp"

namespace attentile::scores {

class Validated : public ValidatedCall<Problem> {
 public:
  Validated(const attentile_sparse_scores_args* given, bool counts);

  // Where the caller wants the number of the result's entries, or null.
  int64_t* entries() const { return entries_; }

  // Checks the row offsets, if the call reads them.
  void check_values(const OnHost& on_host) const;

 private:
  void read_result(const attentile_csr& out, const Shape& shape);

  Argument row_offsets_;
  int64_t* entries_ = nullptr;
};

}  // namespace attentile::scores
