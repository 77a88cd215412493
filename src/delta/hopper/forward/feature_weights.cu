// Prepares all chunks for the sweep when there is a decay for each feature. Such a decay does not
// factor out of the scores, so it also goes into copies of q and k.
#include "delta/hopper/forward/feature_scores.cuh"
#include "delta/hopper/forward/gates.cuh"
#include "delta/hopper/forward/prepared_chunk.cuh"

namespace attentile::cuda::delta_kernels::forward {
namespace {

struct Scoring {
  FeatureExchange exchanges[2];
  TokenNorms norms[kGroupThreads];  // the scores leave no registers for them
};

// Three blocks fit on a multiprocessor.
template <int kFeatures>
struct Shared {
  union {
    ChunkRows<kFeatures> rows;
    Weights<kFeatures> weights;  // once the rows have left
  };
  SharedTile<kChunkTokens, kFeatures> keys_out[2];  // the two pieces of k, decayed to the end
  union {
    Scoring scoring;
    InverseScratch inverting;
  };
  ColumnNumbers<Plan::kMostFeatures> decays;
  Barrier loaded;
};

template <typename Element>
ATTENTILE_DEVICE Block load_block(uint32_t address) {
  uint32_t words[4];
  load_matrices(words, address);
  Block block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<Element>(words[i]);
    block.values[2 * i] = pair.x;
    block.values[2 * i + 1] = pair.y;
  }
  return block;
}

template <typename Element, int kFeatures>
ATTENTILE_DEVICE void store_decayed(Shared<kFeatures>& shared, int step, const DecayedBlock& block,
                                    float4 total, Place place) {
  Fragments<Element, kBlockSide> high;
  Fragments<Element, kBlockSide> low;
  high.round_from(block.queries_in);
  store_matrices(block_address(shared.rows.q.address(), step, place), high.words);
  high.round_from(block.keys_in);
  store_matrices(block_address(shared.rows.k.address(), step, place), high.words);
  split_block<Element>(block.keys_out.values, high.words, low.words);
  store_matrices(block_address(shared.keys_out[0].address(), step, place), high.words);
  store_matrices(block_address(shared.keys_out[1].address(), step, place), low.words);
  if (place.warp == 0 && place.lane < 4) shared.decays.fours[4 * step + place.lane] = total;
}

// Leaves the decayed rows in shared memory. Returns whether this thread's decays are valid.
template <typename Element, int kFeatures>
ATTENTILE_DEVICE bool score(FeatureScores& scores, Shared<kFeatures>& shared, const Call& call,
                            const RowSpan& rows, Place place) {
  FeatureDecays<Element> decays(call, rows, place);
  const GatePair<Element> log_decay(call.log_decay, rows, place.row(0), 8);
  __syncthreads();
  shared.loaded.wait(0);
  if (rows.count < kChunkTokens) clear_other_tokens(shared.rows, rows.count, place);
  TokenNorms norms;
  if (call.l2_norm) {
    add_squares(norms.query, load_rows<Element>(shared.rows.q, place));
    add_squares(norms.key, load_rows<Element>(shared.rows.k, place));
    finish_norms(norms.query);
    finish_norms(norms.key);
  }
  shared.scoring.norms[threadIdx.x] = norms;
  const RowNumbers of_head = {log_decay[0] * kLog2E, log_decay[1] * kLog2E};
  int step = 0;
#pragma unroll 1
  for (; step * kBlockSide < call.key_features; ++step) {
    const Block q = load_block<Element>(block_address(shared.rows.q.address(), step, place));
    const Block k = load_block<Element>(block_address(shared.rows.k.address(), step, place));
    DecayedBlock block;
    float4 total = scores.add_own(block, q, k, decays.take(of_head), place);
    FeatureExchange& exchange = shared.scoring.exchanges[step % 2];
    FeatureScores::share(exchange, block, total, place);
    __syncthreads();
    scores.add_others(block, total, exchange, place);
    store_decayed<Element>(shared, step, block, total, place);
  }
#pragma unroll 1
  for (; step < kFeatures / kBlockSide; ++step) store_decayed<Element>(shared, step, {}, {}, place);
  return decays.valid() && of_head[0] <= 0 && of_head[1] <= 0;
}

template <typename Element, int kFeatures>
__global__ void __launch_bounds__(kGroupThreads, 3)
    feature_weights_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = dynamic_shared_memory<Shared<kFeatures>>();
  const Call& call = parameters.call;
  let_next_kernel_start();
  const PreparedChunk chunk(parameters);
  if (chunk.rows.count == 0) return;
  chunk.start_loading(shared.rows, parameters, shared.loaded);
  const Place place;
  FeatureScores scores;
  if (!score<Element>(scores, shared, call, chunk.rows, place))
    call.raise_flag(chunk.sequence, chunk.rows.head);
  const GatePair<Element> given_beta(call.beta, chunk.rows, place.row(0), 8);
  const TokenNorms norms = shared.scoring.norms[threadIdx.x];
  std::byte* const stage = parameters.prepared<Stage<kFeatures>>(chunk.index, chunk.rows.head);
  start_copy_to_workspace(stage, shared.rows);

  RowNumbers beta;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) beta[r] = call.corrects ? given_beta[r] : 1;
  norms.share_key_scores<Element>(shared.inverting, scores.scores(1, place), beta, call, place);
  invert_diagonal_block<Element>(shared.inverting, place);
  if (threadIdx.x == 0) wait_for_bulk_reads();
  __syncthreads();
  Weights<kFeatures>& weights = shared.weights;
  store_scores<Element>(weights, scores.scores(0, place), norms.query, place);
  TwoPieces<Element> x = finish_inverse<Element>(shared.inverting, place);
  constexpr float kUndo = 1 / kNudge;
  Square product;
  start_output_weights(product, x, weights, 0);
  norms.store(weights, {kUndo, kUndo}, call, place);
  if (threadIdx.x < kFeatures / 4)
    weights.decays.fours[threadIdx.x] = shared.decays.fours[threadIdx.x];
  finish_output_weights(product, 0);
  const RowNumbers written = {beta[0] * norms.key[0], beta[1] * norms.key[1]};
  store_scaled<Element>(weights.to_outputs, product, written, place);
  store_state_weights(weights, x, {written[0] * kUndo, written[1] * kUndo}, place,
                      shared.keys_out[0], shared.keys_out[1]);
  start_copy_to_workspace(stage + sizeof shared.rows, weights);
  if (threadIdx.x == 0) wait_for_bulk_reads();
}

}  // namespace

void launch_feature_weights(const Parameters& parameters, void* stream) {
  with_tile(parameters, [&]<typename Element, int kFeatures>() {
    launch_for_each_chunk<feature_weights_kernel<Element, kFeatures>, Shared<kFeatures>>(parameters,
                                                                                         stream);
  });
}

}  // namespace attentile::cuda::delta_kernels::forward
