// Latent attention's first kernel. See docs/internals/latent.md.
#include "attention/hopper/latent/key_source.cuh"
#include "attention/hopper/latent/roles.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

// NaN where the products may lie beyond either end of float32, as is_extreme_scale() says.
ATTENTILE_DEVICE float scale_of(const Parameters& call, int group) {
  const float scale = call.modifiers.scale * call.scales.k.at(group);
  const bool fits = fabsf(scale) <= 1e20F && (fabsf(scale) >= 1e-20F || call.modifiers.scale == 0);
  return fits ? scale : NAN;
}

ATTENTILE_DEVICE void describe_work(const Parameters& call, const Segment& segment, bool brief,
                                    Work& work) {
  const Task& task = segment.task;
  const Range<int> tiles = tiles_of(segment.keys);
  work.segment = segment;
  work.steps = larger(tiles.size(), 1);
  work.first_key = tiles.begin * kKeys;
  work.common = segment.keys.intersect(task.keys_of(call, 0))
                    .intersect(task.keys_of(call, larger(task.rows - 1, 0)));
  work.scale = scale_of(call, task.group);
  work.value_scale = call.scales.v.at(task.group);
  // That spares the cache's other contents, but a long stream runs slower for it.
  work.evicts_first = brief && task.sequence.queries * call.group_heads.value() <= kRows;
  work.spoiled = task.sequence.spoiled || isnan(work.value_scale);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    attention_latent(const __grid_constant__ Parameters call) {
  run_block<Element, KeySource, Schedule>(
      call, [&](const Schedule& schedule, const Segment& segment, Work& work) {
        describe_work(call, segment, schedule.is_brief(), work);
      });
}

}  // namespace

void launch_attend(const Parameters& parameters, void* stream) {
  with_element(parameters.out.type, [&]<typename Element>() {
    launch_kernel<attention_latent<Element>, sizeof(Block)>({.blocks = parameters.plan.blocks(),
                                                             .threads = kThreads,
                                                             .cluster = parameters.plan.cluster,
                                                             .early = true},
                                                            stream, parameters);
  });
}

}  // namespace attentile::cuda::hopper::latent
