// The forms of the ring sweep's kernel.
//
// The loops of its warpgroups must fit the 32 KB of a multiprocessor's instruction cache
// together, and what is fetched past a branch counts too. A kernel that outgrows that takes twice
// as long. So each form holds only the options that occur together.
#pragma once

#include "linear/gpu/sweep_block.cuh"

namespace attentile::cuda::linear_kernels {

enum class RingForm {
  plain,        // as is_plain() says
  weighted,     // a decay or a scale, and nothing else
  value_sized,  // any other sweep whose result has the features of v
  key_sized,    // or those of k
};
inline constexpr int kRingForms = 4;

inline RingForm form_of(const Sweep& sweep) {
  if (is_plain(sweep)) return RingForm::plain;
  const bool maps = sweep.y.map != FeatureMap::none || sweep.u.map != FeatureMap::none;
  if (!maps && !sweep.factors.present() && !sweep.tracks_sum) return RingForm::weighted;
  return sweep.u_is_key_sized() ? RingForm::key_sized : RingForm::value_sized;
}

// Answers a block's questions from its form, or else from one register.
template <int kPanelCount, RingForm kForm>
struct RingBlock : SweepBlock<kPanelCount, kForm == RingForm::plain> {
  using Base = SweepBlock<kPanelCount, kForm == RingForm::plain>;
  static constexpr bool kKeySized = kForm == RingForm::key_sized;
  static constexpr bool kValueSized = kForm == RingForm::value_sized;

  // The whole warp must call it.
  ATTENTILE_DEVICE explicit RingBlock(const Sweep& whole, uint32_t index = blockIdx.x)
      : Base(whole, index) {
    const FeatureMap map = (kKeySized ? whole.u : whole.y).map;
    const bool has_x_factors = whole.normalizes || whole.factors.present() || whole.scale != 1;
    const auto bit = [](Flag flag, bool set) { return set ? 1 << flag : 0; };
    flags_ = warp_uniform(
        bit(kDecays, Base::decays()) | bit(kNormalizes, Base::normalizes()) |
        bit(kHoldsSum, Base::has_extra() || Base::holds_key_sum()) |
        bit(kHasXFactors, has_x_factors && !whole.reversed()) |
        bit(kHasYFactors, Base::has_y_factors()) | bit(kMaps, map != FeatureMap::none) |
        bit(kHasElu, map == FeatureMap::elu_plus_one) | bit(kTraces, whole.trace.present()) |
        bit(kRounds, whole.result.layout.type == ElementType::bfloat16));
  }

  ATTENTILE_DEVICE bool decays() const { return Base::kGeneral && has(kDecays); }
  ATTENTILE_DEVICE bool normalizes() const { return kValueSized && has(kNormalizes); }
  ATTENTILE_DEVICE bool has_extra() const { return kKeySized && has(kHoldsSum); }
  ATTENTILE_DEVICE bool holds_key_sum() const { return kValueSized && has(kHoldsSum); }
  ATTENTILE_DEVICE bool holds_sum() const { return has_extra() || holds_key_sum(); }
  ATTENTILE_DEVICE bool has_x_factors() const { return has(kHasXFactors); }
  ATTENTILE_DEVICE bool has_y_factors() const { return Base::kGeneral && has(kHasYFactors); }
  ATTENTILE_DEVICE bool weighs_u() const { return decays() || has_y_factors(); }
  ATTENTILE_DEVICE bool traces() const { return Base::kGeneral && !kValueSized && has(kTraces); }

  // Whether q and k have a feature map. They are the gate and u, or else x and y.
  ATTENTILE_DEVICE bool maps() const { return kForm != RingForm::weighted && has(kMaps); }
  ATTENTILE_DEVICE bool has_elu() const { return (kKeySized || kValueSized) && has(kHasElu); }
  ATTENTILE_DEVICE bool gated() const { return kKeySized && maps(); }

  // Whether any group works on the chunks before the scoring group.
  ATTENTILE_DEVICE bool prepares() const { return maps() || holds_sum(); }

  // Whether the result is of bfloat16, and not a part in float32.
  ATTENTILE_DEVICE bool rounds() const { return has(kRounds); }
  ATTENTILE_DEVICE bool rounds_first() const { return rounds() && !gated(); }

  // How many of the segment's tokens come before `limit`.
  ATTENTILE_DEVICE int tokens_before(int64_t limit) const {
    return static_cast<int>(clamped(limit, this->begin, this->end) - this->begin);
  }

 private:
  enum Flag {
    kDecays,
    kNormalizes,
    kHoldsSum,
    kHasXFactors,
    kHasYFactors,
    kMaps,
    kHasElu,
    kTraces,
    kRounds
  };

  ATTENTILE_DEVICE bool has(Flag flag) const { return (flags_ & 1 << flag) != 0; }

  int flags_;
};

}  // namespace attentile::cuda::linear_kernels
