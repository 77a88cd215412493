#include "base/validation/argument.hpp"

#include <algorithm>
#include <string>

#include "base/failure.hpp"

namespace attentile {
namespace {

void check_codes(const Argument& argument) {
  const attentile_tensor& view = argument.view();
  if (view.dtype < ATTENTILE_FLOAT32 || view.dtype > ATTENTILE_FLOAT8_E4M3FN) {
    fail(Fault::invalid_type, argument.name(), " has dtype ", view.dtype,
         "; expected an attentile_dtype");
  }
  if (view.device_type != ATTENTILE_CPU && view.device_type != ATTENTILE_CUDA) {
    fail(Fault::invalid_argument, argument.name(), " has device_type ", view.device_type,
         "; expected ATTENTILE_CPU or ATTENTILE_CUDA");
  }
  if (view.device_type == ATTENTILE_CUDA && view.device_index < 0) {
    fail(Fault::invalid_argument, argument.name(), " has device_index ", view.device_index,
         "; expected 0 or more");
  }
  if (view.rank < 0 || view.rank > ATTENTILE_MAX_RANK) {
    fail(Fault::invalid_argument, argument.name(), " has ", view.rank, " axes; expected 0 to ",
         ATTENTILE_MAX_RANK);
  }
}

bool span_within_extent(const Argument& argument) {
  int64_t room = kMaxExtent / size_of(argument.type()) - 1;
  for (int axis = 0; axis < argument.rank(); ++axis) {
    // An axis of size 0 counts as one step: planning multiplies its stride all the same.
    const int64_t steps = std::max<int64_t>(argument.size_from_end(axis) - 1, 1);
    int64_t reach = 0;
    if (__builtin_mul_overflow(steps, argument.stride_from_end(axis), &reach)) return false;
    if (reach > room || reach < -room) return false;
    room -= std::abs(reach);
  }
  return true;
}

// "a", "a or b", "a, b or c", naming each type once.
std::string list_of(std::initializer_list<ElementType> types) {
  std::string text;
  for (const ElementType& type : types) {
    if (std::find(types.begin(), &type, type) != &type) continue;
    if (!text.empty()) text += &type + 1 == types.end() ? " or " : ", ";
    text += name_of(type);
  }
  return text;
}

}  // namespace

std::ostream& operator<<(std::ostream& text, DeviceId device) {
  return device.is_gpu ? text << "cuda:" << device.index : text << "cpu";
}

bool within_extent(const Shape& sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) {
    if (size != 0 && __builtin_mul_overflow(count, size, &count)) return false;
  }
  return count <= kMaxExtent;
}

void check_view(const Argument& argument) {
  check_codes(argument);
  const Shape shape = argument.shape();
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", shape,
         "; expected no negative size");
  }
  if (!within_extent(shape)) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", shape,
         "; expected at most 2^58 elements");
  }
  if (!span_within_extent(argument)) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", shape, " and strides ",
         argument.strides(), "; expected it to span at most 2^58 bytes");
  }
  const auto element_bytes = static_cast<uintptr_t>(size_of(argument.type()));
  if ((argument.address() & (element_bytes - 1)) != 0) {
    fail(Fault::invalid_argument, argument.name(), " starts ",
         argument.address() & (element_bytes - 1), " past a multiple of ", element_bytes,
         " bytes; expected an aligned address for ", name_of(argument.type()));
  }
}

void require_present(const Argument& argument) {
  if (argument.present()) return;
  fail(Fault::invalid_argument, argument.name(), " is absent (its dtype is 0); expected a tensor");
}

void require_rank(const Argument& argument, int lowest, const char* axes) {
  if (!argument.present() || argument.rank() >= lowest) return;
  fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(),
       "; expected at least ", lowest, " axes, as in ", axes);
}

void require_type(const Argument& argument, std::initializer_list<ElementType> allowed) {
  if (!argument.present() || std::ranges::find(allowed, argument.type()) != allowed.end()) return;
  fail(Fault::invalid_type, argument.name(), " has type ", name_of(argument.type()), "; expected ",
       list_of(allowed));
}

void require_floating(const Argument& argument) {
  using enum ElementType;
  require_type(argument, {float32, float16, bfloat16, float64});
}

void require_type_of(const Argument& argument, const Argument& model) {
  if (!argument.present() || argument.type() == model.type()) return;
  fail(Fault::invalid_type, argument.name(), " has type ", name_of(argument.type()), " and ",
       model.name(), " has ", name_of(model.type()), "; they must have the same type");
}

void require_device_of(const Argument& argument, const Argument& model) {
  if (!argument.present() || argument.device() == model.device()) return;
  fail(Fault::invalid_argument, model.name(), " is on ", model.device(), " and ", argument.name(),
       " is on ", argument.device(), "; all tensors must be on the same device");
}

void require_shape(const Argument& argument, const Shape& expected) {
  if (!argument.present() || argument.shape() == expected) return;
  fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), "; expected ",
       expected);
}

void require_broadcasts_to(const Argument& argument, const Shape& full) {
  if (!argument.present()) return;
  for (int axis = 0; axis < argument.rank(); ++axis) {
    const int64_t size = argument.size_from_end(axis);
    if (size == 1 || size == full.from_end(axis)) continue;
    fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(),
         "; expected a shape that broadcasts to ", full);
  }
}

void require_gradient_of(const Argument& gradient, const Argument& tensor) {
  if (!gradient.present()) return;
  if (!tensor.present()) {
    fail(Fault::invalid_argument, gradient.name(), " is asked for, but ", tensor.name(),
         " is absent; expected both or neither");
  }
  require_type_of(gradient, tensor);
  require_shape(gradient, tensor.shape());
}

int64_t common_size(const Argument& a, const Argument& b, int axis, const char* what,
                    const char* condition) {
  if (a.size_from_end(axis) == b.size_from_end(axis)) return a.size_from_end(axis);
  fail(Fault::invalid_argument, a.name(), " has ", a.size_from_end(axis), " ", what, " and ",
       b.name(), " has ", b.size_from_end(axis), "; ", condition, "they must have the same number");
}

void require_grouped_heads(const Argument& by_query, const Argument& by_key) {
  const int64_t query_heads = by_query.size_from_end(2);
  const int64_t key_heads = by_key.size_from_end(2);
  if (query_heads == 0 || (key_heads > 0 && query_heads % key_heads == 0)) return;
  fail(Fault::invalid_argument, by_query.name(), " has ", query_heads, " heads and ", by_key.name(),
       " has ", key_heads, "; the query heads must be a multiple of the key heads");
}

void require_inner_sizes(int64_t columns_of_a, int64_t rows_of_b) {
  if (columns_of_a == rows_of_b) return;
  fail(Fault::invalid_argument, "a has ", columns_of_a, " columns and b has ", rows_of_b,
       " rows; they must have the same number");
}

}  // namespace attentile
