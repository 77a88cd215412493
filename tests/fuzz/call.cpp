#include "call.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>

namespace attentile::fuzz {
namespace {

constexpr std::array kBuilders = {build_attention,
                                  build_varlen,
                                  build_sparse_attention,
                                  build_cache,
                                  build_merge,
                                  build_linear_attention,
                                  build_delta_rule,
                                  build_delta_rule_with_states,
                                  build_scores,
                                  build_triangular_matmul,
                                  build_batched_matmul,
                                  build_csr_convert,
                                  build_csr_bmm,
                                  build_sparse_scores,
                                  build_sparse_select,
                                  build_vnm};

// The library takes a larger `size` for one that was never set. Up to this it would read that far.
constexpr uint64_t kLargestStruct = 1 << 14;

void* address(uint64_t number) { return std::bit_cast<void*>(number); }

}  // namespace

int64_t Call::operations() { return kBuilders.size(); }

Call::Call(int64_t operation, Kind kind, std::span<const uint8_t> bytes)
    : choose(bytes), kind_(kind) {
  type =
      choose.one_of({ATTENTILE_FLOAT32, ATTENTILE_BFLOAT16, ATTENTILE_FLOAT16, ATTENTILE_FLOAT64});
  wide = type == ATTENTILE_FLOAT64 ? type : ATTENTILE_FLOAT32;
  if (kind == Kind::planned && choose.below(4) > 0) {
    device_type_ = ATTENTILE_CUDA;
    device_index_ = static_cast<int32_t>(choose.below(256));
  }
  kBuilders.at(operation)(*this);
}

int64_t Call::size(int64_t least) {
  if (kind_ == Kind::runnable)
    return std::max(least, choose.one_of<int64_t>({3, 1, 2, 5, 8, 17, 0}));
  if (choose.below(4) == 3) return std::max(least, choose.near_power_of_two());
  return std::max(least, choose.flag() ? choose.below(600) : int64_t{1} << choose.below(10));
}

Sizes Call::batch() {
  Sizes sizes(choose.below(kind_ == Kind::planned && choose.seldom() ? 6 : 3));
  for (int64_t& each : sizes)
    each = kind_ == Kind::runnable ? (choose.below(7) + 3) % 7 % 4 : size();
  return sizes;
}

Sizes Call::broadcast(Sizes shape, size_t kept) {
  if (!choose.flag()) return shape;
  for (size_t axis = 0; axis + kept < shape.size(); ++axis) {
    if (choose.flag()) shape[axis] = 1;
  }
  return shape;
}

void Call::set(attentile_tensor& field, const Sizes& shape, int32_t dtype) {
  field = {};
  field.dtype = dtype;
  field.device_type = device_type_;
  field.device_index = device_index_;
  field.rank = std::min(static_cast<int32_t>(shape.size()), ATTENTILE_MAX_RANK);
  std::copy_n(shape.begin(), field.rank, field.shape);
  expose(field);
  lay_out(field);
  const bool is_index = dtype == ATTENTILE_INT32 || dtype == ATTENTILE_INT64;
  fill(field, [&](int64_t index) {
    const auto number = static_cast<double>((index + std::ssize(tensors_)) * 2654435761 % 61);
    return is_index ? 0 : number / 32;
  });
}

void Call::lay_out(attentile_tensor& tensor) {
  std::array<int, ATTENTILE_MAX_RANK> innermost_first{};
  const auto axes = std::span(innermost_first).first(tensor.rank);
  std::iota(axes.rbegin(), axes.rend(), 0);
  const int64_t layout = choose.below(16);
  if (layout == 15) std::ranges::reverse(axes);
  if (layout >= 12 && tensor.rank >= 3) std::swap(axes[1], axes[2]);
  const int64_t gap = layout == 11 && tensor.rank > 0 ? 1 : 0;
  const bool reversed = layout == 10;

  int64_t span = 1;
  for (const int axis : axes) {
    tensor.strides[axis] = reversed ? times(span, -1) : span;
    span = plus(times(span, std::max<int64_t>(tensor.shape[axis], 1)), gap);
  }
  const int64_t bytes = test::element_bytes(tensor.dtype);
  if (kind_ == Kind::planned) {
    tensor.data = address((uint64_t{tensors_.size()} << 58) + gap * bytes);
    return;
  }
  // No larger than it has to be, so that AddressSanitizer sees a step past either end.
  std::byte* first = memory_.emplace_back(span * bytes).data();
  tensor.data = first + (reversed ? span - 1 : gap) * bytes;
}

void Call::maybe(attentile_tensor& field, const Sizes& shape, int32_t dtype) {
  if (choose.below(3) == 2) set(field, shape, dtype);
}

void Call::set_like(attentile_tensor& field, const attentile_tensor& model) {
  if (model.dtype != ATTENTILE_ABSENT) set(field, shape_of(model), model.dtype);
}

void Call::maybe_like(attentile_tensor& field, const attentile_tensor& model) {
  if (choose.below(4) < 3) set_like(field, model);
}

void Call::fill(const attentile_tensor& tensor, const std::function<double(int64_t)>& value) const {
  if (kind_ == Kind::planned || tensor.dtype == ATTENTILE_ABSENT) return;
  test::fill(tensor, [&, index = int64_t{0}]() mutable { return value(index++); });
}

void Call::set_destination(int64_t*& field) {
  destination_field_ = &field;
  if (choose.flag()) field = &destination_;
}

void Call::damage() {
  if (choose.below(3) < 2) return damage_tensor(*tensors_[choose.below(std::ssize(tensors_))]);
  std::vector<std::byte>& bytes = structs_[choose.below(std::ssize(structs_))];
  if (choose.below(32) == 31) {
    null_struct_ = bytes.data();
  } else {
    damage_word(bytes);
  }
}

void Call::damage_tensor(attentile_tensor& tensor) {
  const int64_t axis = choose.below(std::clamp(tensor.rank, 1, ATTENTILE_MAX_RANK));
  const int64_t value = choose.any_integer();
  const attentile_tensor& other = *tensors_[choose.below(std::ssize(tensors_))];
  switch (choose.below(12)) {
    case 0:
      tensor.shape[axis] = value;
      break;
    case 1:
      tensor.data = address(value);
      break;
    case 2:
      tensor.data = address(plus(std::bit_cast<int64_t>(other.data), value));
      break;
    case 3:
      tensor.rank = static_cast<int32_t>(value);
      break;
    case 4:
      tensor.dtype = static_cast<int32_t>(value);
      break;
    case 5:
      tensor.device_type = static_cast<int32_t>(value);
      break;
    case 6:
      tensor.device_index = static_cast<int32_t>(value);
      break;
    case 7:
      tensor = other;
      break;
    case 8:
      std::ranges::fill(tensor.strides, 0);
      break;
    default:
      tensor.strides[axis] = value;
  }
}

std::vector<Described> Call::describe_results() const {
  std::vector<Described> all;
  for (const auto& describe : describers_) {
    for (attentile_tensor* tensor : tensors_) all.push_back(describe(*tensor));
  }
  return all;
}

void Call::damage_word(std::vector<std::byte>& bytes) {
  using Limits = std::numeric_limits<double>;
  // Most options are at the end.
  const int64_t words = std::ssize(bytes) / 8;
  const int64_t from_end = choose.below(choose.flag() ? words : std::min<int64_t>(words, 12));
  const int64_t word = choose.seldom() ? 0 : words - 1 - from_end;
  auto value = static_cast<uint64_t>(choose.any_integer());
  if (word == 0) {
    if (value <= kLargestStruct) value = choose.below(words + 1) * 8;
  } else if (choose.below(3) == 2) {
    value = std::bit_cast<uint64_t>(choose.one_of(
        {Limits::quiet_NaN(), Limits::infinity(), Limits::max(), Limits::lowest(), 1e-300, 1.0}));
  }
  std::byte* place = &bytes[word * 8];
  if (place != static_cast<void*>(destination_field_)) std::memcpy(place, &value, sizeof value);
}

}  // namespace attentile::fuzz
