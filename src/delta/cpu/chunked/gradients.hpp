// The gradients of q, k and the decay in the chunked form.
#pragma once

#include "delta/cpu/chunked/form.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

class ChunkedGradients : public ChunkedForm {
 public:
  ChunkedGradients(const Chunk<float>& chunk, const PanelState<float>& gradient, float* slab,
                   Lookahead& ahead)
      : ChunkedForm(chunk, Use::gradients, gradient, slab, ahead) {}

  // `start` is the state before the chunk, and `end` its gradient after it. This sets the rows of q
  // and k, and spoils those of the decay. It returns false if a result is not finite.
  bool find(const PanelState<float>& start, const PanelState<float>& end,
            const KeyGradients<float>& rows, float* grad_log_decay) {
    const int64_t features = chunk_.features;
    const float through_chunk = across() * inner_product(start, end);
    const Rows<float> as_read = rows.log_decay;
    multiply_by_state(start, since_start_,
                      {{rows.grad_out, rows.q}, {rows.grad_predicted, as_read}});
    multiply_by_state(end, to_end(), {{rows.updates, rows.k}});
    for (int64_t token = 0; token < kTokens; ++token) {
      from_start_[token] = dot<float>(chunk_.q[token], rows.q[token], features) +
                           dot<float>(chunk_.k[token], as_read[token], features);
      leaving_[token] = dot<float>(chunk_.k[token], rows.k[token], features);
      for (int64_t at = 0; at < features; at += kWidth) {
        add_to(rows.k[token] + at, load(as_read[token] + at));
      }
    }

    transpose_into_slab(rows.updates, start.columns);
    multiply_by_slab(rows.grad_out, start.columns, by_query_);
    multiply_by_slab(rows.grad_predicted, start.columns, by_key_);
    sum_crossing_pairs(through_chunk, grad_log_decay);
    products_.add(rows.q, by_query_.lower(), chunk_.k, features);
    products_.add(rows.k, by_query_.transposed(), chunk_.q, features);
    products_.add(rows.k, by_key_.lower(), chunk_.k, features);
    products_.add(rows.k, by_key_.transposed(), chunk_.k, features);
    return all_finite(grad_log_decay, 1, kTokens, 0) &&
           all_finite(rows.q.data, kTokens, features, rows.q.pitch) &&
           all_finite(rows.k.data, kTokens, features, rows.k.pitch);
  }

 private:
  struct Product {
    Rows<float> left;
    Rows<float> result;
  };

  static float inner_product(const PanelState<float>& a, const PanelState<float>& b) {
    // The rows are a multiple of 16, so four sums can run side by side.
    V sums[4] = {};
    const int64_t count = a.decay_errors() - a.data;
    for (int64_t first = 0; first < count; first += 4 * kWidth) {
      ATTENTILE_UNROLL
      for (int part = 0; part < 4; ++part) {
        const int64_t at = first + part * kWidth;
        sums[part] = multiply_add(load(a.data + at), load(b.data + at), sums[part]);
      }
    }
    return total_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // result = diag(factors) left state^T, for which the state is transposed a few rows at a time.
  template <int kCount>
  void multiply_by_state(const PanelState<float>& state, const float* factors,
                         const Product (&products)[kCount]) const {
    for (int64_t first = 0; first < chunk_.features; first += kTokens) {
      const int64_t count = smaller(kTokens, chunk_.features - first);
      state.for_each_vector([&](int64_t column, Rows<float> rows) {
        for (int64_t at = 0; at < count; at += kWidth) {
          transpose_square(rows.from(first + at, 0), slab_.from(column, at));
        }
      });
      for (const auto& [left, result] : products) {
        products_.set(result.from(0, first), token_rows(left, state.columns), slab_, count,
                      factors);
      }
    }
  }

  // The decay of token t multiplies all that passes from before t to t or later. This also turns
  // by_query_ and by_key_ into the weights of the pairs.
  void sum_crossing_pairs(float from_earlier_chunks, float* grad_log_decay) {
    for (int64_t token = kTokens - 1; token >= 0; --token) {
      from_earlier_chunks += from_start_[token];
      V crossing{};
      for (int64_t at = 0; at < kTokens; at += kWidth) {
        const auto is_earlier = token_numbers(at) < static_cast<float>(token);
        const V decay = load(decays_[token] + at);
        const V by_query = load(by_query_[token] + at) * decay;
        const V by_key = is_earlier ? load(by_key_[token] + at) * decay : V{};
        store(by_query_[token] + at, by_query);
        store(by_key_[token] + at, by_key);
        add_to(leaving_ + at, multiply_add(by_query, load(query_scores_[token] + at),
                                           by_key * load(key_scores_[token] + at)));
        crossing += is_earlier ? load(leaving_ + at) : V{};
      }
      grad_log_decay[token] = from_earlier_chunks + total_of(crossing);
    }
  }

  Square by_query_;            // grad_out_t . u_s
  Square by_key_;              // grad_predicted_t . u_s
  float from_start_[kTokens];  // what the first state gives the loss through each token
  float leaving_[kTokens];     // what each token gives it through the tokens summed so far
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
