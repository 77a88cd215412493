// The latent kernel on listed keys. Its rows are heads of one query, and what it takes for keys are
// the positions of that query's list. See docs/internals/latent.md.
#include "attention/hopper/latent/join.cuh"
#include "attention/hopper/latent/roles.cuh"
#include "attention/sparse/hopper/latent/key_stream.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

struct ListSource : KeyStream {
  ATTENTILE_DEVICE ListSource(const ListedForward& call, const Work& work, int row)
      : KeyStream(call.keys, owner_of(call, work.segment.task), work.first_key + row,
                  work.segment.keys.end) {}

  static ATTENTILE_DEVICE ListOwner owner_of(const ListedForward& call, const Task& task) {
    return call.keys.owner(task.item, task.group, task.sequence.first_token);
  }
};

// For a whole warp. Teams take the whole tasks in turn, so lists that grow from query to query
// balance by themselves, and queries that run together are neighbours.
class ListSchedule {
 public:
  ATTENTILE_DEVICE ListSchedule(const ListedForward& call, int block)
      : call_(call),
        team_(call.team_blocks.divide(block).quotient),
        member_(call.team_blocks.divide(block).remainder),
        task_(team_),
        run_{team_ * call.plan.share, smaller((team_ + 1) * call.plan.share, call.plan.cut_units)} {
  }

  ATTENTILE_DEVICE bool done() const { return task_ >= call_.plan.whole_tasks && run_.empty(); }

  ATTENTILE_DEVICE Segment next() {
    const ListedForwardPlan& plan = call_.plan;
    int task = task_;
    Range<int> units{0, plan.task_units};
    if (task < plan.whole_tasks) {
      task_ += plan.teams;
    } else {
      task = plan.whole_tasks + run_.begin / plan.task_units;
      units.begin = run_.begin % plan.task_units;
      units.end = smaller(units.begin + run_.size(), plan.task_units);
      run_.begin += units.size();
    }
    return describe(task, units);
  }

 private:
  // The sequence has no band, which leaves it to the scorer to tell whether a row saw a key.
  ATTENTILE_DEVICE Segment describe(int task, Range<int> units) const {
    const ListedForwardPlan& plan = call_.plan;
    const auto [number, turn] = call_.list_tasks.divide(task);
    const ListOwner owner = call_.keys.owner(number);
    const KeyList list(call_.keys, owner);
    list.prefetch();
    const int first_row = (turn * plan.team_blocks + member_) * kRows;
    Segment segment{{{.first_token = owner.query, .queries = 1},
                     owner.item,
                     owner.group,
                     first_row,
                     smaller(call_.group_heads.value() - first_row, kRows)},
                    cut({0, list.length()}, units, plan.task_units),
                    parts_of_cut(call_, team_, plan.share, units, plan.task_units)};
    if (segment.keys.empty()) segment.keys = {};
    segment.parts.first += member_ * kRows * LatentPlan::kPartialPitch;
    segment.parts.second += member_ * kRows * LatentPlan::kPartialPitch;
    return segment;
  }

  const ListedForward& call_;
  int team_;
  int member_;
  int task_;        // the next whole one
  Range<int> run_;  // what is left of its units of the others
};

// The ring of halves has another order if the values are not in the keys.
template <bool kOwn>
struct ListedCall : ListedForward {
  static constexpr bool kOwnValues = kOwn;
};

template <typename Element, bool kOwnValues>
__global__ void __launch_bounds__(kThreads, 1)
    attention_listed_latent(const __grid_constant__ ListedCall<kOwnValues> call) {
  run_block<Element, ListSource, ListSchedule>(
      call, [&](const ListSchedule&, const Segment& segment, Work& work) {
        work.segment = segment;
        work.steps = larger(tiles_of(segment.keys).size(), 1);
        work.first_key = segment.keys.begin;
        work.common = {};
        work.scale = call.modifiers.scale;
        work.value_scale = 1;
        work.evicts_first = false;
        work.spoiled = false;
      });
}

template <typename Element>
__global__ void __launch_bounds__(kWarps* kWarpThreads, kHelpers)
    attention_listed_latent_join(const __grid_constant__ ListedForward call) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Report& report = dynamic_shared_memory<Report>();
  fetch_report(call, report);
  for_each_strip(report, [&](const Strip& strip) {
    if (!Join<Element, ListedForward>(call, strip).run()) raise_alarm(call.alarm);
  });
}

}  // namespace

void launch_forward(const ListedForward& call, void* stream) {
  const int blocks = call.plan.blocks();
  with_element(call.out.type, [&]<typename Element>() {
    with_flag(call.plan.own_values, [&]<bool kOwnValues>() {
      launch_kernel<attention_listed_latent<Element, kOwnValues>, sizeof(Block)>(
          {.blocks = blocks, .threads = kThreads, .early = true}, stream,
          ListedCall<kOwnValues>{call});
    });
    if (call.plan.cut_units == 0) return;
    launch_kernel<attention_listed_latent_join<Element>, sizeof(Report)>(
        {.blocks = blocks * kHelpers, .threads = kWarps * kWarpThreads, .early = true}, stream,
        call);
  });
}

}  // namespace attentile::cuda::hopper::latent
