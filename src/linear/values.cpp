// Checks the values of linear attention's lengths and decays.
#include <cstring>

#include "base/cpu/simd/run.hpp"
#include "base/failure.hpp"
#include "linear/validate.hpp"

namespace attentile {
namespace {

// Calls visit(element) for each element along the last `axes` axes, broadcast ones only once.
template <typename Element, typename Visit>
void for_each_element(const Argument& tensor, const std::byte* first, int axes,
                      const Visit& visit) {
  if (axes == 0) {
    Element element;
    std::memcpy(&element, first, sizeof element);
    return visit(element);
  }
  const int64_t step = tensor.stride_from_end(axes - 1) * static_cast<int64_t>(sizeof(Element));
  const int64_t size = step == 0 ? 1 : tensor.size_from_end(axes - 1);
  for (int64_t index = 0; index < size; ++index) {
    for_each_element<Element>(tensor, first + index * step, axes - 1, visit);
  }
}

void check_key_lengths(const Argument& key_lengths, const std::byte* first, int64_t keys) {
  const auto check = [&](int64_t length) {
    if (length >= 0 && length <= keys) return;
    fail(Fault::invalid_argument, "key_lengths holds ", length, "; expected 0 to ", keys);
  };
  if (key_lengths.type() == ElementType::int32) {
    for_each_element<int32_t>(key_lengths, first, key_lengths.rank(), check);
  } else {
    for_each_element<int64_t>(key_lengths, first, key_lengths.rank(), check);
  }
}

// In every floating-point type, the positive numbers are the bit patterns from 1 to infinity's.
void check_log_decay(const Argument& log_decay, const std::byte* first) {
  cpu::baseline::with_bits(log_decay.type(), [&]<typename Bits>(Bits infinity) {
    for_each_element<Bits>(log_decay, first, log_decay.rank(), [&](Bits bits) {
      if (bits == 0 || bits > infinity) return;
      fail(Fault::invalid_argument, "log_decay holds a positive number; expected at most 0");
    });
  });
}

}  // namespace

void ValidatedLinear::check_values(const OnHost& on_host) const {
  if (key_lengths_.present() && !key_lengths_.empty()) {
    check_key_lengths(key_lengths_, on_host(key_lengths_), problem_.keys);
  }
  if (log_decay_.present() && !log_decay_.empty()) check_log_decay(log_decay_, on_host(log_decay_));
}

}  // namespace attentile
