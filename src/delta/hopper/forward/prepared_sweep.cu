// The sweep over chunks whose weights lie in the workspace. One or two warpgroups hold the state.
// The time of their step is the time of the call, so other warps move all their data.
#include "base/cuda/ptx/dependent_launch.cuh"
#include "delta/hopper/forward/state_group.cuh"

namespace attentile::cuda::delta_kernels::forward {
namespace {

using Roles = WarpRoles<2>;

template <int kFeatures>
struct Shared {
  SweepTiles<kFeatures> tiles;
  SweepControl<kFeatures> control;
  Ring<2> results[2];  // of each group. Their slots are free when the next values have arrived.
};

struct StateDuties {
  Ring<2>& results;

  ATTENTILE_DEVICE void started(unsigned /*n*/) const {}
  ATTENTILE_DEVICE void rows_read(unsigned /*n*/) const {}
  ATTENTILE_DEVICE void all_started(unsigned /*n*/) const {}
  ATTENTILE_DEVICE void results_stored(unsigned n, int /*tokens*/) const {
    fence_shared_writes();
    results.publish(n);
  }
};

// For a warp.
template <int kFeatures>
ATTENTILE_DEVICE void move_slice(const Parameters& parameters, Shared<kFeatures>& shared,
                                 int group) {
  const SliceTransfers transfers(parameters, shared.tiles, shared.control, group);
  const Step* const steps = Itinerary::steps_of(parameters, warp_uniform(shared.control.block));
  const int count = warp_uniform(shared.control.step_count);
  for (int n = -2; n < count; ++n) {
    if (n >= 0) {
      const Step step = steps[n];
      const int tokens = warp_uniform(step.rows.count);
      shared.results[group].wait(n);
      if (tokens < kChunkTokens) {
        transfers.store_some<kWarpThreads>(step, n, tokens);
      } else if (elect_one()) {
        transfers.start_store(step, n);
      }
      __syncwarp();
    }
    if (n + 2 < count && elect_one()) transfers.start_load(steps[n + 2], n + 2);
    __syncwarp();
  }
  wait_for_bulk_reads();
}

template <int kFeatures>
ATTENTILE_DEVICE void load_stages(const Parameters& parameters, Shared<kFeatures>& shared) {
  SweepControl<kFeatures>& control = shared.control;
  const Step* const steps = Itinerary::steps_of(parameters, warp_uniform(control.block));
  const unsigned count = warp_uniform(control.step_count);
  wait_for_earlier_kernels();
  for (unsigned n = 0; n < count; ++n) {
    const Step step = steps[n];
    const Step next = steps[smaller(n + 1, count - 1)];
    Stage<kFeatures>& stage = shared.tiles.stages[control.stages.acquire(n)];
    if (elect_one()) {
      if (n + 1 >= control.kKeptSteps) control.step(n + 1) = next;
      Barrier& done = control.stages.expect(n, sizeof stage);
      const auto copy = [&]<typename T>(T& target) {
        copy_bytes(&target, parameters.prepared<T>(step.chunk, step.rows.head), sizeof(T), done);
      };
      if (parameters.plan.prepared == Prepared::weights_and_rows) {
        copy(stage);
      } else {
        stage.rows.load(parameters, step.rows, done);
        copy(stage.weights);
      }
    }
    __syncwarp();
    prefetch_values_and_state(parameters, step, lane_index());
  }
}

template <typename Element, int kFeatures>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    prepared_sweep_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = dynamic_shared_memory<Shared<kFeatures>>();
  if (threadIdx.x == 0) {
    for (Ring<2>& ring : shared.results) ring.init(kGroupWarps, 1);
  }
  shared.control.start(parameters, 1);
  const int warp = warp_index();
  const int group = warp / kGroupWarps;
  if (group < 2) {
    grow_registers<Roles::kConsumerRegisters>();
    if (group < parameters.plan.slices)
      StateGroup<Element, kFeatures, false>(parameters, shared.tiles, shared.control, group)
          .run(StateDuties{shared.results[group]});
  } else {
    shrink_registers<Roles::kLoaderRegisters>();
    const int slice = warp % kGroupWarps - 1;
    if (slice < 0) {
      load_stages(parameters, shared);
    } else if (slice < parameters.plan.slices) {
      move_slice(parameters, shared, slice);
    }
  }
}

}  // namespace

void launch_prepared_sweep(const Parameters& parameters, void* stream) {
  with_tile(parameters, [&]<typename Element, int kFeatures>() {
    launch_kernel<prepared_sweep_kernel<Element, kFeatures>, sizeof(Shared<kFeatures>)>(
        {.blocks = parameters.plan.blocks, .threads = Roles::kThreads, .early = true}, stream,
        parameters);
  });
}

}  // namespace attentile::cuda::delta_kernels::forward
