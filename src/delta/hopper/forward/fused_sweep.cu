// The sweep that makes its own weights. Of its four warpgroups, the first one or two hold the
// state. The others take the chunks in turn, and make their weights.
#include "base/cuda/ptx/async_copy.cuh"
#include "delta/hopper/forward/head_weights.cuh"
#include "delta/hopper/forward/state_group.cuh"

namespace attentile::cuda::delta_kernels::forward {
namespace {

constexpr int kGroups = 4;

template <int kFeatures>
struct Shared {
  // One stage is the state's.
  static constexpr int kMostWeighers = kStages<kFeatures> - 1;

  SweepTiles<kFeatures> tiles;
  InverseScratch scratch[kMostWeighers];
  Gates gates[kMostWeighers][2];
  SweepControl<kFeatures> control;
  Ring<kStages<kFeatures>> rows;  // of the stages, which are free before their weights are
  Barrier scored[kMostWeighers];
};

// The groups that hold the state have more time than those that weigh, so they move all the tiles.
template <int kFeatures>
class StateDuties {
 public:
  ATTENTILE_DEVICE StateDuties(const Parameters& parameters, Shared<kFeatures>& shared, int group)
      : parameters_(parameters),
        shared_(shared),
        transfers_(parameters, shared.tiles, shared.control, group),
        group_(group) {}

  ATTENTILE_DEVICE void begin() const {
#pragma unroll 1
    for (int n = 0; n < kStages<kFeatures>; ++n) load_rows(n);
    load_values(0);
  }

  ATTENTILE_DEVICE void started(unsigned n) const { load_values(n + 1); }
  ATTENTILE_DEVICE void rows_read(unsigned n) const { shared_.rows.release(n); }
  ATTENTILE_DEVICE void all_started(unsigned n) const { load_rows(n + kStages<kFeatures>); }

  ATTENTILE_DEVICE void results_stored(unsigned n, int tokens) const {
    share_writes_in_group(group_);
    if (tokens < kChunkTokens) {
      transfers_.store_some<kGroupThreads>(shared_.control.step(n), n, tokens);
      share_writes_in_group(group_);
    } else if (moves_slice()) {
      if (elect_one()) transfers_.start_store(shared_.control.step(n), n);
      __syncwarp();
    }
  }

  ATTENTILE_DEVICE void end() const { wait_for_bulk_reads(); }

 private:
  ATTENTILE_DEVICE bool moves_slice() const { return warp_ % kGroupWarps == 0; }

  ATTENTILE_DEVICE void load_values(unsigned n) const {
    if (!moves_slice() || n >= count_) return;
    if (elect_one()) transfers_.start_load(shared_.control.step(n), n);
    __syncwarp();
  }

  // It waits until both groups have read the rows that were there.
  ATTENTILE_DEVICE void load_rows(unsigned n) const {
    if (warp_ != 1 || n >= count_) return;
    ChunkRows<kFeatures>& rows = shared_.tiles.stages[shared_.rows.acquire(n)].rows;
    if (elect_one())
      rows.load(parameters_, shared_.control.step(n).rows, shared_.rows.expect(n, sizeof rows));
    __syncwarp();
  }

  const Parameters& parameters_;
  Shared<kFeatures>& shared_;
  SliceTransfers transfers_;
  int group_;
  unsigned warp_ = warp_index();
  unsigned count_ = warp_uniform(shared_.control.step_count);
};

// The first warp has the longest part of the inverse. The last two have the shortest, and use that
// time to get the group's next chunk ready.
template <typename Element, int kFeatures>
class WeighingGroup {
  static constexpr int kFetchingWarp = 2;
  static constexpr int kGateWarp = 3;

 public:
  // It is the index-th of `turn` such groups.
  ATTENTILE_DEVICE WeighingGroup(const Parameters& parameters, Shared<kFeatures>& shared, int index,
                                 int turn)
      : parameters_(parameters),
        call_(parameters.call),
        shared_(shared),
        control_(shared.control),
        index_(index),
        turn_(turn) {}

  ATTENTILE_DEVICE void run() const {
    if (index_ >= count_) return;
    if (warp_ == kFetchingWarp)
      prefetch_values_and_state(parameters_, control_.step(index_), lane_index());
    if (warp_ == kGateWarp)
      store_gates({call_, control_.step(index_).rows, lane_index()}, index_, 0, lane_index());
    share_writes_in_group(group());
    for (unsigned n = index_, round = 0; n < count_; n += turn_, round ^= 1) weigh(n, round);
  }

 private:
  ATTENTILE_DEVICE int group() const { return kGroups - 1 - index_; }

  ATTENTILE_DEVICE void weigh(unsigned n, unsigned round) const {
    const unsigned next = n + turn_;
    const int tokens = warp_uniform(control_.step(n).rows.count);
    control_.stages.acquire(n);
    Stage<kFeatures>& stage = shared_.tiles.stages[shared_.rows.wait(n)];
    HeadWeights<Element, kFeatures> weights(call_, stage.rows, stage.weights,
                                            shared_.scratch[index_], shared_.gates[index_][round],
                                            group(), {warp_});
    weights.score(tokens);
    __syncwarp();
    const Place place = weights.place();
    if (place.lane == 0) shared_.scored[index_].arrive();

    GateReader<Element> reader;
    if (warp_ == kGateWarp && next < count_) reader = {call_, control_.step(next).rows, place.lane};
    weights.store_query_scores();
    shared_.scored[index_].wait(round);
    if (warp_ == kGateWarp && next < count_) store_gates(reader, next, round ^ 1, place.lane);
    if (warp_ == kFetchingWarp && next < count_) look_ahead(next, place.lane);

    weights.finish();
    fence_shared_writes();
    control_.stages.publish(n);
  }

  ATTENTILE_DEVICE void store_gates(const GateReader<Element>& reader, unsigned n, unsigned round,
                                    int lane) const {
    if (!reader.store(shared_.gates[index_][round], call_, lane))
      call_.raise_flag(control_.step(n).sequence, control_.step(n).rows.head);
  }

  // Brings step n's data into the L2 cache, and the group's step after that into shared memory.
  ATTENTILE_DEVICE void look_ahead(unsigned n, int lane) const {
    const unsigned later = n + turn_;
    const Step step = control_.step(n);
    const bool fetches = later < count_ && later >= control_.kKeptSteps;
    const auto* const source = reinterpret_cast<const uint4*>(steps_ + later);
    if (elect_one()) {
      if (fetches) copy_vector(shared_address(&control_.step(later)), source);
      if (fetches) copy_vector(shared_address(&control_.step(later)) + sizeof(uint4), source + 1);
      SharedTile<kChunkTokens, kFeatures>::prefetch(parameters_.k, parameters_.key_rows(step.rows));
      SharedTile<kChunkTokens, kFeatures>::prefetch(parameters_.q, parameters_.key_rows(step.rows));
    }
    __syncwarp();
    prefetch_values_and_state(parameters_, step, lane);
    wait_for_all_copies();
  }

  const Parameters& parameters_;
  const Call& call_;
  Shared<kFeatures>& shared_;
  SweepControl<kFeatures>& control_;
  unsigned index_;
  unsigned turn_;
  int warp_ = warp_index() % kGroupWarps;
  const Step* steps_ = Itinerary::steps_of(parameters_, warp_uniform(control_.block));
  unsigned count_ = warp_uniform(control_.step_count);
};

template <typename Element, int kFeatures>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    fused_sweep_kernel(const __grid_constant__ Parameters parameters) {
  constexpr int kStateRegisters = kFeatures == 64 ? 152 : 160;
  auto& shared = dynamic_shared_memory<Shared<kFeatures>>();
  const int slices = parameters.plan.slices;
  if (threadIdx.x == 0) {
    shared.rows.init(1, slices * kGroupWarps);
    for (Barrier& barrier : shared.scored) barrier.init(kGroupWarps);
  }
  shared.control.start(parameters, kGroupWarps);
  const int group = warp_index() / kGroupWarps;
  if (group < slices) {
    grow_registers<kStateRegisters>();
    const StateDuties<kFeatures> duties(parameters, shared, group);
    duties.begin();
    StateGroup<Element, kFeatures, true>(parameters, shared.tiles, shared.control, group)
        .run(duties);
    duties.end();
  } else {
    shrink_registers<256 - kStateRegisters>();
    const int index = kGroups - 1 - group;
    const int turn = smaller(kGroups - slices, Shared<kFeatures>::kMostWeighers);
    if (index < turn) WeighingGroup<Element, kFeatures>(parameters, shared, index, turn).run();
  }
}

}  // namespace

void launch_fused_sweep(const Parameters& parameters, void* stream) {
  with_tile(parameters, [&]<typename Element, int kFeatures>() {
    launch_kernel<fused_sweep_kernel<Element, kFeatures>, sizeof(Shared<kFeatures>)>(
        parameters.plan.blocks, kGroups * kGroupThreads, stream, parameters);
  });
}

}  // namespace attentile::cuda::delta_kernels::forward
