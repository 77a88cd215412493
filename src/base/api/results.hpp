// What the functions that describe results share.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "attentile/attentile.h"
#include "base/api/boundary.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile::api {

// A tensor that a result's layout depends on. It must be there, and describe a tensor at all.
Argument input(const char* name, const attentile_tensor& view);

// What the shapes broadcast to. Sizes that clash are left for the pass to report.
Shape broadcast(std::initializer_list<Shape> shapes);

// The batch axes that all the tensors broadcast to, then the heads of `owner` if any has heads.
Shape batch_and_heads(const Argument& owner, std::initializer_list<Argument> tensors);

// Both are on the device of `model`. The second has its type, and its memory order in the last
// axes.
attentile_tensor row_major(const Argument& model, const Shape& shape, ElementType type);
attentile_tensor in_order_of(const Argument& model, const Shape& shape);

// Gives `out` its shape, and describes the one of its tensors that `result` points to. The values
// have the type and device of `model`.
attentile_tensor describe_csr(attentile_csr& out, const attentile_tensor* result,
                              const Argument& model, const Shape& shape, int64_t capacity);

// For a `result` that is none of the operation's.
[[noreturn]] void refuse_result();

// The body of a name_result function. `layout` gets the caller's struct as this release knows it.
template <typename Args>
attentile_status describe_result(const char* operation, const Args* args, attentile_tensor* result,
                                 const auto& layout) {
  return guarded(operation, [&] {
    const Args known = read_sized_struct(args, {"args", sizeof(size_t), 0, 0});
    const auto offset = reinterpret_cast<uintptr_t>(result) - reinterpret_cast<uintptr_t>(args);
    if (offset > known.size || known.size - offset < sizeof(*result)) refuse_result();
    attentile_tensor described = layout(known);
    described.data = result->data;
    *result = described;
  });
}

}  // namespace attentile::api
