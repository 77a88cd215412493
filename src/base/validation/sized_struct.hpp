// Reads the C structs that start with their own size, whichever release the caller was built with.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <type_traits>

namespace attentile {

// What a caller's `size` may be.
struct StructFormat {
  const char* name;      // of the parameter
  size_t least_bytes;    // up to the end of the last field that every call needs
  size_t tensors_begin;  // the offsets between which tensors lie, as none may be cut in two
  size_t tensors_end;
  size_t later_tensors_begin = 0;  // likewise for those that were appended to the struct
  size_t later_tensors_end = 0;
};

// Checks the pointer and the size, and that the caller set no field past `known_bytes`. Returns
// how many bytes both sides know.
size_t check_sized_struct(const void* given, size_t known_bytes, const StructFormat& format);

// A copy of the caller's struct, in which the fields that it lacks are zero.
template <typename Struct>
Struct read_sized_struct(const Struct* given, const StructFormat& format) {
  static_assert(std::is_trivial_v<Struct> && offsetof(Struct, size) == 0);
  const size_t shared_bytes = check_sized_struct(given, sizeof(Struct), format);
  Struct copy;
  std::memcpy(&copy, given, shared_bytes);
  std::memset(reinterpret_cast<std::byte*>(&copy) + shared_bytes, 0, sizeof(Struct) - shared_bytes);
  return copy;
}

// A struct that only the backward pass is given. That pass may still be given a null pointer.
template <typename Struct>
using IfBackward = std::optional<const Struct*>;

// In a forward pass, every field is zero.
template <typename Struct>
Struct read_sized_struct(IfBackward<Struct> given, const StructFormat& format) {
  return given ? read_sized_struct(*given, format) : Struct{};
}

}  // namespace attentile
