// Beta and the decay that all features share, for the tokens of a chunk.
#pragma once

#include "base/cuda/tile/prefix_sum.cuh"
#include "delta/hopper/forward/parameters.cuh"

namespace attentile::cuda::delta_kernels::forward {

// The gates of two tokens, on their way from memory. A token past the chunk's end has 0, and so has
// every token if the tensor is absent.
template <typename Element>
class GatePair {
 public:
  GatePair() = default;
  ATTENTILE_DEVICE GatePair(const Numbers& tensor, const RowSpan& rows, int token, int distance) {
    const bool wide = tensor.type == ElementType::float32;
    const int bytes = wide ? sizeof(float) : sizeof(Element);
    const int64_t first = tensor.offset(rows.item, rows.head, rows.first + token);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool present = tensor.present() && token + i * distance < rows.count;
      const std::byte* const address = static_cast<const std::byte*>(tensor.data) +
                                       (first + i * distance * tensor.strides.row) * bytes;
      if (present && wide) wide_[i] = __ldg(reinterpret_cast<const uint32_t*>(address));
      if (present && !wide) narrow_[i] = __ldg(reinterpret_cast<const uint16_t*>(address));
    }
  }

  // Only this waits for the loads.
  ATTENTILE_DEVICE float operator[](int i) const {
    return __uint_as_float(wide_[i]) + unpack_pair<Element>(narrow_[i]).x;
  }

 private:
  // Loads of both types into one register would wait for each other, even if one is skipped.
  uint32_t wide_[2] = {};
  uint32_t narrow_[2] = {};
};

// `coarse + fine` are the running sums of the log2 decays. A difference of two large sums would
// lose a weak decay that follows a strong one. So each term is split into a multiple of 2^-8, whose
// sums are exact in float32, and a small rest.
struct Gates {
  ColumnNumbers<kChunkTokens> coarse;
  float fine[kChunkTokens];
  float beta[kChunkTokens];
};

// For one warp, with two tokens in each lane.
template <typename Element>
class GateReader {
 public:
  GateReader() = default;
  ATTENTILE_DEVICE GateReader(const Call& call, const RowSpan& rows, int lane)
      : beta_(call.beta, rows, 2 * lane, 1), log_decay_(call.log_decay, rows, 2 * lane, 1) {}

  // Returns whether this lane's decays are valid.
  ATTENTILE_DEVICE bool store(Gates& gates, const Call& call, int lane) const {
    constexpr float kAsGoodAsZero = -160;
    constexpr float kRounder = 49152;  // its last bit is worth 2^-8
    const int token = 2 * lane;
    bool valid = true;
    float large[2];
    float small[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates.beta[token + i] = call.corrects ? beta_[i] : 1;
      const float log_decay = log_decay_[i];
      valid &= log_decay <= 0;
      const float term = fmaxf(log_decay * kLog2E, kAsGoodAsZero);
      large[i] = __fsub_rn(__fadd_rn(term, kRounder), kRounder);
      small[i] = term - large[i];
    }
    const float coarse = warp_running_sum(large[0] + large[1]);
    const float fine = warp_running_sum(small[0] + small[1]);
    // No token's sums may depend on a later token, not even through rounding.
    const float fine_before = __shfl_up_sync(kWholeWarp, fine, 1);
    gates.coarse[token] = coarse - large[1];
    gates.coarse[token + 1] = coarse;
    gates.fine[token] = (lane > 0 ? fine_before : 0) + small[0];
    gates.fine[token + 1] = fine;
    return valid;
  }

 private:
  GatePair<Element> beta_;
  GatePair<Element> log_decay_;
};

}  // namespace attentile::cuda::delta_kernels::forward
