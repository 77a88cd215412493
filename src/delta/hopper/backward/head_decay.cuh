// The gradients of q, k and the decay, where a head has one decay or none.
#pragma once

#include "base/cuda/tile/prefix_sum.cuh"
#include "delta/hopper/backward/value_sums.cuh"

namespace attentile::cuda::delta_kernels::backward {

// It sums over the value heads of a group.
//
// The decay of token t has a part in all that is written before t and read from t on. Its gradient
// is made of just those terms, so a strong decay gives a small gradient, and not the rounding noise
// of terms that cancel.
template <typename Element>
class HeadDecayGradients {
 public:
  static constexpr bool kFeatureDecay = false;
  using Sums = ValueSums<Element, false>;

  ATTENTILE_DEVICE void add_head(const HeadWork& work, Sums& sums) {
    float up_to[kThreadRows] = {};
    add_state_terms(work, sums, up_to);
    sums.use_diagonal(work);  // whose branches keep ptxas from mixing the steps around it
    weigh_scores(work, sums.scores, up_to);
    const bool split = warp_uniform(work.numbers.sweep.split) != 0;
    if (split) store_tile(work.scores(work.group, 1), piece_of<Element>(sums.scores, 1));
    store_tile(work.scores(work.group, 0), piece_of<Element>(sums.scores, 0));
    // Apart from the sums, which then need not lie in neighbouring registers.
    Accumulator<64> to_q = {};
    Accumulator<64> to_k = {};
    meet_other_group();
#pragma unroll 1
    for (int piece = split ? 1 : 0; piece >= 0; --piece) {
      const uint32_t of_queries = work.scores(0, piece);
      const uint32_t of_keys = work.scores(1, piece);
      const OverRows q{work.input_panel(0)};
      const OverRows k{work.input_panel(1)};
      if (work.makes(0)) start_product<Element>(to_q, Into::add, OverColumns<>{of_queries}, k);
      if (work.makes(1)) {
        start_product<Element>(to_k, Into::add, OverRows{of_queries}, q);
        start_product<Element>(to_k, Into::add, OverColumns<>{of_keys}, k);
        start_product<Element>(to_k, Into::add, OverRows{of_keys}, k);
      }
      if (piece == 0 && work.group == 0 && group_warp() == 0) write_decay_gradient(work);
      to_k.finish();
      to_q.pin_all();
    }
#pragma unroll
    for (int i = 0; i < Accumulator<64>::kValues; ++i) {
      gradients_[0].values[i] += to_q.values[i];
      gradients_[1].values[i] += to_k.values[i];
    }
  }

  // Leaves the gradients in place of the scores.
  ATTENTILE_DEVICE void stage(const HeadWork& work) {
    const float loss = 1 / gain(work);
#pragma unroll
    for (int x = 0; x < 2; ++x) {
      gradients_[x].for_each([&](float& value, int, int) { value *= loss; });
      if (work.makes(x))
        store_tile(work.scores(x, work.panel()), piece_of<Element>(gradients_[x], 0));
      gradients_[x].clear();
    }
  }

 private:
  // The scores' gradients hold two norms, so in float16 long keys would push them out of range.
  // All sums are kept times this, which is the same for the heads of a group.
  static ATTENTILE_DEVICE float gain(const HeadWork& work) {
    if constexpr (std::is_same_v<Element, BFloat16>) return 1;
    return fmaxf(1, fast_reciprocal(work.numbers.norms[1][0]));
  }

  // Adds the rows, times their factors, to the gradient of q or k, and their products with that
  // input's rows to `dots`.
  ATTENTILE_DEVICE void add_rows(const HeadWork& work, const Accumulator<64>& terms,
                                 const float* factors, int x, float (&dots)[kThreadRows]) {
    const float own[] = {factors[thread_row(0)] * gain(work), factors[thread_row(1)] * gain(work)};
    const BlockAddresses blocks(work.input_panel(x));
    float products[kThreadRows] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t words[4];
      load_matrices(words, blocks[step]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 pair = unpack_pair<Element>(words[i / 2]);
        const float term = terms.values[8 * step + i];
        products[i / 2 % 2] += term * (i % 2 == 0 ? pair.x : pair.y);
        gradients_[x].values[8 * step + i] += term * own[i / 2 % 2];
      }
    }
    gradients_[x].pin_all();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      dots[r] += products[r] * own[r];
      pin(dots[r]);
    }
  }

  ATTENTILE_DEVICE void add_state_terms(const HeadWork& work, const Sums& sums,
                                        float (&up_to)[kThreadRows]) {
    const SweepNumbers& numbers = work.numbers.sweep;
    float after[kThreadRows] = {};
    if (work.makes(0)) add_rows(work, sums.of_queries, numbers.query_in, 0, up_to);
    if (work.makes(1)) {
      add_rows(work, sums.of_readers, numbers.write[1], 1, up_to);
      add_rows(work, sums.of_writers, numbers.write[0], 1, after);
    }
    write_row_totals(work.shared.after[work.group], after);
    const float carried = warp_total(sums.carried[0] + sums.carried[1]);
    if (lane_index() == 0)
      work.shared.everywhere[work.group * kGroupWarps + group_warp()] = carried;
  }

  static ATTENTILE_DEVICE void write_row_totals(float* totals, const float (&parts)[kThreadRows]) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float total = row_total(parts[r]);
      if (lane_index() % 4 == 0) totals[thread_row(r)] = total;
    }
  }

  // A pair's term counts for the tokens up to its row, less those up to its column.
  static ATTENTILE_DEVICE void weigh_scores(const HeadWork& work, Accumulator<64>& gradients,
                                            float (&up_to)[kThreadRows]) {
    Accumulator<64> scores;
    start_product<Element>(scores, Into::overwrite, work.inputs[work.group].over_columns(),
                           work.inputs[1].over_columns());
    const float readers[] = {work.reader(thread_row(0)) * gain(work),
                             work.reader(thread_row(1)) * gain(work)};
    const PairDecays decays(work.numbers);
    const Diagonal diagonal;
    gradients.for_each([&](float& value, int r, int column) {
      const float factor = column_entry(work.numbers.writer, column) * decays.at(r, column);
      value = column <= diagonal.column(r) - work.group ? value * readers[r] * factor : 0;
    });
    scores.finish();
    float columns[16] = {};
    scores.for_each([&](float score, int r, int column) {
      const float term = column < diagonal.column(r) ? score * gradients.at(r, column) : 0;
      up_to[r] += term;
      columns[column / 8 * 2 + column % 2] += term;
    });
    write_row_totals(work.shared.up_to[work.group], up_to);
    float* const own = work.shared.warp_terms[work.group * kGroupWarps + group_warp()];
    reinterpret_cast<float2*>(own)[lane_index()] = column_totals(columns);
  }

  // For one warp. A lane takes two tokens, and for the sums from the end the lanes are reversed.
  static ATTENTILE_DEVICE void write_decay_gradient(const HeadWork& work) {
    if (!work.round.call.grad_log_decay.present()) return;
    const GradientShared& shared = work.shared;
    const int lane = lane_index();
    const auto total = [](const auto& parts, int pair) {
      float2 sum = {};
      for (const auto& part : parts) {
        sum.x += part[2 * pair];
        sum.y += part[2 * pair + 1];
      }
      return sum;
    };
    const int mirror = kWarpThreads - 1 - lane;
    const float2 rows = total(shared.up_to, mirror);
    const float2 columns = total(shared.warp_terms, mirror);
    const float second = rows.y - columns.y;
    const float from_first = warp_running_sum(rows.x - columns.x + second);
    const float later = __shfl_up_sync(kWholeWarp, from_first, 1);
    const float from_second = second + (lane > 0 ? later : 0);
    const float2 after = total(shared.after, lane);
    const float earlier = __shfl_up_sync(kWholeWarp, warp_running_sum(after.x + after.y), 1);
    const float before = lane > 0 ? earlier : 0;
    const float sums[] = {before + __shfl_sync(kWholeWarp, from_first, mirror),
                          before + after.x + __shfl_sync(kWholeWarp, from_second, mirror)};
    float carried = 0;
    for (const float part : shared.everywhere) carried += part;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      const float gradient = carried * work.numbers.sweep.carry[0] + sums[i] / gain(work);
      work.write_gate(work.round.call.grad_log_decay, token,
                      work.numbers.log_decay[token] > kResetLogDecay ? gradient : 0);
    }
    __syncwarp();
  }

  Accumulator<64> gradients_[2] = {};  // of q and k
};

}  // namespace attentile::cuda::delta_kernels::backward
