// Says whether a kernel takes an attention problem, and why not. capabilities.cpp has the tables.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>
#include <variant>

#include "attention/problem.hpp"
#include "base/target.hpp"

namespace attentile {

enum class Kernel : uint8_t {
  cpu,
  portable,      // tiles of queries by keys, on every card since Ampere
  hopper,        // the same with TMA and wgmma
  hopper_short,  // those of Hopper's in which a block holds all the keys of a head
  prefill,       // many queries over a cache, on Hopper or any other card
  decode,        // few queries, with the keys split among blocks
  unfused,       // few scores, which pass through the workspace
  latent,        // on Hopper, for values that are the keys' first features
};

// A reason, or none. It keeps the parts of its text, and joins them only for someone who reads it.
class Objection {
 public:
  Objection() : parts_(std::nullopt) {}
  explicit Objection(const char* text, auto... rest) : parts_(Parts{text, rest...}) {}

  explicit operator bool() const { return parts_.has_value(); }
  friend std::ostream& operator<<(std::ostream& text, const Objection& objection);

 private:
  using Parts = std::array<std::variant<std::string_view, int64_t, double>, 6>;
  std::optional<Parts> parts_;
};

// None if the kernel takes the problem on that card.
Objection objection(Kernel kernel, const AttentionProblem& problem, const GpuTarget& target);

// These throw, with the reason, if the kernel declines or if every GPU kernel would.
void require_cpu_takes(const AttentionProblem& problem);
void require_kernel_takes(Kernel kernel, const AttentionProblem& problem, const GpuTarget& target);
void require_gpu_limits(const AttentionProblem& problem);

// Such a scale goes with products past either end of float32, which can look finite or hidden. On a
// GPU every result then takes the exact route.
bool is_extreme_scale(double scale);

// The plain GPU kernels fold the scale into an exponent, after taking the scores' maximum.
inline bool scale_folds(double scale) { return scale > 0 && !is_extreme_scale(scale); }

// Whether anything but the scale and masks acts on the scores or the weights.
bool modifies_scores(const AttentionProblem& problem);

}  // namespace attentile
