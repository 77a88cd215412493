// Element types, numbered as in the C ABI.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

enum class ElementType : int32_t {
  absent,
  float32,
  float16,
  bfloat16,
  float64,
  boolean,
  int32,
  int64,
  float8  // e4m3fn, and only in a cache
};

ATTENTILE_HOST_DEVICE constexpr int64_t size_of(ElementType type) {
  switch (type) {
    case ElementType::absent:
      return 0;
    case ElementType::boolean:
    case ElementType::float8:
      return 1;
    case ElementType::float16:
    case ElementType::bfloat16:
      return 2;
    case ElementType::float32:
    case ElementType::int32:
      return 4;
    case ElementType::float64:
    case ElementType::int64:
      return 8;
  }
  return 0;
}

// The type that sums are kept in, and that statistics such as the LSE are returned in.
ATTENTILE_HOST_DEVICE constexpr ElementType wide_type(ElementType type) {
  return type == ElementType::float64 ? type : ElementType::float32;
}

constexpr const char* name_of(ElementType type) {
  constexpr const char* kNames[] = {"absent", "float32", "float16", "bfloat16",     "float64",
                                    "bool",   "int32",   "int64",   "float8_e4m3fn"};
  return kNames[static_cast<int>(type)];
}

}  // namespace attentile
