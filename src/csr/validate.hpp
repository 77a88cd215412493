// Checks a call on CSR matrices, once for all back ends. values.hpp checks what the indices hold.
#pragma once

#include <cstdint>

#include "attentile/attentile.h"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"
#include "csr/problem.hpp"

namespace attentile::csr {

// A valid call. Its constructors throw Failure on anything else. Only the backward pass reads
// `gradients`.
class Validated {
 public:
  Validated(Stage pass, const attentile_csr_convert_args* args,
            const attentile_csr_gradients* gradients);
  Validated(Stage pass, const attentile_csr_bmm_args* args,
            const attentile_csr_gradients* gradients);

  // memory() points into the object's own copies of the structs.
  Validated(const Validated&) = delete;
  Validated& operator=(const Validated&) = delete;

  const Problem& problem() const { return problem_; }
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return first_.device(); }

  // Where the caller wants the number of the result's entries, or null.
  int64_t* entries() const { return problem_.writes_offsets() ? entries_ : nullptr; }

 private:
  struct Names;

  Argument take(const char* name, const attentile_tensor& view, Access access);
  Matrix read(const Names& names, const attentile_csr_or_dense& given, Access access);
  Matrix read_dense(const char* name, const attentile_tensor& view, Access access);
  Matrix read_sparse(const Names& names, const attentile_csr& given, Access access);
  void read_coordinates(Matrix& matrix);
  Matrix read_gradient(const char* name, const attentile_tensor& view, const Matrix& of);
  void read_results(const Shape& shape, const attentile_csr_gradients* gradients);

  attentile_csr_or_dense a_{};
  attentile_csr_or_dense b_{};
  attentile_csr_or_dense out_{};
  attentile_tensor coordinates_{};
  attentile_csr_gradients gradients_{};
  int64_t* entries_ = nullptr;
  Argument first_;  // a's values, whose type and device are the call's
  Problem problem_;
  CallMemory memory_;
};

}  // namespace attentile::csr
