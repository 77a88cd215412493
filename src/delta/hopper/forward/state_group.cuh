// The sweep's warpgroups that hold the state and make the results.
//
// All matrices here are transposed, with a row for each feature of v. The state and the residuals R
// are then left operands, which the tensor cores take straight from registers.
#pragma once

#include "base/cuda/tile/warp_roles.cuh"
#include "delta/hopper/forward/slice_transfers.cuh"
#include "delta/hopper/forward/state_borders.cuh"

namespace attentile::cuda::delta_kernels::forward {

template <typename Element, int kFeatures, bool kFused>
class StateGroup {
  // Whether the group has the registers for the outputs while it still has the recalled values.
  static constexpr bool kRoomy = !kFused || kFeatures == 64;
  using State = Accumulator<kFeatures>;
  using Tokens = Fragments<Element, kChunkTokens>;

 public:
  ATTENTILE_DEVICE StateGroup(const Parameters& parameters, SweepTiles<kFeatures>& tiles,
                              SweepControl<kFeatures>& control, int group)
      : parameters_(parameters),
        call_(parameters.call),
        tiles_(tiles),
        control_(control),
        transfers_(parameters, tiles, control, group),
        group_(group) {}

  // `duties` moves the data. In step n it is told, in this order: started(n), when the first
  // product runs; rows_read(n), when q and k are no longer needed; all_started(n), when the last
  // product runs; and results_stored(n, count), when this warp's results have replaced its values.
  template <typename Duties>
  ATTENTILE_DEVICE void run(const Duties& duties) {
    for (unsigned n = 0; n < steps_;) {
      State state;
      borders(n).read(state);
      uint32_t check = 0;
      for (bool ends = false; !ends; ++n) ends = advance(state, check, n, duties);
      // What is not finite never leaves the state, so one look at the end finds it.
      float state_check = 0;
      state.for_each([&](float value, int, int) { state_check = fmaf(value, 0, state_check); });
      if ((check & 0x7fff7fff) != 0 || state_check != 0)
        call_.raise_flag(control_.step(n - 1).sequence, control_.step(n - 1).rows.head);
      borders(n - 1).write(state);
    }
  }

 private:
  // Returns whether the state must now be written.
  template <typename Duties>
  ATTENTILE_DEVICE bool advance(State& state, uint32_t& check, unsigned n, const Duties& duties) {
    const Place place{warp_};
    const int count = warp_uniform(control_.step(n).rows.count);
    const bool ends = warp_uniform(control_.step(n).end != Border::none);
    Fragments<Element, kFeatures> rounded;
    rounded.round_from(state);
    const Stage<kFeatures>& stage = tiles_.stages[control_.stages.wait(n)];
    const Weights<kFeatures>& weights = stage.weights;
    SquareTile& tile = transfers_.tile(n);

    Square recalled{};
    Square outputs{};
    start_product<Element>(recalled, Into::overwrite, rounded, stage.rows.k.over_columns());
    if constexpr (!kRoomy) decay(state, weights, place);
    duties.started(n);
    transfers_.wait_for_values(n);
    Tokens residuals;
    for_each_block(residuals, tile, place, [](uint32_t* words, uint32_t address) {
      load_transposed_matrices(words, address);
    });
    if constexpr (!kRoomy) recalled.finish();
    const auto key_factors = weights.key_factors.read(place);
    if constexpr (kRoomy) {
      recalled.finish();
      start_outputs(outputs, rounded, stage);
      transfers_.wait_for_values(n);  // see hold_back_wait; ptxas would also delay the start
    }
    subtract(residuals, recalled, key_factors);

    if constexpr (!kRoomy) {
      // The residuals wait in the values' place until the rounded state has freed its registers.
      for_each_block(residuals, tile, place,
                     [](uint32_t* words, uint32_t address) { store_matrices(address, words); });
      start_outputs(outputs, rounded, stage);
    }
    if constexpr (kRoomy) decay(state, weights, place);
    const auto query_factors = weights.query_factors.read(place);
    outputs.finish();
    if constexpr (!kRoomy)
      for_each_block(residuals, tile, place,
                     [](uint32_t* words, uint32_t address) { load_matrices(words, address); });
    duties.rows_read(n);
    query_factors.scale(outputs);
    if (count < kChunkTokens) clear_from(residuals, count, place);
    start_product<Element>(outputs, Into::add, residuals, weights.to_outputs.over_rows());
    start_product<Element>(state, Into::add, residuals, weights.to_state[0].over_rows());
    duties.all_started(n);
    outputs.template finish<1>();

    outputs.for_each([&](float& value, int, int) { value *= call_.scale; });
    Tokens results;
    results.round_from(outputs);
    if (count < kChunkTokens) clear_from(results, count, place);
    for_each_block(results, tile, place, [](uint32_t* words, uint32_t address) {
      store_transposed_matrices(address, words);
    });
#pragma unroll
    for (const uint32_t word : results.words) check = add_times_zero<Element>(check, word);
    duties.results_stored(n, count);
    state.finish();
    control_.stages.release(n);
    return ends;
  }

  static ATTENTILE_DEVICE void start_outputs(Square& outputs, Fragments<Element, kFeatures>& state,
                                             const Stage<kFeatures>& stage) {
    start_product<Element>(outputs, Into::overwrite, state, stage.rows.q.over_columns());
  }

  static ATTENTILE_DEVICE void decay(State& state, const Weights<kFeatures>& weights, Place place) {
    if constexpr (!kFused) {
      weights.decays.read(place).scale(state);
    } else {
      const float factor = weights.decays.fours[0].x;
      state.for_each([&](float& value, int, int) { value *= factor; });
    }
    state.pin_all();
  }

  ATTENTILE_DEVICE StateBorders<kFeatures> borders(unsigned n) const {
    return {parameters_, control_.step(n), control_.block, group_};
  }

  // Calls move(words, address) for this warp's features of each 16 tokens of a tile.
  template <typename Move>
  static ATTENTILE_DEVICE void for_each_block(Tokens& tokens, const SquareTile& tile, Place place,
                                              Move move) {
    const int token = place.lane % 8 + place.lane / 16 * 8;
    const int vector = (place.warp & 3) * 2 + place.lane / 8 % 2;
    const uint32_t first = tile.address() + swizzled_offset(kChunkTokens, token, vector);
#pragma unroll
    for (int block = 0; block < Tokens::kSteps; ++block)
      move(tokens.words + 4 * block, first + block * kBlockSide * kPanelRowBytes);
  }

  // values -= recalled diag(factors)
  static ATTENTILE_DEVICE void subtract(Tokens& values, const Square& recalled,
                                        const ColumnNumbers<kChunkTokens>::Own& factors) {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 4; ++i) {
      const float2 pair = unpack_pair<Element>(values.words[i]);
      const int column = i / 2 * 8;
      values.words[i] =
          pack_pair<Element>(fmaf(-factors[column], recalled.values[2 * i], pair.x),
                             fmaf(-factors[column + 1], recalled.values[2 * i + 1], pair.y));
    }
  }

  // Tokens past the sequence's end may hold anything.
  static ATTENTILE_DEVICE void clear_from(Tokens& tokens, int count, Place place) {
    const int left = count - place.first_column();
#pragma unroll
    for (int i = 0; i < kChunkTokens / 4; ++i) {
      const int own = left - i / 2 * 8;
      tokens.words[i] &= own >= 2 ? ~0U : own == 1 ? 0xffffU : 0U;
    }
  }

  const Parameters& parameters_;
  const Call& call_;
  SweepTiles<kFeatures>& tiles_;
  SweepControl<kFeatures>& control_;
  SliceTransfers transfers_;
  int group_;
  int warp_ = warp_index() % kGroupWarps;
  unsigned steps_ = warp_uniform(control_.step_count);
};

}  // namespace attentile::cuda::delta_kernels::forward
