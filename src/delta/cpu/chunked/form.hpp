// The chunked form of the recurrence, for a whole chunk whose tokens have one decay for all rows.
//
// With G[t, s] the product of the decays after token s up to token t, the state at t is what is
// left of the chunk's first state, plus G[t, s] k_s u_s^T for each s <= t. So all is matrix
// products, which store the state once for each chunk instead of each token. But they hide later
// tokens by multiplying them by zero. Each step therefore gives up if it finds anything that is not
// finite, before it changes the state, and leaves the work to the recurrence.
#pragma once

#include "delta/cpu/chunked/product.hpp"
#include "delta/cpu/key_gradients.hpp"
#include "delta/cpu/rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

class ChunkedForm {
 public:
  enum class Use : uint8_t { state, results, gradients };

  // `swept` is the state or the gradient that is to go through the chunk. `slab` has room for a
  // column for each token, and a row for each feature of either kind.
  ChunkedForm(const Chunk<float>& chunk, Use use, const PanelState<float>& swept, float* slab,
              Lookahead& ahead)
      : chunk_(chunk), products_(chunk, ahead), slab_{slab, kTokens} {
    // The tokens' own factors use only the first vector of errors.
    find_decays(swept.decay_errors()[kWidth]);
    transpose_into_slab(chunk.k, chunk.features);
    multiply_by_slab(chunk.k, chunk.features, key_scores_);
    invert(use == Use::gradients);
    if (use == Use::state) return;
    multiply_by_slab(chunk.q, chunk.features, query_scores_);
    decay_pairs(query_scores_, query_weights_);
  }

  // As sweep_panel. `out` is null if there are no results, and `values` then gets the errors.
  bool sweep(Rows<float> state, Rows<float> values, Rows<float> out) const {
    if (!is_damped_) return false;
    const int64_t columns = state.pitch;
    alignas(kCacheLineBytes) float buffers[2][kTokens * kPanelColumns];
    const Rows<float> errors{buffers[0], columns};
    const Rows<float> updates{buffers[1], columns};
    products_.blend(token_rows(chunk_.k, chunk_.features), state, columns,
                    {updates, {values.data, values.pitch}, -1, since_start_});
    products_.set(errors, inverse_.lower(), updates, columns, minus_ones_);
    if (!all_finite(errors.data, 1, kTokens * columns, 0)) return false;
    scale_rows(errors, chunk_.beta, updates, columns);
    if (out.data != nullptr) {
      products_.set(out, token_rows(chunk_.q, chunk_.features), state, columns, since_start_);
      products_.add(out, query_weights_.lower(), updates, columns);
      if (!all_finite(out.data, kTokens, columns, out.pitch)) return false;
    } else {
      scale_rows(errors, chunk_.ones, values, columns);
    }
    scale_rows(updates, to_end(), updates, columns);
    products_.add(state, feature_rows(chunk_.k, kTokens), updates, columns, across());
    return true;
  }

  // As sweep_panel_back.
  bool sweep_back(Rows<float> gradient, Rows<float> grad_out, Rows<float> grad_updates) const {
    if (!is_damped_) return false;
    const int64_t columns = gradient.pitch;
    alignas(kCacheLineBytes) float buffer[2 * kTokens * kPanelColumns];
    const Rows<float> by_query{buffer, columns};
    const Rows<float> by_key = by_query.from(kTokens, 0);
    products_.set(by_key, token_rows(chunk_.k, chunk_.features), gradient, columns, to_end());
    products_.add(by_key, query_weights_.transposed(), grad_out, columns);
    products_.set(grad_updates, inverse_.transposed(), by_key, columns);
    if (!all_finite(grad_updates.data, kTokens, columns, grad_updates.pitch)) return false;
    float factors[kTokens];
    for (int64_t at = 0; at < kTokens; at += kWidth) {
      store(factors + at, -load(since_start_ + at) * load(chunk_.beta + at));
    }
    scale_rows(grad_out, since_start_, by_query, columns);
    scale_rows(grad_updates, factors, by_key, columns);
    // The rows of k follow those of q.
    products_.add(gradient, feature_rows(chunk_.q, 2 * kTokens), by_query, columns, across());
    return true;
  }

 protected:
  using V = Vector<float>;
  static constexpr int64_t kPanelColumns = kPanelVectors * kWidth;

  static V token_numbers(int64_t first) {
    V numbers{};
    for (int lane = 0; lane < kWidth; ++lane) numbers[lane] = static_cast<float>(lane);
    return numbers + static_cast<float>(first);
  }

  // The decay from each token to the chunk's end, and that across the whole chunk.
  const float* to_end() const { return decays_[kTokens - 1]; }
  float across() const { return since_start_[kTokens - 1]; }

  void transpose_into_slab(Rows<float> rows, int64_t columns) const {
    for (int64_t token = 0; token < kTokens; token += kWidth) {
      for (int64_t at = 0; at < columns; at += kWidth) {
        transpose_square(rows.from(token, at), slab_.from(at, token));
      }
    }
  }

  // The products of pairs of tokens, on and below the diagonal at least. The rest are zeros.
  void multiply_by_slab(Rows<float> rows, int64_t depth, Square& result) const {
    constexpr int64_t kBand = 16;
    for (int64_t first = 0; first < kTokens; first += kBand) {
      const int64_t end = first + kBand;
      products_.set(result.rows().from(first, 0), {{rows[first], rows.pitch, 1}, kBand, depth},
                    slab_, end);
      for (int64_t row = first; row < end; ++row) fill_zeros(result[row] + end, kTokens - end);
    }
  }

  void decay_pairs(const Square& pairs, Square& result) const {
    for (int64_t at = 0; at < kTokens * kTokens; at += kWidth) {
      store(result.data + at, load(pairs.data + at) * load(decays_.data + at));
    }
  }

  const Chunk<float>& chunk_;
  Products products_;
  Rows<float> slab_;
  Square decays_;               // G, with zeros above the diagonal
  Square key_scores_;           // k_t . k_s
  Square query_scores_;         // q_t . k_s
  float since_start_[kTokens];  // the product of the decays up to each token

 private:
  Left feature_rows(Rows<float> rows, int64_t depth) const {
    return {{rows.data, 1, rows.pitch}, chunk_.features, depth};
  }

  static void scale_rows(Rows<float> from, const float* factors, Rows<float> to, int64_t columns) {
    for (int64_t token = 0; token < kTokens; ++token) {
      for (int64_t at = 0; at < columns; at += kWidth) {
        store(to[token] + at, load(from[token] + at) * factors[token]);
      }
    }
  }

  // As in decay_factor, the decay across a chunk makes up for the `error` of the one before.
  void find_decays(float& error) {
    // Any less would make denormal weights, which many processors take a hundred cycles over.
    constexpr float kFaint = 0x1p-110F;
    double product = 1.0 + error;
    for (int64_t token = 0; token < kTokens; ++token) {
      const float decay = *chunk_.decay[token];
      product *= decay;
      since_start_[token] = product < __FLT_MIN__ ? 0 : static_cast<float>(product);
      minus_ones_[token] = -1;
      for (int64_t at = 0; at < kTokens; at += kWidth) {
        const V before = token == 0 ? V{} : load(decays_[token - 1] + at) * decay;
        const auto is_own = token_numbers(at) == static_cast<float>(token);
        store(decays_[token] + at, is_own ? splat(1.0F) : before < kFaint ? V{} : before);
      }
    }
    error = product > 0.5 ? static_cast<float>(product / across() - 1) : 0;
  }

  // The errors are G (I + L)^-1 times the values less what the first state holds for their keys,
  // elementwise in G, where L[t, s] = (k_t . k_s) beta_s below the diagonal. With beta_t instead,
  // the transpose leads likewise to the gradients of the updates.
  void invert(bool with_own_beta) {
    fill_zeros(inverse_.data, kTokens * kTokens);
    for (int64_t token = 0; token < kTokens; ++token) inverse_[token][token] = 1;
    for (int64_t source = 0; source < kTokens; ++source) {
      for (int64_t at = 0; at <= source; at += kWidth) {
        const V row = load(inverse_[source] + at);
        for (int64_t token = source + 1; token < kTokens; ++token) {
          const float link =
              key_scores_[token][source] * chunk_.beta[with_own_beta ? token : source];
          store(inverse_[token] + at, multiply_add(splat(-link), row, load(inverse_[token] + at)));
        }
      }
    }
    decay_pairs(inverse_, inverse_);
    // A repeated key with a beta near 2 flips the state to and fro. The rounding error of its score
    // would then add up from token to token, which the recurrence's errors do not.
    constexpr float kMostSquaresOfRow = 6;
    is_damped_ = dot(inverse_.data, inverse_.data, kTokens * kTokens) < kMostSquaresOfRow * kTokens;
  }

  Square inverse_;
  Square query_weights_;
  float minus_ones_[kTokens];
  bool is_damped_ = false;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
