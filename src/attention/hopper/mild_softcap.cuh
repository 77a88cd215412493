// Softcap for logits that stay well below their cap, as most do. The hardware's tanh shares a slow
// unit with the exponentials, and the two together outlast the products. A polynomial runs on other
// units, beside the exponentials.
#pragma once

#include <cmath>

#include "attention/gpu/modifiers.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::hopper {

// log2(e) * cap * tanh(scale * product / cap), as an odd polynomial in the product.
struct SoftcapPolynomial {
  // Up to here the minimax fit has a relative error of 2.3e-5, about twice the hardware's.
  static constexpr float kReach = 0.5F;

  float linear;
  float cubic;
  float quintic;
  float largest_square;  // of a product within reach
  // Logits that pass this in a row's first tile would likely leave the reach in a later one. It is
  // NaN if float32 cannot hold the coefficients.
  float largest_reference;

  explicit SoftcapPolynomial(const ScoreModifiers& modifiers) {
    const float factor = modifiers.scale * modifiers.softcap.inverse;
    const float square = factor * factor;
    const float gain = modifiers.scale * kLog2E;
    linear = 0.99997743F * gain;
    cubic = -0.33169119F * gain * square;
    quintic = 0.11520807F * gain * square * square;
    largest_square = kReach * kReach / square;
    const bool usable = std::isnormal(quintic) && std::isnormal(largest_square);
    largest_reference = usable ? 0.65F * kReach * modifiers.softcap.cap : NAN;
  }
};

// A form for SpeculativeSoftmax::attempt, which fails if a product was out of reach or NaN.
class MildlyCapped {
 public:
  ATTENTILE_DEVICE explicit MildlyCapped(const SoftcapPolynomial& polynomial)
      : polynomial_(polynomial) {}

  ATTENTILE_DEVICE float2 exponents(float first, float second, float shift) {
    const float2 squares{first * first, second * second};
    // Only integers have a maximum of three, and the bits of squares are in the same order.
    peak_ = max(peak_, max(__float_as_uint(squares.x), __float_as_uint(squares.y)));
    return {fmaf(first, gain(squares.x), shift), fmaf(second, gain(squares.y), shift)};
  }

  ATTENTILE_DEVICE bool failed() const {
    return peak_ > __float_as_uint(polynomial_.largest_square);
  }

 private:
  ATTENTILE_DEVICE float gain(float square) const {
    return fmaf(fmaf(polynomial_.quintic, square, polynomial_.cubic), square, polynomial_.linear);
  }

  const SoftcapPolynomial& polynomial_;
  unsigned peak_ = 0;
};

}  // namespace attentile::cuda::hopper
