#include "support/array.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/float8.hpp"

namespace attentile::test {
namespace {

// A 16-bit binary floating-point format.
struct ShortFloat {
  int fraction_bits;

  int top_exponent() const { return (1 << (15 - fraction_bits)) - 1; }
  int bias() const { return top_exponent() / 2; }

  double decode(uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    const double sign = bits >= 0x8000 ? -1 : 1;
    if (exponent == top_exponent()) return fraction == 0 ? sign * INFINITY : NAN;
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    return sign * std::ldexp(significand, std::max(exponent, 1) - bias() - fraction_bits);
  }

  uint16_t encode(double value) const {
    const int infinity = top_exponent() << fraction_bits;
    if (std::isnan(value)) return static_cast<uint16_t>(infinity + 1);
    int magnitude = infinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - bias());
      const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      // The leading bit of `steps`, and any carry from rounding, add to the exponent field.
      magnitude = ((exponent + bias() - 1) << fraction_bits) + static_cast<int>(steps);
    }
    return static_cast<uint16_t>(std::min(magnitude, infinity) + (value < 0 ? 0x8000 : 0));
  }
};

ShortFloat format_of(int32_t dtype) { return {dtype == ATTENTILE_FLOAT16 ? 10 : 7}; }

template <typename T>
T load(const std::byte* address) {
  T value{};
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void store(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

double load_as_double(const std::byte* address, int32_t dtype) {
  switch (dtype) {
    case ATTENTILE_FLOAT32:
      return load<float>(address);
    case ATTENTILE_FLOAT64:
      return load<double>(address);
    case ATTENTILE_BOOL:
      return load<uint8_t>(address);
    case ATTENTILE_INT32:
      return load<int32_t>(address);
    case ATTENTILE_INT64:
      return static_cast<double>(load<int64_t>(address));
    default:
      return format_of(dtype).decode(load<uint16_t>(address));
  }
}

void store_double(std::byte* address, int32_t dtype, double value) {
  switch (dtype) {
    case ATTENTILE_FLOAT32:
      return store(address, static_cast<float>(value));
    case ATTENTILE_FLOAT64:
      return store(address, value);
    case ATTENTILE_BOOL:
      return store(address, static_cast<uint8_t>(value));
    case ATTENTILE_FLOAT8_E4M3FN:
      return store(address, to_float8(static_cast<float>(value)));
    case ATTENTILE_INT32:
      return store(address, static_cast<int32_t>(value));
    case ATTENTILE_INT64:
      return store(address, static_cast<int64_t>(value));
    default:
      return store(address, format_of(dtype).encode(value));
  }
}

int64_t count_of(const Sizes& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

}  // namespace

Sizes join(Sizes first, const Sizes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Sizes shape_of(const attentile_tensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.rank};
}

int64_t element_bytes(int32_t dtype) {
  constexpr int64_t kBytes[] = {0, 4, 2, 2, 8, 1, 4, 8, 1};
  return kBytes[dtype];
}

void for_each_index(const Sizes& shape, const std::function<void(const Sizes&)>& visit) {
  Sizes index(shape.size());
  for (int64_t left = count_of(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

void for_each_element(const attentile_tensor& tensor,
                      const std::function<void(std::byte*)>& visit) {
  if (tensor.dtype == ATTENTILE_ABSENT) return;
  for_each_index(shape_of(tensor), [&](const Sizes& index) {
    const int64_t offset =
        std::inner_product(index.begin(), index.end(), tensor.strides, int64_t{0});
    visit(static_cast<std::byte*>(tensor.data) + offset * element_bytes(tensor.dtype));
  });
}

void fill(const attentile_tensor& tensor, const std::function<double()>& next) {
  for_each_element(tensor,
                   [&](std::byte* address) { store_double(address, tensor.dtype, next()); });
}

Array::Array(const Sizes& sizes) : shape(sizes), values(count_of(sizes)) {}

Array::Array(const attentile_tensor& tensor) : shape(shape_of(tensor)) {
  for_each_element(
      tensor, [&](std::byte* address) { values.push_back(load_as_double(address, tensor.dtype)); });
}

size_t Array::offset(std::span<const int64_t> index) const {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    position = position * shape[axis] + index[index.size() - shape.size() + axis];
  }
  return position;
}

double relative_error(const Array& actual, const Array& expected) {
  if (actual.values.size() != expected.values.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double want = expected.values[i];
    const double difference = actual.values[i] == want ? 0 : actual.values[i] - want;
    error += difference * difference;
    if (std::isfinite(want)) norm += want * want;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace attentile::test
