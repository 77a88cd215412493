#include <algorithm>

#include "base/cuda/staging/copy.hpp"
#include "base/staging.hpp"
#include "select/gpu/launches.hpp"
#include "select/plan.hpp"
#include "select/validate.hpp"

namespace attentile::selection {
namespace {

using namespace cuda::select_kernels;

class SlabRunner {
 public:
  SlabRunner(const Problem& problem, const GpuPlan& plan, std::byte* workspace, void* stream)
      : problem_(problem), plan_(plan), workspace_(workspace), stream_(stream) {}

  // Takes some rows through all the keys that they may see.
  void run(Slab slab) const {
    const int64_t keys = problem_.most_visible(slab.first_query + slab.queries - 1);
    const int64_t end = problem_.needs_scores(keys) ? keys : 0;
    for (int64_t key = 0; key < end; key += plan_.slab_keys) {
      slab.first_key = static_cast<int>(key);
      slab.keys = static_cast<int>(std::min(plan_.slab_keys, end - key));
      score(slab);
      if (plan_.parts > 1) search(slab, Search::Step::parts);
    }
    search(slab, plan_.parts > 1 ? Search::Step::join : Search::Step::whole);
  }

 private:
  template <typename T>
  T* buffer(int64_t offset) const {
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  void score(const Slab& slab) const {
    Layout layout = {.type = problem_.type(),
                     .batch = {problem_.k.layout.batch[problem_.batch.axes - 1]},
                     .row = problem_.k.layout.row,
                     .column = problem_.k.layout.column};
    void* keys =
        static_cast<std::byte*>(problem_.k.data) +
        problem_.offset(problem_.k, slab.first_item, slab.first_key) * size_of(layout.type);
    if (plan_.key_obstacle != nullptr) {
      // The layout claims no alignment, so this slab is copied even if it happens to have one.
      WorkspaceLayout unused;
      const MatrixShape shape{{.sizes = {slab.items}}, 1, slab.keys, problem_.features};
      const Staging staging = stage_if_needed(layout, shape, Staging::Direction::in, unused);
      cuda::copy_in(staging.copy, keys, buffer<void>(plan_.keys_offset), stream_);
      keys = buffer<void>(plan_.keys_offset);
    }
    Scoring scoring{.problem = {problem_, slab},
                    .slab = slab,
                    .slots = plan_.slots,
                    .padded_features = plan_.padded_features,
                    .schedule = schedule_for(problem_, plan_, slab),
                    .group = 0,
                    .heads = buffer<void>(plan_.heads_offset),
                    .weights = buffer<float>(plan_.weights_offset),
                    .keys = keys,
                    .key_item_stride = layout.batch[0],
                    .key_stride = layout.row,
                    .ranks = buffer<uint32_t>(plan_.ranks_offset),
                    .rank_pitch = static_cast<int>(plan_.slab_keys)};
    if (plan_.hopper_objection == nullptr) return launch_hopper_scoring(scoring, stream_);
    if (slab.first_key == 0) launch_preparation(scoring, stream_);
    for (; scoring.group < plan_.slots.groups(); ++scoring.group) {
      launch_portable_scoring(scoring, stream_);
    }
  }

  void search(const Slab& slab, Search::Step step) const {
    launch_search({.problem = {problem_, slab},
                   .slab = slab,
                   .step = step,
                   .ranks = buffer<uint32_t>(plan_.ranks_offset),
                   .rank_pitch = static_cast<int>(plan_.slab_keys),
                   .part_keys = plan_.part_keys,
                   .parts = plan_.parts,
                   .candidate_ranks = buffer<uint32_t>(plan_.candidate_ranks_offset),
                   .candidate_keys = buffer<int>(plan_.candidate_keys_offset),
                   .candidate_pitch = plan_.candidate_pitch},
                  stream_);
  }

  const Problem& problem_;
  const GpuPlan& plan_;
  std::byte* workspace_;
  void* stream_;
};

}  // namespace

void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  const Problem& problem = call.problem();
  if (problem.empty()) return;
  const SlabRunner runner(problem, plan, workspace, queue.stream);
  const int64_t last_axis = problem.batch.sizes[problem.batch.axes - 1];
  for (int64_t item = 0; item < problem.batch.count();) {
    const int64_t items = std::min(plan.slab_items, last_axis - item % last_axis);
    for (int64_t query = 0; query < problem.queries; query += plan.slab_queries) {
      runner.run(
          {.first_item = item,
           .first_query = query,
           .items = static_cast<int>(items),
           .queries = static_cast<int>(std::min(plan.slab_queries, problem.queries - query))});
    }
    item += items;
  }
}

}  // namespace attentile::selection
