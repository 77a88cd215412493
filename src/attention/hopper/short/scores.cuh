// Masks, modifiers and dropout on a warpgroup's scores, whose rows are queries in both passes.
#pragma once

#include <cstdint>

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/short/operands.cuh"

namespace attentile::cuda::hopper::short_rows {

// For the whole block, ahead of a barrier. A key's word depends on its position alone.
ATTENTILE_DEVICE void hash_dropout_keys(const Inputs& inputs) {
  if (inputs.modifiers.dropout_seed == nullptr) return;
  auto* const words = &in_shared<DropoutKey>(inputs.plan.shared.dropout_keys);
#pragma unroll 1
  for (int key = threadIdx.x; key < inputs.plan.key_tiles * kTile; key += blockDim.x)
    words[key] = dropout_key(key);
}

// This thread's part of the bias of kKeys keys. It is fetched while the scores are multiplied.
template <typename Element, int kKeys>
class BiasPart {
 public:
  ATTENTILE_DEVICE void fetch(const Inputs& inputs, int item, int head, int query, int first_key) {
    const Numbers& bias = inputs.modifiers.bias;
    if (!bias.present() || bias.type == ElementType::float32) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) vectors_[i] = read(inputs, item, head, query, first_key, i);
  }

  ATTENTILE_DEVICE void add_to(Accumulator<kKeys>& logits, const Inputs& inputs, int item, int head,
                               int query, int first_key) {
    const Numbers& bias = inputs.modifiers.bias;
    if (!bias.present()) return;
    const auto add = [&](int r, int column, float2 pair) {
      logits.at(r, column) = Bias{pair.x}.apply(logits.at(r, column));
      logits.at(r, column + 1) = Bias{pair.y}.apply(logits.at(r, column + 1));
    };
    if (bias.type == ElementType::float32) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const int key = first_key + thread_first_column();
        const float* const row = static_cast<const float*>(bias.data) +
                                 bias.strides.offset(item, head, query + 8 * r) + key;
        const int left = query + 8 * r < inputs.geometry.queries ? inputs.geometry.keys - key : 0;
#pragma unroll
        for (int column = 0; column < kKeys; column += 8) {
          add(r, column,
              column < left ? __ldg(reinterpret_cast<const float2*>(row + column)) : float2{});
        }
      }
      return;
    }
    // A thread has read eight neighbours, and needs two out of every eight.
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      uint4 vector = vectors_[i % kAhead];
      if (i + kAhead < kVectors)
        vectors_[i % kAhead] = read(inputs, item, head, query, first_key, i + kAhead);
      exchange(vector.x, vector.y, lane_index(), 1);
      exchange(vector.z, vector.w, lane_index(), 1);
      exchange(vector.x, vector.z, lane_index(), 2);
      exchange(vector.y, vector.w, lane_index(), 2);
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        add(i % kThreadRows, i / kThreadRows * 32 + j * 8, unpack_pair<Element>(words[j]));
    }
  }

 private:
  static constexpr int kVectors = kThreadRows * kKeys / 32;
  static constexpr int kAhead = smaller(kVectors, 4);

  static ATTENTILE_DEVICE uint4 read(const Inputs& inputs, int item, int head, int query,
                                     int first_key, int index) {
    const Numbers& bias = inputs.modifiers.bias;
    const int row = query + index % kThreadRows * 8;
    const int key = first_key + lane_index() % 4 * 8;
    const auto* const first = reinterpret_cast<const uint4*>(
        static_cast<const Element*>(bias.data) + bias.strides.offset(item, head, row) + key);
    const int left = row < inputs.geometry.queries ? inputs.geometry.keys - key : 0;
    return index / kThreadRows * 32 < left ? __ldg(first + index / kThreadRows * 4) : uint4{};
  }

  uint4 vectors_[kAhead];
};

// In float16: they lie in [0, 1], and registers are short.
template <int kKeys>
struct SoftcapDerivatives {
  uint32_t pairs[kKeys / 4] = {};

  ATTENTILE_DEVICE void apply(Accumulator<kKeys>& gradients) const {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float2 pair = unpack_pair<Float16>(pairs[i]);
      gradients.values[2 * i] *= pair.x;
      gradients.values[2 * i + 1] *= pair.y;
    }
  }
};

// This thread's two queries of a tile.
template <typename Element, ShortTier kTier>
struct QueryPair {
  const Inputs& inputs;
  const Sequence& sequence;
  int head;
  int query;  // the first of the two
  bool needs_mask_bits;
  Range<int> keys[kThreadRows];
  DropoutRow<uint32_t> dropout_rows[kThreadRows] = {};

  ATTENTILE_DEVICE void hash_dropout_rows() {
    if (!drops()) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      dropout_rows[r] = dropout_row(inputs.modifiers, sequence.item, head, query + 8 * r);
  }

  // Sets the scores of hidden keys to `hidden`, whatever they were.
  template <int kKeys>
  ATTENTILE_DEVICE void hide(Accumulator<kKeys>& scores, int first_key, float hidden) const {
    const bool has_mask = kTier >= masked && needs_mask_bits;
#pragma unroll
    for (int word = 0; word < kKeys / 32; ++word) {
      const int first = first_key + word * 32;
      const bool whole = keys[0].covers(first, 32) & keys[1].covers(first, 32);
      if (!has_mask && __all_sync(kWholeWarp, whole)) continue;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const auto from = [&](int key) {
          return static_cast<uint32_t>(~uint64_t{0} << clamped(key - first, 0, 32));
        };
        uint32_t shown = from(keys[r].begin) & ~from(keys[r].end);
        if (has_mask)
          shown &= inputs.geometry.mask_word(sequence.item, head, query + 8 * r,
                                             static_cast<unsigned>(first) / 32);
        shown >>= thread_first_column();
#pragma unroll
        for (int bit = 0; bit < 8; ++bit) {
          const int column = bit / 2 * 8 + bit % 2;
          if ((shown >> column & 1) == 0) scores.at(r, word * 32 + column) = hidden;
        }
      }
    }
  }

  template <int kKeys>
  ATTENTILE_DEVICE BiasPart<Element, kKeys> fetch_bias(int first_key) const {
    BiasPart<Element, kKeys> part{};
    if constexpr (kTier >= biased) part.fetch(inputs, sequence.item, head, query, first_key);
    return part;
  }

  // Turns products into logits.
  template <int kKeys>
  ATTENTILE_DEVICE void to_logits(Accumulator<kKeys>& scores, BiasPart<Element, kKeys>& bias,
                                  int first_key, SoftcapDerivatives<kKeys>& derivatives) const {
    const ScoreModifiers& modifiers = inputs.modifiers;
    if (kTier == general && modifiers.softcap.present()) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const auto cap = [&](float& score) {
          const float tangent = modifiers.softcap.quick_tangent(score, modifiers.scale);
          score = __fmul_rn(tangent, modifiers.softcap.cap);
          return modifiers.softcap.derivative(tangent);
        };
        derivatives.pairs[i] =
            pack_pair<Float16>(cap(scores.values[2 * i]), cap(scores.values[2 * i + 1]));
      }
    } else {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers.scale); });
    }
    if constexpr (kTier >= biased) {
      expose_overflow(scores, modifiers);
      bias.add_to(scores, inputs, sequence.item, head, query, first_key);
      if (kTier < general || !modifiers.alibi_slopes.present()) return;
      const Alibi alibi{alibi_slope(modifiers, sequence.item, head)};
      const auto distance = static_cast<float>(inputs.geometry.offset_of(sequence.item) +
                                               (query - first_key - thread_first_column()));
      scores.for_each([&](float& logit, int r, int column) {
        logit = alibi.apply(logit, distance + static_cast<float>(8 * r - column));
      });
    }
  }

  ATTENTILE_DEVICE bool drops() const {
    return kTier >= masked && inputs.modifiers.dropout_seed != nullptr;
  }

  // Calls visit(r, column, kept) for each score.
  template <int kKeys, typename Visit>
  ATTENTILE_DEVICE void draw_dropout(int first_key, Visit visit) const {
    const auto* const words = &in_shared<DropoutKey>(inputs.plan.shared.dropout_keys);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        visit(r, column,
              inputs.modifiers.dropout.keeps(dropout_rows[r],
                                             column_entry(words + first_key, column)));
      }
    }
  }
};

}  // namespace attentile::cuda::hopper::short_rows
