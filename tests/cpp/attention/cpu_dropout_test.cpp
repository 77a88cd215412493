// The statistics of dropout's random bits. Each bound is 5 standard deviations.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "attention/score_modifiers.hpp"

namespace attentile {
namespace {

using Place = std::array<int64_t, 5>;  // seed, batch item, head, query, key
constexpr int64_t kSide = 256;
constexpr double kSamples = kSide * kSide;

uint32_t bits_at(const Place& place) {
  return dropout_row(place[0], place[1], place[2], place[3]).bits(dropout_key(place[4]));
}

Place sample(int64_t index) { return {7, 0, 0, index / kSide, index % kSide}; }

// How many standard deviations a 16 x 16 table of counts is from uniform, by the chi-squared test.
template <typename Cell>
double unevenness(const Cell& cell_of) {
  std::vector<double> counts(256);
  for (int64_t index = 0; index < kSide * kSide; ++index) ++counts[cell_of(index)];
  double chi_squared = 0;
  for (const double count : counts)
    chi_squared += std::pow(count - kSamples / 256, 2) * 256 / kSamples;
  return std::abs(chi_squared - 255) / std::sqrt(2 * 255);
}

TEST(DropoutBits, DropTheirShare) {
  for (const double probability : {0.0, 0.001, 0.1, 0.5, 0.999, 1.0}) {
    double dropped = 0;
    for (int64_t index = 0; index < kSide * kSide; ++index) {
      dropped += bits_at(sample(index)) < modifier::dropout_threshold(probability) ? 1 : 0;
    }
    EXPECT_NEAR(dropped, probability * kSamples,
                5 * std::sqrt(kSamples * probability * (1 - probability)));
  }
}

TEST(DropoutBits, AreIndependentOfTheirNeighboursOnEveryAxis) {
  for (size_t axis = 0; axis < 5; ++axis) {
    for (const int shift : {0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 31, 32, 40}) {
      const auto pair = [&](int64_t index) {
        Place neighbour = sample(index);
        neighbour[axis] += int64_t{1} << shift;
        return bits_at(sample(index)) >> 28 << 4 | bits_at(neighbour) >> 28;
      };
      EXPECT_LT(unevenness(pair), 5) << "axis " << axis << ", distance 2^" << shift;
    }
  }
}

TEST(DropoutBits, FormEveryPatternEquallyOftenAlongOneLongRow) {
  const auto pattern = [](int64_t index) {
    uint32_t dropped = 0;
    for (int64_t key = 0; key < 8; ++key)
      dropped = dropped << 1 | bits_at({0, 0, 0, 0, 8 * index + key}) >> 31;
    return dropped;
  };
  EXPECT_LT(unevenness(pattern), 5);
}

// A sum or an exclusive or of a row's word and a key's would tie a rectangle's corners together.
TEST(DropoutBits, AreIndependentAtTheCornersOfRectangles) {
  for (size_t axis = 0; axis < 4; ++axis) {
    for (const int64_t width : {1, 2, 8, 64, 4096}) {
      const auto corners = [&](int64_t index) {
        uint32_t cell = 0;
        for (int64_t corner = 0; corner < 4; ++corner) {
          Place place = {7, 0, 0, 2 * (index / kSide), 2 * width * (index % kSide)};
          place[axis] += corner / 2;
          place[4] += corner % 2 * width;
          cell = cell << 2 | bits_at(place) >> 30;
        }
        return cell;
      };
      EXPECT_LT(unevenness(corners), 5) << "axis " << axis << ", width " << width;
    }
  }
}

TEST(DropoutBits, AreIndependentAtEvenlySpacedKeysOfManyRows) {
  for (const int64_t stride : {1, 2, 3, 8, 64, 512, 1 << 14, 1 << 20}) {
    const auto pattern = [&](int64_t query) {
      uint32_t cell = 0;
      for (int64_t key = 0; key < 4; ++key)
        cell = cell << 2 | bits_at({3, 0, 0, query, key * stride}) >> 30;
      return cell;
    };
    EXPECT_LT(unevenness(pattern), 5) << "stride " << stride;
  }
}

TEST(DropoutBits, DependOnTheOrderOfTheIndices) {
  for (size_t axis = 0; axis < 4; ++axis) {
    Place swapped = {1, 2, 3, 4, 5};
    std::swap(swapped[axis], swapped[axis + 1]);
    EXPECT_NE(bits_at(swapped), bits_at({1, 2, 3, 4, 5}));
  }
}

TEST(DropoutBits, GainKeepsTheMeanAndIsFiniteAtOne) {
  EXPECT_EQ(modifier::dropout_gain(0), 1);
  EXPECT_EQ(modifier::dropout_gain(0.75), 4);
  EXPECT_EQ(modifier::dropout_gain(1), 0);
}

}  // namespace
}  // namespace attentile
