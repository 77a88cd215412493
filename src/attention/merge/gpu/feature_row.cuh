// Eight features at a time, of a row with any floating-point type, stride and alignment.
#pragma once

#include <cstdint>

#include "base/cuda/tile/numbers.cuh"
#include "base/layout.hpp"

namespace attentile::cuda {

struct Octet {
  static constexpr int kSize = 8;
  float values[kSize];
};

class FeatureRow {
 public:
  ATTENTILE_DEVICE FeatureRow(const Layout& layout, void* data, int64_t offset, int64_t features)
      : numbers_{static_cast<char*>(data) + offset * size_of(layout.type),
                 {},
                 layout.column,
                 layout.type},
        features_(features) {}

  // Features past the last are zeros.
  ATTENTILE_DEVICE Octet read(int64_t first) const {
    if (in_vectors(first)) {
      if (numbers_.type == ElementType::float32) return read_vectors<float>(first);
      if (numbers_.type == ElementType::float16) return read_vectors<Float16>(first);
      return read_vectors<BFloat16>(first);
    }
    Octet octet;
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      const bool inside = first + i < features_;
      octet.values[i] = inside ? read_number(numbers_, (first + i) * numbers_.column) : 0;
    }
    return octet;
  }

  ATTENTILE_DEVICE void write(int64_t first, const Octet& octet) const {
    if (in_vectors(first)) {
      if (numbers_.type == ElementType::float32) return write_vectors<float>(first, octet);
      if (numbers_.type == ElementType::float16) return write_vectors<Float16>(first, octet);
      return write_vectors<BFloat16>(first, octet);
    }
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      if (first + i >= features_) break;
      write_number(numbers_, (first + i) * numbers_.column, octet.values[i]);
    }
  }

 private:
  ATTENTILE_DEVICE bool in_vectors(int64_t first) const {
    return numbers_.column == 1 && first + Octet::kSize <= features_ &&
           reinterpret_cast<uintptr_t>(numbers_.data) % 16 == 0;
  }

  template <typename Element>
  ATTENTILE_DEVICE Vector<Element>* vectors_at(int64_t first) const {
    return reinterpret_cast<Vector<Element>*>(static_cast<Element*>(numbers_.data) + first);
  }

  template <typename Element>
  ATTENTILE_DEVICE Octet read_vectors(int64_t first) const {
    constexpr int kWidth = Vector<Element>::kWidth;
    Octet octet;
#pragma unroll
    for (int at = 0; at < Octet::kSize; at += kWidth) {
      const Vector<Element> vector = *vectors_at<Element>(first + at);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        octet.values[at + i] = static_cast<float>(vector.elements[i]);
      }
    }
    return octet;
  }

  template <typename Element>
  ATTENTILE_DEVICE void write_vectors(int64_t first, const Octet& octet) const {
    constexpr int kWidth = Vector<Element>::kWidth;
#pragma unroll
    for (int at = 0; at < Octet::kSize; at += kWidth) {
      Vector<Element> vector;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) vector.elements[i] = Element(octet.values[at + i]);
      *vectors_at<Element>(first + at) = vector;
    }
  }

  Numbers numbers_;
  int64_t features_;
};

}  // namespace attentile::cuda
