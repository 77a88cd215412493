// The vector primitives, at the width that this file is compiled for. cpu_attention_test.cpp
// reaches the other instruction sets' through the kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "base/cpu/runtime/float_mode.hpp"
#include "base/cpu/simd/convert.hpp"
#include "base/cpu/simd/math.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/shuffle.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

template <typename Real>
class CpuSimd : public testing::Test {
 protected:
  using Limits = std::numeric_limits<Real>;
  static Real exp_at(Real x) { return exponential(splat(x))[0]; }
  static Real tanh_at(Real x) { return hyperbolic_tangent(splat(x))[0]; }

  // In units of epsilon.
  static double error_of(Real actual, long double expected) {
    return static_cast<double>(std::abs(actual / expected - 1) / Limits::epsilon());
  }

 private:
  FloatMode mode_{Denormals::flushed};
};

using Reals = testing::Types<float, double>;
TYPED_TEST_SUITE(CpuSimd, Reals, testing::internal::DefaultNameGenerator);

// The argument's own rounding moves the result by |x| / 2 epsilons.
TYPED_TEST(CpuSimd, ExpIsAsAccurateAsItsArgument) {
  const double lowest = std::log(TestFixture::Limits::min()) + 1;
  for (int step = -200; step <= 20000; ++step) {
    const auto x = static_cast<TypeParam>(lowest * std::pow(step / 20000.0, 3));
    ASSERT_LE(this->error_of(this->exp_at(x), std::exp(static_cast<long double>(x))),
              2 + std::abs(x))
        << x;
  }
}

TYPED_TEST(CpuSimd, ExpOfSpecialValues) {
  EXPECT_EQ(this->exp_at(0), 1);
  EXPECT_TRUE(std::isnan(this->exp_at(TestFixture::Limits::quiet_NaN())));
  for (const TypeParam x : {-kInfinity<TypeParam>, -kLargest<TypeParam>, TypeParam{-800}}) {
    EXPECT_EQ(this->exp_at(x), 0);
    EXPECT_FALSE(std::signbit(this->exp_at(x)));  // -0 would mark a hidden key
  }
}

TYPED_TEST(CpuSimd, TanhIsAccurateRelativeToItsResult) {
  for (int step = -8000; step <= 1000; ++step) {
    const auto x = static_cast<TypeParam>(std::exp(step / 200.0));
    ASSERT_LE(this->error_of(this->tanh_at(x), std::tanh(static_cast<long double>(x))), 3) << x;
    ASSERT_EQ(this->tanh_at(-x), -this->tanh_at(x));
  }
  EXPECT_EQ(this->tanh_at(0), 0);
  EXPECT_EQ(this->tanh_at(TestFixture::Limits::infinity()), 1);
  EXPECT_TRUE(std::isnan(this->tanh_at(TestFixture::Limits::quiet_NaN())));
}

TYPED_TEST(CpuSimd, TransposesAndSumsASquare) {
  constexpr int64_t kSide = kLanes<TypeParam>;
  Vector<TypeParam> square[kSide] = {};
  for (int64_t at = 0; at < kSide * kSide; ++at) square[at / kSide][at % kSide] = at;
  transpose<TypeParam>(square);
  for (int64_t at = 0; at < kSide * kSide; ++at) EXPECT_EQ(square[at % kSide][at / kSide], at);
  const Vector<TypeParam> sums = sum_each<TypeParam>(square);
  for (int64_t row = 0; row < kSide; ++row) {
    EXPECT_EQ(sums[row], kSide * (row + kSide * (kSide - 1) / 2));
  }
}

// Small integers, so the sums are exact. Step 2 of the depth is a gap in the left factor and NaN in
// the right.
TYPED_TEST(CpuSimd, ProductOfAnyShapeLeavesOutGaps) {
  constexpr int64_t kDepth = 5;
  constexpr int64_t kColumns = (kProductVectors + 1) * kLanes<TypeParam>;
  std::vector<TypeParam> right(kDepth * kColumns);
  std::iota(right.begin(), right.end(), 0);
  std::fill_n(right.begin() + 2 * kColumns, kColumns, TestFixture::Limits::quiet_NaN());
  for (int64_t rows = 1; rows <= 2 * kProductRows + 1; ++rows) {
    std::vector<TypeParam> left(kDepth * rows);
    std::iota(left.begin(), left.end(), 1);
    std::fill_n(left.begin() + 2 * rows, rows, -TypeParam{0});
    std::vector<TypeParam> sums(rows * kColumns, 1);
    add_product<Gaps::left>(LeftFactor<TypeParam>{left.data(), 1, rows},
                            RightFactor<TypeParam>{right.data(), kColumns}, rows, kDepth, kColumns,
                            AddTo<TypeParam>{sums.data(), kColumns});
    for (int64_t at = 0; at < rows * kColumns; ++at) {
      TypeParam expected = 1;
      for (const int64_t step : {0, 1, 3, 4}) {
        expected += left[step * rows + at / kColumns] * right[step * kColumns + at % kColumns];
      }
      ASSERT_EQ(sums[at], expected) << rows << " rows, element " << at;
    }
  }
}

template <typename Stored>
float widened(uint32_t bits) {
  const std::vector<Stored> lanes(kLanes<float>, static_cast<Stored>(bits));
  return load_widened<float>(lanes.data())[0];
}

template <typename Stored>
uint32_t narrowed(float value) {
  Stored lanes[kLanes<float>];
  store_narrowed<float>(lanes, splat(value));
  return static_cast<uint32_t>(lanes[0]);
}

// Every finite value, and the floats at and on either side of the midpoint above it.
template <typename Stored>
void expect_exact_conversions(int mantissa_bits, int bias) {
  const uint32_t infinity = static_cast<uint32_t>(2 * bias + 1) << mantissa_bits;
  const auto value_of = [&](uint32_t bits) {
    const auto exponent = static_cast<int>(bits >> mantissa_bits);
    const uint32_t mantissa =
        bits % (1U << mantissa_bits) | (exponent > 0 ? 1U << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (uint32_t bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(widened<Stored>(bits), value);
    ASSERT_EQ(std::bit_cast<uint32_t>(widened<Stored>(bits | 0x8000)),
              std::bit_cast<uint32_t>(-value));
    ASSERT_EQ(narrowed<Stored>(-value), bits | 0x8000);
    ASSERT_EQ(narrowed<Stored>(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrowed<Stored>(middle), bits + bits % 2);
    ASSERT_EQ(narrowed<Stored>(std::nextafter(middle, kInfinity<float>)), bits + 1);
  }
  EXPECT_EQ(widened<Stored>(infinity), kInfinity<float>);
  EXPECT_EQ(narrowed<Stored>(kInfinity<float>), infinity);
  EXPECT_TRUE(std::isnan(widened<Stored>(infinity + 1)));
  for (const uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_GT(narrowed<Stored>(std::bit_cast<float>(nan)) & 0x7fff, infinity);
  }
}

TEST(CpuConversion, Float16) { expect_exact_conversions<Float16>(10, 15); }
TEST(CpuConversion, BFloat16) { expect_exact_conversions<BFloat16>(7, 127); }

}  // namespace
}  // namespace attentile::cpu::ATTENTILE_ISA
