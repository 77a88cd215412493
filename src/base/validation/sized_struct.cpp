#include "base/validation/sized_struct.hpp"

#include <algorithm>

#include "attentile/attentile.h"
#include "base/failure.hpp"

namespace attentile {
namespace {

// Larger than any struct will grow. A size that was never set most likely exceeds it, and is then
// refused before anything past the struct's end is read.
constexpr size_t kMostBytes = 1 << 14;

bool is_possible_size(size_t size, const StructFormat& format) {
  if (size < format.least_bytes || size > kMostBytes || size % alignof(size_t) != 0) return false;
  const auto cuts_a_tensor = [&](size_t begin, size_t end) {
    return size > begin && size < end && (size - begin) % sizeof(attentile_tensor) != 0;
  };
  return !cuts_a_tensor(format.tensors_begin, format.tensors_end) &&
         !cuts_a_tensor(format.later_tensors_begin, format.later_tensors_end);
}

}  // namespace

size_t check_sized_struct(const void* given, size_t known_bytes, const StructFormat& format) {
  if (given == nullptr) {
    fail(Fault::invalid_argument, format.name, " is null; expected a pointer to a struct");
  }
  const size_t size = *static_cast<const size_t*>(given);
  if (!is_possible_size(size, format)) {
    fail(Fault::invalid_argument, format.name, "->size is ", size,
         "; expected the struct's sizeof, which is ", known_bytes, " in this release");
  }
  const auto* bytes = static_cast<const unsigned char*>(given);
  for (size_t offset = known_bytes; offset < size; ++offset) {
    if (bytes[offset] == 0) continue;
    fail(Fault::unsupported, format.name, " sets a field at byte ", offset,
         ", and this release knows only the first ", known_bytes,
         " bytes; the call needs a newer library");
  }
  return std::min(size, known_bytes);
}

}  // namespace attentile
