// A valid call on CSR matrices. Planning uses only the alignment of its pointers.
#pragma once

#include <cstdint>

#include "base/validation/shape.hpp"
#include "csr/views.hpp"

namespace attentile::csr {

// A batch of matrices in any of the formats.
struct Matrix {
  enum class Format { absent, dense, csr, coo };

  const char* name = "";
  Format format = Format::absent;
  Shape shape;
  Entries sparse;
  Dense dense;
  Shape strides;  // a dense one's

  bool present() const { return format != Format::absent; }
  bool is_dense() const { return format == Format::dense; }
  Shape batch() const { return shape.without_last(2); }
  int64_t height() const { return shape.from_end(1); }
  int64_t width() const { return shape.from_end(0); }
  ElementType type() const { return is_dense() ? dense.type : sparse.values.type; }
};

enum class Stage { count, forward, backward };

struct Problem {
  Stage stage = Stage::forward;
  bool transpose = false;
  Matrix a;
  Matrix b;    // absent in a conversion
  Matrix out;  // in the backward pass, with its gradient for its values
  Matrix grad_a;
  Matrix grad_b;

  // Whether the call finds out's offsets, rather than reads them.
  bool writes_offsets() const {
    const bool sorts = !b.present() && !a.is_dense() && !out.is_dense();
    return stage == Stage::count || (stage == Stage::forward && sorts);
  }
};

}  // namespace attentile::csr
