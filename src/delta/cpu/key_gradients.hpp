// The gradients of q, k and the decays, which are sums over the columns of the state.
//
// Once the updates and their gradients are known, every element of the state and of its gradient
// evolves by itself. So a tile of both stays in registers for a whole chunk, with the key features
// along the lanes, where the sums need no shuffle.
#pragma once

#include "base/cpu/simd/shuffle.hpp"
#include "delta/cpu/recurrence.hpp"
#include "delta/cpu_plan.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

template <typename Real>
inline constexpr int kTileColumns = kVectorBytes == 64 ? 8 : smaller<int>(kLanes<Real>, 4);

// A row for each token of a chunk.
template <typename Real>
struct KeyGradients {
  // Given, with the value features.
  Rows<Real> grad_out;
  Rows<Real> updates;
  Rows<Real> grad_predicted;
  // Added to, with the key features.
  Rows<Real> q;
  Rows<Real> k;
  Rows<Real> log_decay;
};

template <typename Real>
ATTENTILE_INLINE void add_to(Real* target, Vector<Real> term) {
  store(target, load(target) + term);
}

// `start` is the tile of the state before the chunk, and `end` that of its gradient after it.
template <bool kCorrects, typename Real>
[[gnu::noinline]] void add_tile(const Chunk<Real>& given_chunk, const KeyGradients<Real>& given,
                                int64_t row, int64_t column, const Real* start, const Real* end) {
  using V = Vector<Real>;
  constexpr int kColumns = kTileColumns<Real>;
  // Copies, which no store can change. All rows of one kind have one pitch.
  const Chunk<Real> chunk = given_chunk;
  const KeyGradients<Real> sums = given;
  V decayed[delta::kCpuChunkTokens][kColumns];
  V tile[kColumns];

  ATTENTILE_UNROLL
  for (int at = 0; at < kColumns; ++at) tile[at] = load(start + at * kLanes<Real>);
  for (int64_t token = 0; token < chunk.tokens;
       ++token, row += chunk.k.pitch, column += sums.updates.pitch) {
    const V decay = load(chunk.decay.data + row);
    const V k = load(chunk.k.data + row);
    if (chunk.resets(token)) [[unlikely]] {
      ATTENTILE_UNROLL
      for (V& each : tile) each = unless_reset(decay, each);
    }
    V grad_q{};
    ATTENTILE_UNROLL
    for (int at = 0; at < kColumns; ++at) {
      decayed[token][at] = tile[at] * decay;
      tile[at] = multiply_add(k, splat(sums.updates.data[column + at]), decayed[token][at]);
      grad_q = multiply_add(tile[at], splat(sums.grad_out.data[column + at]), grad_q);
    }
    add_to(sums.q.data + row, grad_q);
  }

  ATTENTILE_UNROLL
  for (int at = 0; at < kColumns; ++at) tile[at] = load(end + at * kLanes<Real>);
  for (int64_t token = chunk.tokens - 1; token >= 0; --token) {
    row -= chunk.k.pitch;
    column -= sums.updates.pitch;
    const V decay = load(chunk.decay.data + row);
    const V k = load(chunk.k.data + row);
    const V q = load(chunk.q.data + row);
    V as_written{};
    V as_read{};
    V grad_decay{};
    ATTENTILE_UNROLL
    for (int at = 0; at < kColumns; ++at) {
      V gradient = multiply_add(q, splat(sums.grad_out.data[column + at]), tile[at]);
      as_written = multiply_add(gradient, splat(sums.updates.data[column + at]), as_written);
      if constexpr (kCorrects) {
        const V grad_predicted = splat(sums.grad_predicted.data[column + at]);
        as_read = multiply_add(decayed[token][at], grad_predicted, as_read);
        gradient = multiply_add(k, grad_predicted, gradient);
      }
      grad_decay = multiply_add(gradient, decayed[token][at], grad_decay);
      tile[at] = gradient * decay;
    }
    if (chunk.resets(token)) [[unlikely]] {
      ATTENTILE_UNROLL
      for (V& each : tile) each = unless_reset(decay, each);
      grad_decay = unless_reset(decay, grad_decay);
    }
    add_to(sums.k.data + row, as_written + as_read);
    add_to(sums.log_decay.data + row, grad_decay);
  }
}

// Of as many rows and columns as a vector has lanes.
template <typename Real>
void transpose_square(Rows<Real> from, Rows<Real> to) {
  Vector<Real> square[kLanes<Real>];
  ATTENTILE_UNROLL
  for (int lane = 0; lane < kLanes<Real>; ++lane) square[lane] = load(from[lane]);
  transpose<Real>(square);
  ATTENTILE_UNROLL
  for (int lane = 0; lane < kLanes<Real>; ++lane) store(to[lane], square[lane]);
}

// `start` is the state before the chunk, and `end` holds its gradient after it, laid out alike.
template <typename Real>
void find_key_gradients(const Chunk<Real>& chunk, bool corrects, const PanelState<Real>& start,
                        Real* end, const KeyGradients<Real>& sums) {
  for (const Rows<Real>* rows : {&sums.q, &sums.k, &sums.log_decay}) {
    fill_zeros(rows->data, chunk.tokens * rows->pitch);
  }
  auto* const add = corrects ? add_tile<true, Real> : add_tile<false, Real>;
  for (int64_t row = 0; row < chunk.features; row += kLanes<Real>) {
    start.for_each_vector([&](int64_t column, Rows<Real> rows) {
      alignas(kVectorBytes) Real state[kLanes<Real> * kLanes<Real>];
      alignas(kVectorBytes) Real gradient[kLanes<Real> * kLanes<Real>];
      transpose_square(rows.from(row, 0), {state, kLanes<Real>});
      transpose_square<Real>({end + (rows[row] - start.data), rows.pitch},
                             {gradient, kLanes<Real>});
      const int64_t count = smaller(kLanes<Real>, start.columns - column);
      for (int64_t at = 0; at < count; at += kTileColumns<Real>) {
        add(chunk, sums, row, column + at, state + at * kLanes<Real>, gradient + at * kLanes<Real>);
      }
    });
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
