// A warpgroup makes a chunk's weights, for one decay for each token or none.
//
// Such a decay factors out of every product, so the inverse is taken without it, and it is applied
// once to the results.
#pragma once

#include "delta/hopper/forward/gates.cuh"
#include "delta/hopper/forward/weights.cuh"

namespace attentile::cuda::delta_kernels::forward {

// The three steps are called in order. The last must wait until all warps have done the first.
template <typename Element, int kFeatures>
class HeadWeights {
 public:
  ATTENTILE_DEVICE HeadWeights(const Call& call, ChunkRows<kFeatures>& rows,
                               Weights<kFeatures>& weights, InverseScratch& scratch, Gates& gates,
                               int group, Place place)
      : call_(call),
        rows_(rows),
        weights_(weights),
        scratch_(scratch),
        gates_(gates),
        group_(group),
        place_(place) {}

  ATTENTILE_DEVICE Place place() const { return place_; }

  // The rows and the gates must have arrived.
  ATTENTILE_DEVICE void score(int count) {
    if (count < kChunkTokens) {
      clear_other_tokens(rows_, count, place_);
      share_writes_in_group(group_);
    }
    // A load or a shuffle that follows the start of a product waits until that has read its
    // operands.
    const Fragments<Element, kFeatures> queries = load_rows<Element>(rows_.q, place_);
    const RowNumbers beta = {gates_.beta[place_.row(0)], gates_.beta[place_.row(1)]};
    Square key_scores{};
    start_product<Element>(key_scores, Into::overwrite, rows_.k.over_columns(),
                           rows_.k.over_columns());
    if (call_.l2_norm) {
      RowNumbers squares;
      add_squares(squares, queries);
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) parts_of_squares(r)[place_.lane % 4] = squares[r];
    }
    key_scores.finish();
    if (call_.l2_norm) measure_keys(key_scores);
    scores_.clear();
    start_product<Element>(scores_, Into::overwrite, rows_.q.over_columns(),
                           rows_.k.over_columns());
    norms_.share_key_scores<Element>(scratch_, key_scores, beta, call_, place_);
    scores_.finish();
    // ptxas would compute the later steps' addresses early, when there are no registers for them.
    place_.lane = unhoisted(place_.lane) % unsigned{kWarpThreads};
    invert_diagonal_block<Element>(scratch_, place_);
  }

  // The fine sums go into the factors of rows and columns, which leaves the coarse ones for pairs.
  ATTENTILE_DEVICE void store_query_scores() {
    __syncwarp();
    RowNumbers factors;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float4 parts = *reinterpret_cast<const float4*>(parts_of_squares(r));
      const float norm = reciprocal_norm((parts.x + parts.y) + (parts.z + parts.w));
      norms_.query[r] = call_.l2_norm ? norm : 1;
      factors[r] = norms_.query[r] * fast_exp2(gates_.fine[place_.row(r)]);
    }
    __syncwarp();
    store_scores<Element>(weights_, scores_, factors, place_);
  }

  // The weights need a fence and a barrier afterwards.
  ATTENTILE_DEVICE void finish() {
    TwoPieces<Element> x = finish_inverse<Element>(scratch_, place_);
    Square product;
    start_output_weights(product, x, weights_, group_);

    const float coarse_total = gates_.coarse[kChunkTokens - 1];
    const float fine_total = gates_.fine[kChunkTokens - 1];
    RowNumbers from;
    RowNumbers since_start;
    RowNumbers output_factors;
    RowNumbers state_factors;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float written = gates_.beta[place_.row(r)] * norms_.key[r];
      const float fine = gates_.fine[place_.row(r)];
      from[r] = gates_.coarse[place_.row(r)];
      since_start[r] = fast_exp2(from[r] + fine);
      output_factors[r] = written * fast_exp2(-fine);
      state_factors[r] = written * fast_exp2((coarse_total - from[r]) + (fine_total - fine));
    }
    norms_.store(weights_, since_start, call_, place_);
    weights_.decays[place_.warp * kWarpThreads + place_.lane] =
        fast_exp2(coarse_total + fine_total);
    const auto to = gates_.coarse.read(place_);
    finish_output_weights(product, group_);

    // Entries of later tokens for earlier ones are zeros, and must not meet an infinite factor.
    product.for_each(
        [&](float& value, int r, int column) { value *= fast_exp2(-fabsf(to[column] - from[r])); });
    store_scaled<Element>(weights_.to_outputs, product, output_factors, place_);
    store_state_weights(weights_, x, state_factors, place_, rows_.k);
  }

 private:
  // The four threads of a query's row leave their sums where this warp's scores will be.
  ATTENTILE_DEVICE float* parts_of_squares(int r) const {
    unsigned char* const own =
        weights_.to_outputs.panels[0] + place_.warp * kBlockSide * kPanelRowBytes;
    return reinterpret_cast<float*>(own) + 4 * (place_.lane / 4 + 8 * r);
  }

  // Their squares lie on the diagonal.
  ATTENTILE_DEVICE void measure_keys(const Square& scores) {
    const int row = place_.lane / 4;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float own = 0;
#pragma unroll
      for (int block = 0; block < kGroupWarps; ++block) {
        const int column = block * kBlockSide + 8 * r;
        const float of_block = row % 2 == 0 ? scores.at(r, column) : scores.at(r, column + 1);
        own = block == place_.warp ? of_block : own;
      }
      norms_.key[r] = reciprocal_norm(__shfl_sync(kWholeWarp, own, 4 * row + row / 2));
    }
  }

  const Call& call_;
  ChunkRows<kFeatures>& rows_;
  Weights<kFeatures>& weights_;
  InverseScratch& scratch_;
  Gates& gates_;
  int group_;
  Place place_;
  TokenNorms norms_;
  Square scores_;
};

}  // namespace attentile::cuda::delta_kernels::forward
