// Softcap, bias, ALiBi, a mask and dropout on a tile of scores. `kKeyMajor` says that the tile's
// rows are keys and its columns queries.
#pragma once

#include <cstdint>

#include "attention/gpu/modifiers.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/shared_tile.cuh"

namespace attentile::cuda::hopper {

// The bias of kQueries x kKeys scores. It has room for float32; 16 bits fill the first half.
template <int kQueries, int kKeys>
struct BiasTile {
  SharedTile<kQueries, 2 * kKeys> storage;

  // For one thread.
  template <int kStages>
  ATTENTILE_DEVICE void load(const CUtensorMap& map, const ScoreModifiers& modifiers,
                             const RowSpan& queries, int first_key, Ring<kStages>& ring,
                             uint32_t item) {
    const int units = modifiers.bias.type == ElementType::float32 ? 2 : 1;
    const int panels = ceil_div(units * kKeys, kPanelColumns);
    Barrier& done = ring.expect(item, panels * sizeof(storage.panels[0]));
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      copy_box(
          storage.panels[panel], map,
          {units * first_key + panel * kPanelColumns, queries.first, queries.head, queries.item},
          done);
    }
  }

  // The warpgroup's rows start at `first_row` of the tile's queries, or keys.
  template <typename Element, bool kKeyMajor, int kColumns>
  ATTENTILE_DEVICE void add_to(Accumulator<kColumns>& logits, int first_row,
                               const ScoreModifiers& modifiers) const {
    if (modifiers.bias.type == ElementType::float32) {
      const unsigned own_row = first_row + thread_row(0);
      logits.for_each([&](float& logit, int r, int column) {
        const unsigned row = own_row + 8 * r;
        column += thread_first_column();
        const unsigned query = kKeyMajor ? column : row;
        const unsigned key = kKeyMajor ? row : column;
        const unsigned char* const vector =
            storage.panels[0] + swizzled_offset(kQueries, query, key / 4);
        logit = Bias{reinterpret_cast<const float*>(vector)[key % 4]}.apply(logit);
      });
      return;
    }
    const unsigned lane = lane_index();
    const unsigned warp_row = first_row + threadIdx.x % kGroupThreads / kWarpThreads * 16;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t words[4];
      if constexpr (kKeyMajor) {
        const int offset =
            swizzled_offset(kQueries, lane / 16 * 8 + lane % 8, warp_row / 8 + lane / 8 % 2);
        load_transposed_matrices(words, storage.address() + offset + step * 16 * kPanelRowBytes);
      } else {
        load_matrices(words, storage.address() + swizzled_offset(kQueries, warp_row + lane % 16,
                                                                 2 * step + lane / 16));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<Element>(words[i]);
        float* const two = logits.values + step * 8 + i * 2;
        two[0] = Bias{pair.x}.apply(two[0]);
        two[1] = Bias{pair.y}.apply(two[1]);
      }
    }
  }
};

// Caps logits, and keeps the derivatives in float16: they lie in [0, 1], and registers are short.
template <int kColumns>
class SoftcapTile {
 public:
  ATTENTILE_DEVICE void apply(Accumulator<kColumns>& logits, const ScoreModifiers& modifiers) {
    if (!modifiers.softcap.present()) return;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const Capped first = modifiers.softcap.apply_quickly(logits.values[2 * i]);
      const Capped second = modifiers.softcap.apply_quickly(logits.values[2 * i + 1]);
      logits.values[2 * i] = first.logit;
      logits.values[2 * i + 1] = second.logit;
      derivatives_[i] = pack_pair<Float16>(first.derivative, second.derivative);
    }
  }

  ATTENTILE_DEVICE void differentiate(Accumulator<kColumns>& gradients,
                                      const ScoreModifiers& modifiers) const {
    if (!modifiers.softcap.present()) return;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const float2 pair = unpack_pair<Float16>(derivatives_[i]);
      gradients.values[2 * i] *= pair.x;
      gradients.values[2 * i + 1] *= pair.y;
    }
  }

 private:
  uint32_t derivatives_[kColumns / 4] = {};
};

// The warpgroup's first query and first key.
struct Corner {
  int item;
  int head;
  int query;
  int key;
};

template <bool kKeyMajor, int kColumns>
ATTENTILE_DEVICE void apply_alibi(Accumulator<kColumns>& logits, const ScoreModifiers& modifiers,
                                  const Geometry& geometry, const Corner& corner) {
  if (!modifiers.alibi_slopes.present()) return;
  const float slope = alibi_slope(modifiers, corner.item, corner.head);
  constexpr int kSign = kKeyMajor ? -1 : 1;
  const auto distance = static_cast<float>(
      geometry.offset_of(corner.item) +
      (corner.query - corner.key + kSign * (thread_row(0) - thread_first_column())));
  logits.for_each([&](float& logit, int r, int column) {
    logit = Alibi{slope}.apply(logit, distance + static_cast<float>(kSign * (8 * r - column)));
  });
}

// Which keys of a tile each query sees, where the tile's rows are queries. The four threads that
// share a pair of rows work out the bits of 32 keys of one row each, and then ask each other.
template <int kKeys>
class ShownKeys {
 public:
  static ATTENTILE_DEVICE int own_row() { return thread_row(fresh_thread_index() % kThreadRows); }

  // `visible` is that of own_row(). If the tile is `masked`, its first key is a multiple of 16.
  // The keys after the first 64 lie `gap` further on.
  ATTENTILE_DEVICE void find(Range<int> visible, bool masked, const Geometry& geometry,
                             const Corner& corner, int gap = 0) {
#pragma unroll
    for (int i = 0; i < kOwnWords; ++i) {
      const int first =
          corner.key + (2 * i + fresh_thread_index() / kThreadRows % 2) * 32 + i * gap;
      const auto before = [&](int key) {
        return static_cast<uint32_t>((uint64_t{1} << clamped(key - first, 0, 32)) - 1);
      };
      words_[i] = before(visible.end) & ~before(visible.begin);
      if (!masked) continue;
      const auto mask_word = [&](unsigned key) {
        return geometry.mask_word(corner.item, corner.head, corner.query + own_row(), key / 32);
      };
      words_[i] &= kKeys % 32 == 0
                       ? mask_word(first)
                       : __funnelshift_r(mask_word(first), mask_word(first + 32), first);
    }
  }

  // Sets the other logits to -inf, whatever they were.
  ATTENTILE_DEVICE void hide_others(Accumulator<kKeys>& logits) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      // This thread's columns side by side, since bits turn into predicates a byte at a time.
      uint32_t shown = 0;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const uint32_t all = __shfl_sync(kWholeWarp, words_[word / 2], word % 2 * 2 + r, 4);
        shown |= (all >> thread_first_column() & 0x03030303U) << 2 * word;
      }
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const int column = bit % 8 / 2 * 32 + bit / 8 * 8 + bit % 2;
        if (column < kKeys && (shown & 1U << bit) == 0) logits.at(r, column) = -kInfinity;
      }
    }
  }

 private:
  static_assert(kKeys <= 4 * 32);
  static constexpr int kWords = ceil_div(kKeys, 32);
  static constexpr int kOwnWords = ceil_div(kWords, 2);
  uint32_t words_[kOwnWords];
};

// Dropout's hashes of a tile's keys, in shared memory. A thread finds those of its columns four at
// a time.
template <int kKeys>
class DropoutKeys {
 public:
  struct alignas(16) Four {
    DropoutKey keys[2][2];  // two neighbours, and the two that are eight further on
  };

  // For a whole warp.
  ATTENTILE_DEVICE void fill(int first_key) {
    const int lane = fresh_thread_index() % kWarpThreads;
#pragma unroll
    for (int first = 0; first < kKeys; first += kWarpThreads) {
      fours_[first / 16 + lane / 16][lane % 8 / 2].keys[lane / 8 % 2][lane % 2] =
          dropout_key(first_key + first + lane);
    }
    __syncwarp();
  }

  // This thread's, of the 16 keys from 16 * step on.
  ATTENTILE_DEVICE Four own(int step) const { return fours_[step][lane_index() % 4]; }

 private:
  static_assert(kKeys % kWarpThreads == 0);
  Four fours_[kKeys / 16][4];
};

// Dropout's state for this thread's two queries.
class RowDropout {
 public:
  ATTENTILE_DEVICE void begin(const ScoreModifiers& modifiers, const RowSpan& rows) {
    if (modifiers.dropout_seed == nullptr) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      rows_[r] = dropout_row(modifiers, rows.item, rows.head, rows.first + thread_row(r));
  }

  // Zeroes the dropped entries, and multiplies the others by dropout's gain.
  template <int kKeys>
  ATTENTILE_DEVICE void apply(Accumulator<kKeys>& tile, const ScoreModifiers& modifiers,
                              int first_key) const {
    if (modifiers.dropout_seed == nullptr) return;
    tile.for_each([&](float& value, int r, int column) {
      const int key = first_key + thread_first_column() + column;
      value = modifiers.dropout.apply(value, modifiers.dropout.keeps(rows_[r], dropout_key(key)));
    });
  }

  // Zeroes the dropped entries.
  template <typename Element, int kKeys>
  ATTENTILE_DEVICE void apply(Fragments<Element, kKeys>& tile, const Dropout& dropout,
                              const DropoutKeys<kKeys>& hashes) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const auto own = hashes.own(step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& word = tile.words[4 * step + i];
        const auto& row = rows_[i % kThreadRows];
        if (!dropout.keeps(row, own.keys[i / kThreadRows][0])) word &= 0xffff0000U;
        if (!dropout.keeps(row, own.keys[i / kThreadRows][1])) word &= 0x0000ffffU;
      }
    }
  }

 private:
  DropoutRow<uint32_t> rows_[kThreadRows] = {};
};

}  // namespace attentile::cuda::hopper
