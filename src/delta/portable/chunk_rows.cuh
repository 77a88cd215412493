// Moves tiles between a warp's registers and the rows that a tensor has in one chunk.
#pragma once

#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/ptx/opaque.cuh"
#include "delta/gpu/call.hpp"
#include "delta/portable/tiles.cuh"

namespace attentile::cuda::delta_kernels::portable {

// A tile as memory has it. Converting it waits for the load, so that is a step of its own.
template <typename Element>
struct StoredTile {
  static constexpr bool kWide = std::is_same_v<Element, float>;
  using Row = std::conditional_t<kWide, float4, uint2>;

  Row rows[2];

  ATTENTILE_DEVICE Tile values() const {
    if constexpr (kWide) {
      return {
          {rows[0].x, rows[0].y, rows[1].x, rows[1].y, rows[0].z, rows[0].w, rows[1].z, rows[1].w}};
    } else {
      return tile_of([&](int i) {
        const Row& row = rows[half_of(i)];
        const float2 pair = unpack_pair<Element>(i < 4 ? row.x : row.y);
        return i % 2 == 0 ? pair.x : pair.y;
      });
    }
  }

  ATTENTILE_DEVICE typename Format<Element>::Plain pieces() const {
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return Pieces<1>::from(
          [&](int, int word) { return word < 2 ? rows[word].x : rows[word - 2].y; });
    } else {
      return typename Format<Element>::Plain(values());
    }
  }
};

// Notices results that are not finite.
class Watch {
 public:
  template <typename Element>
  ATTENTILE_DEVICE void add_word(uint32_t word) {
    marks_ = add_times_zero<Element>(marks_, word);
  }

  ATTENTILE_DEVICE void add(float value) { failed_ |= !(fabsf(value) < kInfinity); }
  ATTENTILE_DEVICE void fail_if(bool condition) { failed_ |= condition; }

  ATTENTILE_DEVICE void report(const Call& call, int sequence, int value_head) const {
    if (failed_ || marks_ != 0) call.raise_flag(sequence, value_head);
  }

 private:
  uint32_t marks_ = 0;
  bool failed_ = false;
};

// Rows past the chunk's tokens, columns past the features and an absent tensor read as zeros, and
// are not written.
template <typename Element>
class ChunkRows {
  using Stored = StoredTile<Element>;
  using Row = typename Stored::Row;

 public:
  // Tile 0 starts at row `first_row` of the chunk.
  ATTENTILE_DEVICE ChunkRows(const Rows& tensor, const Chunk& chunk, int head, int features,
                             int first_row = 0)
      : first_(held(tensor.row<Element>(chunk.item, head, chunk.first + first_row + row_of(0)) +
                    lane_index() % 4 * kSlots)),
        stride_(tensor.strides.row),
        rows_left_(tensor.present() ? chunk.count - first_row - row_of(0) : 0),
        features_left_(features - lane_index() % 4 * kSlots) {}

  ATTENTILE_DEVICE Stored load(int step, int tile = 0) const {
    Stored stored{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has(step, tile, half)) stored.rows[half] = __ldg(at(step, tile, half));
    }
    return stored;
  }

  ATTENTILE_DEVICE void store(int step, int tile, const Tile& values, Watch& watch) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int slot) { return values[value_at(half, slot)]; };
      Row row;
      if constexpr (Stored::kWide) {
        row = {value(0), value(1), value(2), value(3)};
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) watch.add(value(slot));
      } else {
        row = {pack_pair<Element>(value(0), value(1)), pack_pair<Element>(value(2), value(3))};
        watch.add_word<Element>(row.x);
        watch.add_word<Element>(row.y);
      }
      Row* const target = held(at(step, tile, half));
      if (has(step, tile, half)) *target = row;
    }
  }

  // Brings tile 0 of every step into the L2 cache. The four lanes of a row take a line each.
  ATTENTILE_DEVICE void prefetch() const {
    constexpr int kLineSteps = 128 / (kTileSize * sizeof(Element));
#pragma unroll 1
    for (int step = lane_index() % 4 * kLineSteps; has(step, 0, 0); step += 4 * kLineSteps) {
      prefetch_line(at(step, 0, 0), true);
      prefetch_line(at(step, 0, 1), has(step, 0, 1));
    }
  }

 private:
  ATTENTILE_DEVICE bool has(int step, int tile, int half) const {
    return tile * kTileSize + half * 8 < rows_left_ && step * kTileSize < features_left_;
  }

  ATTENTILE_DEVICE Row* at(int step, int tile, int half) const {
    return reinterpret_cast<Row*>(first_ + (tile * kTileSize + half * 8) * stride_ +
                                  step * kTileSize);
  }

  Element* first_;
  int64_t stride_;
  int rows_left_;
  int features_left_;
};

// Calls use(rows) for feature_log_decay or its gradient, which is float32 or of the type Element.
template <typename Element, typename Use>
ATTENTILE_DEVICE auto with_decay_rows(const Call& call, const Rows& tensor, const Chunk& chunk,
                                      int head, int first_row, Use use) {
  if (std::is_same_v<Element, float> || tensor.type == ElementType::float32) {
    return use(ChunkRows<float>(tensor, chunk, head, call.key_features, first_row));
  }
  return use(ChunkRows<Element>(tensor, chunk, head, call.key_features, first_row));
}

}  // namespace attentile::cuda::delta_kernels::portable
