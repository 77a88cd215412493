// A valid call on V:N:M matrices, as every back end sees it.
#pragma once

#include "vnm/format.hpp"

namespace attentile::vnm {

enum class Task { prune, convert, product };

// A conversion goes from `a` to `out`, and has no `b`.
struct Operands {
  Operand a;
  Operand b;
  Operand out;
};

// Any size may be 0. The operands' pointers are null.
struct Problem {
  Task task = Task::product;
  MatrixItems items;
  Operands operands;

  ElementType type() const { return operands.a.values.layout.type; }
};

}  // namespace attentile::vnm
