// The steps that every CSR call is made of. Each back end has a kernel for each.
//
// `items` are the result's batch items. Where there is `summed`, each of them adds up so many
// terms, because the result broadcasts. `scratch` is laid out as scratch.hpp says.
#pragma once

#include <cstddef>

#include "base/strided_copy.hpp"
#include "csr/views.hpp"

namespace attentile::csr {

// Gives a dense matrix rows that the kernels can read as vectors.
struct Copy {
  StridedCopy copy;
  void* from;
  void* to;
  const char* name;
  const char* reason;
};

// Dense to CSR.
struct Compress {
  Dense x;
  Sparse out;
  Items items;
  bool counts;
  std::byte* scratch = nullptr;
};

// CSR to dense.
struct Expand {
  Sparse x;
  Dense out;
  Items items;
  std::byte* scratch = nullptr;
};

// CSR or COO to CSR whose rows are sorted and hold each column once.
struct Sort {
  Entries x;
  Sparse out;
  bool transpose;
  std::byte* scratch = nullptr;
};

// Gives each entry of `out` the value that x has there. x is `dense`, or else `sorted`.
struct Sample {
  Dense dense;
  Sparse sorted;
  Entries out;
  Items items;
  bool transpose;
};

// out = x @ y.
struct SparseProduct {
  Sparse x;
  Sparse y;
  Sparse out;
  Items items;
  bool counts;
  std::byte* scratch = nullptr;
};

// The gradient of one operand of a SparseProduct, which is `out`; y is the product's gradient.
// For the left operand, x is the right one. For the right operand, x is the left one on the CPU,
// and its transpose on a GPU, where a thread gathers all the terms of its sum.
struct OperandGradient {
  Sparse x;
  Sparse y;
  Entries out;
  Items items;
  Items summed;
  bool left;
  std::byte* scratch = nullptr;
};

// out = x @ y.
struct DenseProduct {
  Sparse x;
  Dense y;
  Dense out;
  Items items;
  Items summed;
};

// Gives each entry of `out` the value that x @ transpose(y) has there.
struct SampledProduct {
  Dense x;
  Dense y;
  Entries out;
  Items items;
  Items summed;
};

}  // namespace attentile::csr
