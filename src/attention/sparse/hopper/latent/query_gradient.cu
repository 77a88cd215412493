// The first backward kernel on listed keys: dQ = scale * dS K, where dS = P * (dO V^T - delta). It
// parks dS and P for the second. See docs/internals/latent.md.
#include "attention/hopper/latent/roles.cuh"
#include "attention/sparse/hopper/latent/head_rows.cuh"
#include "attention/sparse/hopper/latent/key_stream.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

constexpr int kFront = 0;
constexpr int kBack = 1;
constexpr int kCopierRegisters = 48;
constexpr int kGradientScorerRegisters = 144;
static_assert(kCopierRegisters + kGradientScorerRegisters == kLoaderRegisters + kScorerRegisters);

// There is room for one tile of keys, so each barrier has one phase for each tile. Whatever the
// scorer writes or reads last is free again when the next back has arrived.
struct Shared {
  Half queries[2];
  Tail query_tail;
  Half grad_out[2];
  Half keys[2];
  Tail key_tail;  // it comes and goes with the back
  Tail grad_scores;
  Tail weights;
  uint64_t seen;  // a bit for each key; it comes and goes with the front
  int length;     // of the list

  Barrier full[2];
  Barrier empty[2];
  Barrier weighed;
  // Values of their own pass through the keys' slots, ahead of the keys.
  Barrier values_landed[2];
  Barrier values_read[2];

  ATTENTILE_DEVICE void init() {
    for (Barrier& barrier : full) barrier.init(kCopyingWarps);
    empty[kFront].init(kGroupWarps);
    empty[kBack].init(2 * kGroupWarps + 1);  // its summer, the scorer, and the parking thread
    weighed.init(kGroupWarps);
    for (Barrier& barrier : values_landed) barrier.init(kCopyingWarps);
    for (Barrier& barrier : values_read) barrier.init(kGroupWarps);
  }

  // For a whole warp.
  ATTENTILE_DEVICE int tiles() const { return ceil_div<unsigned>(warp_uniform(length), kKeys); }
};

ATTENTILE_DEVICE HeadRows block_rows(const ListedBackward& call) {
  const unsigned row_blocks = call.plan.row_blocks;
  return {call, call.lists.begin + static_cast<int>(blockIdx.x / row_blocks),
          static_cast<int>(blockIdx.x % row_blocks)};
}

template <typename Element, int kColumns>
ATTENTILE_DEVICE void write_gradient(const ListedBackward& call, const Accumulator<kColumns>& sums,
                                     int first_column) {
  if (!call.grad_q.present()) return;
  const HeadRows rows = block_rows(call);
  const auto place_of = [&](int row) {
    return call.grad_q.row<Element>(rows.owner.item, rows.head(row), rows.owner.query);
  };
  const float scale = call.modifiers.scale;
  scatter_rows<Element>(call.grad_q, rows.count, place_of, sums, {scale, scale}, first_column);
}

ATTENTILE_DEVICE void set_up(const ListedBackward& call, Shared& shared) {
  const KeyList list(call.keys, block_rows(call).owner);
  list.prefetch();
  const int length = list.length();
  if (lane_index() != 0) return;
  shared.length = length;
  shared.init();
  fence_shared_writes();
}

// They arrive with the first front.
ATTENTILE_DEVICE void start_rows(const ListedBackward& call, Shared& shared, int warp) {
  const WarpRows own(warp);
  const HeadRows rows = block_rows(call);
  own.start(rows.address(call.q, own.own_row()), call.q.row_bytes, 0, shared.queries[kFront],
            shared.queries[kBack], shared.query_tail);
  own.start(rows.address(call.grad_out, own.own_row()), call.grad_out.row_bytes, 0,
            shared.grad_out[kFront], shared.grad_out[kBack]);
}

ATTENTILE_DEVICE void load_keys(const ListedBackward& call, Shared& shared, int warp) {
  const WarpRows own(warp);
  const int length = warp_uniform(shared.length);
  KeyStream keys(call.keys, block_rows(call).owner, own.own_row(), length);
  const int bytes = call.keys.k.row_bytes;
  const bool own_values = call.plan.own_values;
  const auto publish = [](Barrier& barrier) {
    extend_until_copied(barrier);
    arrive_as_warp(barrier);
  };
#pragma unroll 1
  for (int tile = 0; tile * kKeys < length; ++tile, keys.advance()) {
    if (keys.is_missing()) raise_alarm(call.grad_q.alarm);
    // The products will wait for these copies, which should not have to wait for memory.
    const char* const address = keys.address();
    own.prefetch(address, bytes);
    if (own_values) {
      const char* const values = keys.value_address();
      own.prefetch(values, call.keys.v.row_bytes);
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        shared.empty[half].wait(tile % 2 ^ 1);
        own.start(values, call.keys.v.row_bytes, half * 2 * kHalfColumns, shared.keys[half]);
        publish(shared.values_landed[half]);
      }
    }
    const auto acquire = [&](int half) {
      own_values ? shared.values_read[half].wait(tile % 2) : shared.empty[half].wait(tile % 2 ^ 1);
    };
    acquire(kFront);
    own.mark(shared.seen, address != nullptr);
    own.start(address, bytes, 0, shared.keys[kFront]);
    publish(shared.full[kFront]);
    acquire(kBack);
    own.start(address, bytes, 2 * kHalfColumns, shared.keys[kBack], shared.key_tail);
    publish(shared.full[kBack]);
  }
  wait_for_all_copies();
}

ATTENTILE_DEVICE void park(const ListedBackward& call, Shared& shared) {
  const int tiles = shared.tiles();
  if (lane_index() != 0) return;
  const HeadRows rows = block_rows(call);
  const CachePolicy policy(/*evict_first=*/true);  // so that the L2 cache keeps the keys
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    shared.weighed.wait(tile % 2);
    if (call.plan.key_slabs > 0)
      store_box(call.parked, rows.parked(call, call.kGradScores, tile), &shared.grad_scores,
                policy);
    if (call.plan.value_slabs > 0)
      store_box(call.parked, rows.parked(call, call.kWeights, tile), &shared.weights, policy);
    commit_bulk_stores();
    wait_for_bulk_reads();
    shared.empty[kBack].arrive();
  }
}

// The warpgroup that computes P and dS, and the tail of dQ.
template <typename Element, bool kOwnValues>
class GradientScorer {
 public:
  ATTENTILE_DEVICE GradientScorer(const ListedBackward& call, Shared& shared)
      : call_(call), shared_(shared) {
    const HeadRows rows = block_rows(call);
    const unsigned query = rows.owner.query;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (thread_row(r) >= rows.count) continue;
      const int head = rows.owner.item * call.numbering.heads + rows.head(thread_row(r));
      const QueryBlock& block =
          call.query_blocks[head * call.numbering.blocks_per_head + query / QueryBlock::kQueries];
      shift_[r] = block.shift[query % QueryBlock::kQueries];
      reference_[r] = block.reference[query % QueryBlock::kQueries];
      delta_[r] = block.delta[query % QueryBlock::kQueries];
    }
  }

  ATTENTILE_DEVICE void run() {
    const int tiles = shared_.tiles();
    Scores grad_tail;
    grad_tail.clear();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      Scores scores;
      Scores grad_scores;
      const uint64_t seen = start_products(scores, grad_scores, tile % 2);
      scores.template finish<kOwnValues ? 0 : 1>();
      Rounded rounded;
      if (call_.modifiers.softcap.present()) {
        weigh_capped(scores, seen, rounded);
      } else {
        weigh(scores, seen, rounded);
      }
      rounded.store(shared_.weights, 0);
      grad_scores.finish();
      grad_scores.for_each([&](float& value, int r, int column) {
        value = scores.at(r, column) * (value - delta_[r]);
      });
      rounded.round_from(grad_scores);
      rounded.store(shared_.grad_scores, 0);
      fence_shared_writes();
      arrive_as_warp(shared_.weighed);
      start_product<Element>(grad_tail, Into::add, rounded, shared_.key_tail.over_rows());
      grad_tail.finish();
      arrive_as_warp(shared_.empty[kBack]);
    }
    write_gradient<Element>(call_, grad_tail, 2 * kHalfColumns);
  }

 private:
  using Scores = Accumulator<kKeys>;
  using Rounded = Fragments<Element, kKeys>;

  // The scores add up in the forward kernel's order, so that huge ones round as they did there.
  ATTENTILE_DEVICE uint64_t start_products(Scores& scores, Scores& grad_scores, int parity) {
    const auto multiply = [](Scores& result, Into into, const auto& rows, const auto& keys) {
      start_product<Element>(result, into, rows.over_columns(), keys.over_columns());
    };
    if constexpr (kOwnValues) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shared_.values_landed[half].wait(parity);
        fence_shared_writes();
        multiply(grad_scores, half == kFront ? Into::overwrite : Into::add, shared_.grad_out[half],
                 shared_.keys[half]);
        grad_scores.finish();
        arrive_as_warp(shared_.values_read[half]);
      }
    }
    shared_.full[kFront].wait(parity);
    fence_shared_writes();
    const uint64_t seen = shared_.seen;
    multiply(scores, Into::overwrite, shared_.queries[kFront], shared_.keys[kFront]);
    if (!kOwnValues)
      multiply(grad_scores, Into::overwrite, shared_.grad_out[kFront], shared_.keys[kFront]);
    shared_.full[kBack].wait(parity);
    fence_shared_writes();
    multiply(scores, Into::add, shared_.query_tail, shared_.key_tail);
    multiply(scores, Into::add, shared_.queries[kBack], shared_.keys[kBack]);
    if (!kOwnValues) multiply(grad_scores, Into::add, shared_.grad_out[kBack], shared_.keys[kBack]);
    return seen;
  }

  // These two leave the weights times the softcap's derivative in `scores`.
  ATTENTILE_DEVICE void weigh(Scores& scores, uint64_t seen, Rounded& weights) const {
    const float scale = call_.modifiers.scale;
    float gain = scale * kLog2E;
    if (__any_sync(kWholeWarp, reference_[0] != 0 || reference_[1] != 0)) [[unlikely]] {
      scores.for_each(
          [&](float& score, int r, int) { score = __fmul_rn(score, scale) - reference_[r]; });
      gain = kLog2E;
    }
    scores.for_each(
        [&](float& score, int r, int) { score = fast_exp2(fmaf(score, gain, shift_[r])); });
    if (~seen != 0) [[unlikely]]
      scores.for_each(
          [&](float& score, int, int column) { score = sees(seen, column) ? score : 0; });
    weights.round_from(scores);
  }

  ATTENTILE_DEVICE void weigh_capped(Scores& scores, uint64_t seen, Rounded& weights) const {
    const ScoreModifiers& modifiers = call_.modifiers;
    float pair[2];
    scores.for_each([&](float& score, int r, int column) {
      const Capped capped = modifiers.softcap.apply_quickly(__fmul_rn(score, modifiers.scale));
      const float weight = fast_exp2(fmaf(capped.logit - reference_[r], kLog2E, shift_[r]));
      pair[column % 2] = sees(seen, column) ? weight : 0;
      score = pair[column % 2] * capped.derivative;
      if (column % 2 != 0) weights.words[column / 8 * 2 + r] = pack_pair<Element>(pair[0], pair[1]);
    });
  }

  const ListedBackward& call_;
  Shared& shared_;
  float shift_[kThreadRows] = {};
  float reference_[kThreadRows] = {};
  float delta_[kThreadRows] = {};
};

// The front's product runs alone, so that the next front can be loaded during the back's.
template <typename Element>
ATTENTILE_DEVICE void sum_half(const ListedBackward& call, Shared& shared, int half) {
  const int tiles = shared.tiles();
  Accumulator<kHalfColumns> sums;
  sums.clear();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    shared.weighed.wait(tile % 2);
    fence_shared_writes();  // for the loaders' copies
    if (half == kBack) shared.empty[kFront].wait(tile % 2);
    add_half_product<Element>(sums, shared.grad_scores, shared.keys[half]);
    arrive_as_warp(shared.empty[half]);
  }
  write_gradient<Element>(call, sums, half * kHalfColumns);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    attention_listed_latent_query_gradient(const __grid_constant__ ListedBackward call) {
  Shared& shared = dynamic_shared_memory<Shared>();
  const int warp = warp_index();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (warp < kCopyingWarps) start_rows(call, shared, warp);
  if (warp == kCopyingWarps) set_up(call, shared);
  __syncwarp();
  __syncthreads();
  if (warp < kGroupWarps) {
    shrink_registers<kCopierRegisters>();
    warp < kCopyingWarps ? load_keys(call, shared, warp) : park(call, shared);
  } else if (warp < 2 * kGroupWarps) {
    grow_registers<kGradientScorerRegisters>();
    call.plan.own_values ? GradientScorer<Element, true>(call, shared).run()
                         : GradientScorer<Element, false>(call, shared).run();
  } else {
    grow_registers<kSummerRegisters>();
    sum_half<Element>(call, shared, warp / kGroupWarps - 2);
  }
}

}  // namespace

void launch_query_gradient(const ListedBackward& call, ElementType type, void* stream) {
  with_element(type, [&]<typename Element>() {
    launch_kernel<attention_listed_latent_query_gradient<Element>, sizeof(Shared)>(
        {.blocks = int64_t{call.lists.size()} * call.plan.row_blocks,
         .threads = kThreads,
         .early = true},
        stream, call);
  });
}

}  // namespace attentile::cuda::hopper::latent
