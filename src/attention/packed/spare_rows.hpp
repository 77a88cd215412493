// Fills the results of the tokens that no sequence owns, which the kernels leave undefined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "attention/packed/sequences.hpp"

namespace attentile::varlen {

// A result with a row for each token.
struct TokenRows {
  std::byte* data = nullptr;
  int64_t token_bytes = 0;  // strides
  int64_t head_bytes = 0;
  int64_t unit_stride_bytes = 0;
  int unit_bytes = 0;  // an element, or a vector of 16 bytes
  int units = 0;
  int heads = 0;
  int logarithm = -1;  // the column that is -inf, and not 0, in a row that sees no key
  bool of_keys = false;
};

// A worker takes some of the rows, and a lane some of each row's units.
struct Share {
  int worker = 0;
  int workers = 1;
  int lane = 0;
  int lanes = 1;
};

struct SpareRows {
  static constexpr int kMostResults = 3;

  Sequences sequences;
  int count = 0;
  TokenRows results[kMostResults];

  // If only the first `good` sequences were run, all tokens after those get NaN.
  ATTENTILE_HOST_DEVICE void fill(int good, const Share& share) const {
    for (int index = 0; index < count; ++index) {
      const TokenRows& result = results[index];
      const Side& side = result.of_keys ? sequences.keys : sequences.queries;
      const Range<int> owned = side.tokens_of({0, good});
      for (int at = share.worker; at < side.tokens - owned.size(); at += share.workers) {
        const bool leading = at < owned.begin;
        fill_row(result, leading ? at : at + owned.size(), good < sequences.count && !leading,
                 share);
      }
    }
  }

 private:
  struct alignas(16) Vector {
    uint64_t low;
    uint64_t high;
  };

  template <typename Unit>
  static ATTENTILE_HOST_DEVICE Unit filler(bool spoiled, bool is_logarithm) {
    if constexpr (sizeof(Unit) == sizeof(Vector)) {
      return spoiled ? Vector{~uint64_t{0}, ~uint64_t{0}} : Vector{0, 0};
    } else {
      if (spoiled) return std::numeric_limits<Unit>::max();  // NaN in every type
      constexpr uint64_t kMinusInfinity = sizeof(Unit) == 8 ? uint64_t{0xfff} << 52 : 0xff800000;
      return is_logarithm ? static_cast<Unit>(kMinusInfinity) : 0;
    }
  }

  template <typename Unit>
  static ATTENTILE_HOST_DEVICE void fill_units(const TokenRows& result, int token, bool spoiled,
                                               const Share& share) {
    for (int index = share.lane; index < result.heads * result.units; index += share.lanes) {
      const int column = index % result.units;
      std::byte* const unit = result.data + token * result.token_bytes +
                              index / result.units * result.head_bytes +
                              column * result.unit_stride_bytes;
      *reinterpret_cast<Unit*>(unit) = filler<Unit>(spoiled, column == result.logarithm);
    }
  }

  static ATTENTILE_HOST_DEVICE void fill_row(const TokenRows& result, int token, bool spoiled,
                                             const Share& share) {
    switch (result.unit_bytes) {
      case 2:
        return fill_units<uint16_t>(result, token, spoiled, share);
      case 4:
        return fill_units<uint32_t>(result, token, spoiled, share);
      case 8:
        return fill_units<uint64_t>(result, token, spoiled, share);
      default:
        return fill_units<Vector>(result, token, spoiled, share);
    }
  }
};

}  // namespace attentile::varlen
