// Errors, tensor views and the context. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "attentile/attentile.h"

namespace attentile {
inline namespace v1 {

// ---- Errors ------------------------------------------------------------------------------------

// What every function here throws.
class Error : public std::runtime_error {
 public:
  Error(attentile_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  attentile_status status() const noexcept { return status_; }

 private:
  attentile_status status_;
};

namespace detail {

inline void check(attentile_status status) {
  if (status != ATTENTILE_OK) throw Error(status, attentile_last_error());
}

// Calls a C function that gives its answer through its last parameter.
template <typename Answer, typename Function, typename... Arguments>
Answer ask(Function function, const Arguments&... arguments) {
  Answer answer{};
  check(function(&arguments..., &answer));
  return answer;
}

}  // namespace detail

inline std::string version() { return attentile_version(); }

// Lines of "name: value" on how the library was built and what it finds on this machine.
inline std::string info() { return detail::ask<const char*>(attentile_info); }

// ---- Tensors -----------------------------------------------------------------------------------

enum class DType : int32_t {
  float32 = ATTENTILE_FLOAT32,
  float16 = ATTENTILE_FLOAT16,
  bfloat16 = ATTENTILE_BFLOAT16,
  float64 = ATTENTILE_FLOAT64,
  boolean = ATTENTILE_BOOL,
  int32 = ATTENTILE_INT32,
  int64 = ATTENTILE_INT64,
  float8_e4m3fn = ATTENTILE_FLOAT8_E4M3FN,
};

// The DType of a C++ type. C++20 has no 16-bit floats, so name yours once:
//   template <> struct attentile::DTypeOf<__half> { static constexpr DType value = DType::float16;
//   };
template <typename T>
struct DTypeOf {};
template <>
struct DTypeOf<float> : std::integral_constant<DType, DType::float32> {};
template <>
struct DTypeOf<double> : std::integral_constant<DType, DType::float64> {};
template <>
struct DTypeOf<bool> : std::integral_constant<DType, DType::boolean> {};
template <>
struct DTypeOf<int32_t> : std::integral_constant<DType, DType::int32> {};
template <>
struct DTypeOf<int64_t> : std::integral_constant<DType, DType::int64> {};

template <typename T>
concept TensorElement = requires {
  DTypeOf<std::remove_const_t<T>>::value;
};

class Device {
 public:
  static constexpr Device cpu() { return {ATTENTILE_CPU, 0}; }
  static constexpr Device cuda(int index) { return {ATTENTILE_CUDA, index}; }

  constexpr attentile_device_type type() const { return type_; }
  constexpr int index() const { return index_; }

 private:
  constexpr Device(attentile_device_type type, int index) : type_(type), index_(index) {}

  attentile_device_type type_;
  int index_;
};

// A shape, or strides in elements: {2, 8, 128, 64}, or any contiguous range of int64_t.
class Axes {
 public:
  Axes(std::initializer_list<int64_t> values) : Axes(std::span(values.begin(), values.size())) {}

  template <std::convertible_to<std::span<const int64_t>> Values>
  Axes(const Values& values) {
    const std::span<const int64_t> given = values;
    if (given.size() > values_.size()) {
      throw Error(ATTENTILE_INVALID_ARGUMENT, "a tensor has " + std::to_string(given.size()) +
                                                  " axes; expected at most " +
                                                  std::to_string(values_.size()));
    }
    std::copy(given.begin(), given.end(), values_.begin());
    count_ = given.size();
  }

  std::span<const int64_t> values() const { return {values_.data(), count_}; }

 private:
  std::array<int64_t, ATTENTILE_MAX_RANK> values_{};
  size_t count_ = 0;
};

// A view of the caller's memory, which must outlive every call that uses it. Without strides it is
// contiguous, with the last axis innermost. Use it as TensorView or MutableTensorView.
template <typename Void>
class BasicTensorView {
 public:
  BasicTensorView(Void* data, DType dtype, const Axes& shape, const Axes& strides,
                  Device device = Device::cpu()) {
    if (strides.values().size() != shape.values().size()) {
      throw Error(ATTENTILE_INVALID_ARGUMENT,
                  "a tensor has " + std::to_string(shape.values().size()) + " axes and " +
                      std::to_string(strides.values().size()) + " strides; expected one for each");
    }
    view_.data = const_cast<void*>(static_cast<const void*>(data));
    view_.dtype = static_cast<int32_t>(dtype);
    view_.device_type = device.type();
    view_.device_index = device.index();
    view_.rank = static_cast<int32_t>(shape.values().size());
    std::ranges::copy(shape.values(), view_.shape);
    std::ranges::copy(strides.values(), view_.strides);
  }

  BasicTensorView(Void* data, DType dtype, const Axes& shape, Device device = Device::cpu())
      : BasicTensorView(data, dtype, shape, shape, device) {
    uint64_t stride = 1;  // unsigned, as an absurd shape is only refused when a call is made
    for (int axis = view_.rank - 1; axis >= 0; --axis) {
      view_.strides[axis] = static_cast<int64_t>(stride);
      stride *= static_cast<uint64_t>(view_.shape[axis]);
    }
  }

  template <TensorElement T>
  requires std::convertible_to<T*, Void*> BasicTensorView(T* data, const Axes& shape,
                                                          const Axes& strides,
                                                          Device device = Device::cpu())
      : BasicTensorView(data, DTypeOf<std::remove_const_t<T>>::value, shape, strides, device) {}

  template <TensorElement T>
  requires std::convertible_to<T*, Void*> BasicTensorView(T* data, const Axes& shape,
                                                          Device device = Device::cpu())
      : BasicTensorView(data, DTypeOf<std::remove_const_t<T>>::value, shape, device) {}

  // A mutable view converts to a read-only one, and not the other way.
  template <std::same_as<void> Mutable>
  requires std::is_const_v<Void> BasicTensorView(const BasicTensorView<Mutable>& other)
      : view_(other.c_tensor()) {}

  // The same memory with two axes swapped: transposed(1, 2) reads [B,L,H,D] as [B,H,L,D].
  [[nodiscard]] BasicTensorView transposed(int first, int second) const {
    if (std::min(first, second) < 0 || std::max(first, second) >= view_.rank) {
      throw Error(ATTENTILE_INVALID_ARGUMENT,
                  "transposed: the axes are " + std::to_string(first) + " and " +
                      std::to_string(second) + "; expected 0 to " + std::to_string(view_.rank - 1));
    }
    BasicTensorView result = *this;
    std::swap(result.view_.shape[first], result.view_.shape[second]);
    std::swap(result.view_.strides[first], result.view_.strides[second]);
    return result;
  }

  const attentile_tensor& c_tensor() const { return view_; }

 private:
  attentile_tensor view_{};
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

// ---- Where a call runs -------------------------------------------------------------------------

struct Context {
  std::span<std::byte> workspace{};  // on the tensors' device; optional on the CPU
  void* stream = nullptr;            // cudaStream_t
  int64_t threads = 0;               // at most this many CPU workers; 0: one for each core
  attentile_parallel_for parallel_for = nullptr;  // null: the library's own threads
  void* pool = nullptr;                           // passed to parallel_for
};

namespace detail {

inline attentile_context to_c(const Context& context) {
  attentile_context result{};
  result.size = sizeof(result);
  result.workspace = context.workspace.data();
  result.workspace_bytes = context.workspace.size();
  result.stream = context.stream;
  result.parallel_for = context.parallel_for;
  result.pool = context.pool;
  result.threads = context.threads;
  return result;
}

template <typename Void>
attentile_tensor to_c(const std::optional<BasicTensorView<Void>>& view) {
  return view ? view->c_tensor() : attentile_tensor{};
}

// The gradients of an operation with one result and two inputs.
template <typename Gradients>
Gradients to_c(const TensorView& out, const std::optional<MutableTensorView>& first,
               const std::optional<MutableTensorView>& second) {
  return {sizeof(Gradients), out.c_tensor(), to_c(first), to_c(second)};
}

template <typename T>
void store(const std::optional<T>& given, T& value, int32_t& has_value) {
  value = given.value_or(T{});
  has_value = given ? 1 : 0;
}

}  // namespace detail

}  // namespace v1
}  // namespace attentile
