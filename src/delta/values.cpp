// Checks the values of offsets, indices, lengths and gates.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/cpu/simd/run.hpp"
#include "base/failure.hpp"
#include "delta/checks.hpp"
#include "delta/sequences.hpp"
#include "delta/validate.hpp"

namespace attentile {
namespace delta {
namespace {

using cpu::baseline::Run;

// Calls visit(run, count) for runs that cover the tensor, and its broadcast elements only once.
class RunsInMemoryOrder {
 public:
  explicit RunsInMemoryOrder(const Argument& tensor) : type_(tensor.type()) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      const Axis added{tensor.size_from_end(axis), tensor.stride_from_end(axis)};
      if (added.stride == 0) continue;
      int place = count_++;
      for (; place > 0 && std::abs(axes_[place - 1].stride) > std::abs(added.stride); --place) {
        axes_[place] = axes_[place - 1];
      }
      axes_[place] = added;
    }
  }

  void for_each(const std::byte* first, const auto& visit) const {
    walk(const_cast<std::byte*>(first), count_ - 1, visit);
  }

 private:
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
  };

  void walk(std::byte* first, int axis, const auto& visit) const {
    if (axis <= 0) return visit(Run{first, type_, axes_[0].stride}, axes_[0].size);
    const Run steps{first, type_, axes_[axis].stride};
    for (int64_t index = 0; index < axes_[axis].size; ++index) {
      walk(steps.from(index).data, axis - 1, visit);
    }
  }

  ElementType type_;
  int count_ = 0;
  Axis axes_[ATTENTILE_MAX_RANK];
};

// The first element for which `is_bad` holds, or else `count`. A decay for each feature is as large
// as k, so the usual case is a loop that the compiler vectorises.
template <typename Bits>
int64_t find_bad(Run run, int64_t count, const auto& is_bad) {
  const auto at = [&](int64_t offset) {
    Bits bits;
    std::memcpy(&bits, run.data + offset * static_cast<int64_t>(sizeof bits), sizeof bits);
    return bits;
  };
  constexpr int64_t kBlock = 32;
  int64_t index = 0;
  for (; run.stride == 1 && index + kBlock <= count; index += kBlock) {
    Bits found = 0;
    for (int64_t lane = 0; lane < kBlock; ++lane) found |= is_bad(at(index + lane)) ? 1 : 0;
    if (found != 0) break;
  }
  while (index < count && !is_bad(at(index * run.stride))) ++index;
  return index;
}

// `is_bad` takes the bits of a number, and those of its type's infinity.
void check_gate(const Argument& gate, const OnHost& on_host, const char* expected,
                const auto& is_bad) {
  using namespace cpu::baseline;
  if (!gate.present() || gate.empty()) return;
  with_bits(gate.type(), [&]<typename Bits>(Bits infinity) {
    RunsInMemoryOrder(gate).for_each(on_host(gate), [&](Run run, int64_t count) {
      const int64_t bad =
          find_bad<Bits>(run, count, [&](Bits bits) { return is_bad(bits, infinity); });
      if (bad == count) return;
      const double value =
          sizeof(Bits) == 8 ? read_first<double>(run.from(bad)) : read_first<float>(run.from(bad));
      fail(Fault::invalid_argument, gate.name(), " holds ", value, "; expected ", expected);
    });
  });
}

// In every floating-point type, the sign is the highest bit, and the number 2 is the next alone.
void check_beta(const Argument& beta, const OnHost& on_host) {
  check_gate(beta, on_host, "0 to 2", []<typename Bits>(Bits bits, Bits infinity) {
    constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
    const auto size = static_cast<Bits>(bits & ~kSign);
    return size > (bits == size ? kSign / 2 : 0) && size <= infinity;
  });
}

void check_indices(const Argument& state_indices, const OnHost& on_host, int64_t slots) {
  if (!state_indices.present() || state_indices.empty()) return;
  const Integers indices(listed_layout(state_indices, 0), on_host(state_indices));
  const int64_t count = state_indices.size_from_end(0);
  bool ascending = true;
  for (int64_t at = 0, last = -1; at < count; ++at) {
    const int64_t index = indices[at];
    if (index < -1 || index >= slots) {
      fail(Fault::invalid_argument, "state_indices[", at, "] is ", index, "; expected one of the ",
           slots, " states, counted from 0, or -1");
    }
    if (index >= 0) ascending &= std::exchange(last, index) < index;
  }
  if (ascending) return;

  std::vector<std::pair<int64_t, int64_t>> users;
  for (int64_t at = 0; at < count; ++at) {
    if (indices[at] >= 0) users.emplace_back(indices[at], at);
  }
  std::ranges::sort(users);
  const auto clash = std::ranges::adjacent_find(users, {}, &std::pair<int64_t, int64_t>::first);
  if (clash == users.end()) return;
  fail(Fault::invalid_argument, "state_indices[", clash[0].second, "] and state_indices[",
       clash[1].second, "] are both ", clash->first, "; expected a state for each sequence");
}

}  // namespace

void check_offsets(const Argument& cu_seqlens, const OnHost& on_host, int64_t tokens) {
  if (!cu_seqlens.present()) return;
  const Integers offsets(listed_layout(cu_seqlens, 0), on_host(cu_seqlens));
  for (int64_t at = 0, before = 0; at < cu_seqlens.size_from_end(0); before = offsets[at++]) {
    if (offsets[at] >= before && offsets[at] <= tokens) continue;
    fail(Fault::invalid_argument, "cu_seqlens[", at, "] is ", offsets[at], "; expected ", before,
         " to ", tokens, ", the tokens of q");
  }
}

void check_key_lengths(const Argument& key_lengths, const OnHost& on_host, int64_t keys) {
  if (!key_lengths.present() || key_lengths.empty()) return;
  RunsInMemoryOrder(key_lengths).for_each(on_host(key_lengths), [&](Run run, int64_t count) {
    const Integers lengths(Layout{.type = run.type, .batch = {run.stride}}, run.data);
    for (int64_t at = 0; at < count; ++at) {
      if (lengths[at] >= 0 && lengths[at] <= keys) continue;
      fail(Fault::invalid_argument, "key_lengths holds ", lengths[at], "; expected 0 to ", keys);
    }
  });
}

// The positive numbers are the bit patterns from 1 to infinity's.
void check_log_decay(const Argument& log_decay, const OnHost& on_host) {
  check_gate(log_decay, on_host, "at most 0", []<typename Bits>(Bits bits, Bits infinity) {
    return static_cast<Bits>(bits - 1) < infinity;
  });
}

}  // namespace delta

void ValidatedDelta::check_values(const OnHost& on_host) const {
  delta::check_offsets(given_.cu_seqlens, on_host, problem_.tokens);
  delta::check_indices(given_.state_indices, on_host, problem_.slots);
  delta::check_beta(given_.beta, on_host);
  delta::check_log_decay(given_.log_decay, on_host);
  delta::check_log_decay(given_.feature_log_decay, on_host);
}

}  // namespace attentile
