// Checks a call on CSR matrices, once for all back ends.
#pragma once

#include <cstdint>

#include "base/validation/validated_call.hpp"
#include "csr/problem.hpp"

namespace attentile::csr {

// Only the backward stage reads `gradients`.
class Validated : public ValidatedCall<Problem> {
 public:
  Validated(Stage stage, const attentile_csr_convert_args* args,
            const attentile_csr_gradients* gradients = nullptr);
  Validated(Stage stage, const attentile_csr_bmm_args* args,
            const attentile_csr_gradients* gradients = nullptr);

  // Where the caller wants the number of the result's entries, or null.
  int64_t* entries() const { return problem_.writes_offsets() ? entries_ : nullptr; }

  // Checks what the indices of the sparse matrices hold. It needs several on the host at once.
  void check_values(const OnHost& on_host) const;

 private:
  struct Names;

  Argument take_values(const char* name, const attentile_tensor& view, Access access);
  // With `coordinates` that are present, the matrix is COO.
  Matrix read(const Names& names, const attentile_csr_or_dense& either, Access access,
              const Argument& coordinates = {});
  Matrix read_dense(const char* name, const attentile_tensor& view, Access access);
  void read_coordinates(const Argument& given, Matrix& matrix);
  Matrix read_gradient(const char* name, const attentile_tensor& view, const Matrix& of);
  void read_results(const Shape& shape, attentile_csr_or_dense out,
                    const attentile_csr_gradients* gradients);

  int64_t* entries_ = nullptr;
};

}  // namespace attentile::csr
