// Single numbers of a tensor whose floating-point type is known only at run time.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/strided.hpp"

namespace attentile::cuda {

// Calls run<Element>().
template <typename Run>
ATTENTILE_DEVICE auto with_number_type(ElementType type, Run run) {
  if (type == ElementType::float32) return run.template operator()<float>();
  if (type == ElementType::float16) return run.template operator()<Float16>();
  return run.template operator()<BFloat16>();
}

ATTENTILE_DEVICE float read_number(const Numbers& numbers, int64_t offset) {
  if (numbers.type == ElementType::float32) return static_cast<const float*>(numbers.data)[offset];
  if (numbers.type == ElementType::float16)
    return static_cast<const Float16*>(numbers.data)[offset];
  return static_cast<const BFloat16*>(numbers.data)[offset];
}

ATTENTILE_DEVICE void write_number(const Numbers& numbers, int64_t offset, float value) {
  if (numbers.type == ElementType::float32) {
    static_cast<float*>(numbers.data)[offset] = value;
  } else if (numbers.type == ElementType::float16) {
    static_cast<Float16*>(numbers.data)[offset] = value;
  } else {
    static_cast<BFloat16*>(numbers.data)[offset] = value;
  }
}

// Sixteen bytes, moved by one instruction.
template <typename Element>
struct alignas(16) Vector {
  static constexpr int kWidth = 16 / sizeof(Element);
  Element elements[kWidth];
};

}  // namespace attentile::cuda
