// Tiles of 16 x 16 in a warp's registers, and their products.
#pragma once

#include <cstddef>

#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/ptx/transpose.cuh"
#include "delta/portable_plan.hpp"

namespace attentile::cuda::delta_kernels::portable {

using delta::kChunkTiles;
using delta::kPieceBytes;
using delta::kTileSize;
using delta::kTriangleTiles;

// A lane has eight values, in two rows (its halves) of four columns (its slots).
inline constexpr int kTileValues = 8;
inline constexpr int kSlots = 4;

ATTENTILE_HOST_DEVICE constexpr int half_of(int value) { return value / 2 % 2; }
ATTENTILE_HOST_DEVICE constexpr int slot_of(int value) { return value % 2 + value / 4 * 2; }
ATTENTILE_HOST_DEVICE constexpr int value_at(int half, int slot) {
  return slot % 2 + half * 2 + slot / 2 * 4;
}
ATTENTILE_DEVICE int row_of(int value) { return lane_index() / 4 + half_of(value) * 8; }
ATTENTILE_DEVICE int column_of(int value) {
  return lane_index() % 4 * 2 + value % 2 + value / 4 * 8;
}

// The features of a step are shuffled so that a lane's four columns are neighbours in memory.
ATTENTILE_DEVICE int feature_at(int place) { return place % 8 / 2 * 4 + place / 8 * 2 + place % 2; }

ATTENTILE_HOST_DEVICE constexpr int triangle_index(int row, int column) {
  return row * (row + 1) / 2 + column;
}

struct Tile {
  float values[kTileValues];

  ATTENTILE_DEVICE float& operator[](int index) { return values[index]; }
  ATTENTILE_DEVICE float operator[](int index) const { return values[index]; }
};

template <typename Function>
ATTENTILE_DEVICE Tile tile_of(Function value) {
  Tile tile;
#pragma unroll
  for (int i = 0; i < kTileValues; ++i) tile[i] = value(i);
  return tile;
}

ATTENTILE_DEVICE Tile operator*(const Tile& a, const Tile& b) {
  return tile_of([&](int i) { return a[i] * b[i]; });
}
ATTENTILE_DEVICE Tile operator*(const Tile& a, float factor) {
  return tile_of([&](int i) { return a[i] * factor; });
}
ATTENTILE_DEVICE Tile operator+(const Tile& a, const Tile& b) {
  return tile_of([&](int i) { return a[i] + b[i]; });
}

// Each of 16 numbers fills a row, the column of a token, or the column of a feature.
ATTENTILE_DEVICE Tile down_rows(const float* numbers) {
  return tile_of([&](int i) { return numbers[row_of(i)]; });
}
ATTENTILE_DEVICE Tile along_tokens(const float* numbers) {
  const auto* const pairs = reinterpret_cast<const float2*>(numbers) + lane_index() % 4;
  const float2 low = pairs[0];
  const float2 high = pairs[4];
  return {{low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y}};
}
ATTENTILE_DEVICE Tile along_features(const float* numbers) {
  const float4 four = reinterpret_cast<const float4*>(numbers)[lane_index() % 4];
  return {{four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w}};
}

// The reverse of along_features, from the first row.
ATTENTILE_DEVICE void store_features(float* numbers, const Tile& tile) {
  if (lane_index() >= 4) return;
  reinterpret_cast<float4*>(numbers)[lane_index()] = {tile[0], tile[1], tile[4], tile[5]};
}

// Which factor of a product a tile will be. The tensor cores want a right one's words in another
// order, and moving it in that order saves copying registers.
enum class Side { left, right };

ATTENTILE_HOST_DEVICE constexpr int crossed(int word, bool crosses = true) {
  return crosses ? word % 2 * 2 + word / 2 : word;
}

// A tile as the sum of pieces of bfloat16, the largest first. A word is a quarter of 8 x 8.
template <int kPieces>
struct Pieces {
  static constexpr int kBytes = kPieces * kPieceBytes;

  uint32_t words[kPieces][4];

  Pieces() = default;

  ATTENTILE_DEVICE explicit Pieces(const Tile& tile) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float2 rest{tile[2 * word], tile[2 * word + 1]};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        words[piece][word] = pack_pair<BFloat16>(rest.x, rest.y);
        const float2 taken = unpack_pair<BFloat16>(words[piece][word]);
        rest = {rest.x - taken.x, rest.y - taken.y};
      }
    }
  }

  // Word `word` of piece `piece` is make(piece, word).
  template <typename Make>
  ATTENTILE_DEVICE static Pieces from(Make make) {
    Pieces result;
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) result.words[i / 4][i % 4] = make(i / 4, i % 4);
    return result;
  }

  template <int kMore>
  ATTENTILE_DEVICE explicit Pieces(const Pieces<kMore>& finer)
      : Pieces(from([&](int piece, int word) { return finer.words[piece][word]; })) {}

  ATTENTILE_DEVICE Tile sum() const {
    Tile tile;
#pragma unroll
    for (int i = 4 * kPieces - 1; i >= 0; --i) {
      const float2 pair = unpack_pair<BFloat16>(words[i / 4][i % 4]);
      float* const values = tile.values + i % 4 * 2;
      values[0] = i / 4 == kPieces - 1 ? pair.x : values[0] + pair.x;
      values[1] = i / 4 == kPieces - 1 ? pair.y : values[1] + pair.y;
    }
    return tile;
  }

  ATTENTILE_DEVICE Pieces transposed() const {
    return from([&](int piece, int word) { return transposed_word(words[piece][crossed(word)]); });
  }

  // Quarter by quarter, so that shared memory can give it either way round. `tiles` is an array.
  ATTENTILE_DEVICE void store_quarters(std::byte* tiles, int index) const {
    auto* const first = reinterpret_cast<uint32_t*>(tiles + index * kBytes) + lane_index();
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) first[i * kWarpThreads] = words[i / 4][i % 4];
  }

  template <Side kSide, bool kTransposes = false>
  ATTENTILE_DEVICE static Pieces load_quarters(const std::byte* tiles, int index) {
    return load_quarters<kSide, kTransposes>(shared_address(tiles), index);
  }

  template <Side kSide, bool kTransposes = false>
  ATTENTILE_DEVICE static Pieces load_quarters(uint32_t tiles, int index) {
    constexpr bool kRight = kSide == Side::right;
    const int row = crossed(lane_index() / 8, kRight != kTransposes) * 8 + lane_index() % 8;
    const uint32_t address = tiles + row * 16 + index * kBytes;
    uint32_t loaded[kPieces][4];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if constexpr (kTransposes) {
        load_transposed_matrices(loaded[piece], address + piece * kPieceBytes);
      } else {
        load_matrices(loaded[piece], address + piece * kPieceBytes);
      }
    }
    return from([&](int piece, int word) { return loaded[piece][crossed(word, kRight)]; });
  }

  // Lane by lane, for a tile that goes from global memory straight into registers.
  template <Side kSide>
  ATTENTILE_DEVICE void store_lanes(std::byte* tiles, int index) const {
    constexpr bool kRight = kSide == Side::right;
    auto* const first = reinterpret_cast<uint4*>(tiles + index * kBytes) + lane_index();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t* const own = words[piece];
      first[piece * kWarpThreads] = {own[0], own[crossed(1, kRight)], own[crossed(2, kRight)],
                                     own[3]};
    }
  }

  template <Side kSide>
  ATTENTILE_DEVICE static Pieces load_lanes(const std::byte* tiles, int index) {
    const auto* const first = reinterpret_cast<const uint4*>(tiles + index * kBytes) + lane_index();
    uint32_t loaded[kPieces][4];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 vector = __ldg(first + piece * kWarpThreads);
      uint32_t* const own = loaded[piece];
      own[0] = vector.x, own[1] = vector.y, own[2] = vector.z, own[3] = vector.w;
    }
    return from(
        [&](int piece, int word) { return loaded[piece][crossed(word, kSide == Side::right)]; });
  }
};

template <typename Element>
inline constexpr delta::TileFormat kFormat{std::is_same_v<Element, float> ? ElementType::float32
                                           : std::is_same_v<Element, Float16>
                                               ? ElementType::float16
                                               : ElementType::bfloat16};

// The format of a type, as numbers that device code can use.
template <typename Element>
struct Format {
  using Plain = Pieces<kFormat<Element>.plain>;
  using Fine = Pieces<kFormat<Element>.fine>;
  static constexpr int kStepsTogether = kFormat<Element>.steps_together();
  static constexpr int kReadStepBytes = kFormat<Element>.read_step_bytes();
  static constexpr int kWriteStepBytes = kFormat<Element>.write_step_bytes();
};

// sum += a b^T. It leaves out the products of pieces that are too small to matter.
template <int kLeft, int kRight>
ATTENTILE_DEVICE void add_product(Tile& sum, const Pieces<kLeft>& a, const Pieces<kRight>& b) {
  constexpr int kDepth = larger(kLeft, kRight);
  // The tensor cores truncate their sums, which only float32 would notice.
  constexpr bool kAddsApart = kDepth == 3;
  Tile product = kAddsApart ? Tile{} : sum;
#pragma unroll
  for (int depth = kDepth - 1; depth >= 0; --depth) {
#pragma unroll
    for (int left = larger(depth + 1 - kRight, 0); left < smaller(depth + 1, kLeft); ++left) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t* const right = b.words[depth - left];
        const uint32_t pair[] = {right[half], right[half + 2]};
        multiply_add<BFloat16>(product.values + 4 * half, a.words[left], pair);
      }
    }
  }
  sum = kAddsApart ? sum + product : product;
}

}  // namespace attentile::cuda::delta_kernels::portable
