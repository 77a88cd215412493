// What the plans of all kernels that are built from the portable tiles share.
#pragma once

#include <climits>
#include <cstdint>
#include <string>

#include "attention/plans/portable_plan.hpp"
#include "base/failure.hpp"

namespace attentile {

class PortablePlanner {
 public:
  PortablePlanner(const AttentionProblem& problem, const GpuInfo& gpu, const CommonGpuPlan& common,
                  WorkspaceLayout& workspace)
      : problem_(problem),
        layouts_(problem.layouts),
        gpu_(gpu),
        common_(common),
        workspace_(workspace) {}

  PortableSplits splits();

  // `columns` are those of the result.
  template <typename List>
  PortableLaunch query_major(const List& list, int64_t columns) const {
    const int index = first_fit(list);
    return launch(index, list.at(static_cast<size_t>(index)), columns,
                  {problem_.query_heads, problem_.queries, problem_.group_heads(), problem_.keys});
  }

 protected:
  struct Workload {
    int64_t heads;
    int64_t kept_rows;
    int64_t heads_per_stream;  // neighbouring heads that the same rows pass by
    int64_t passing_rows;
  };

  template <typename List>
  int first_fit(const List& list, int64_t widest = INT_MAX) const {
    const bool general = needs_general_kernels(problem_);
    for (size_t index = 0; index < list.size(); ++index) {
      const auto& tiles = list[index];
      const bool takes_problem = tiles.split() == (problem_.type() == ElementType::float32) &&
                                 (tiles.general() || !general) &&
                                 (tiles.wide() || problem_.most_features() <= tiles.features);
      const bool fits_card = shared_bytes_of(tiles) <= gpu_.shared_memory_bytes &&
                             (common_.hopper || tiles.products() == Products::mma);
      if (takes_problem && fits_card && tiles.features <= widest) return static_cast<int>(index);
    }
    fail(Fault::internal_error, "no portable kernel fits a problem that was accepted");
  }

  static bool needs_general_kernels(const AttentionProblem& problem);
  static int checked_count(int64_t count);
  PortableLaunch launch(int index, const PortableTiles& tiles, int64_t columns,
                        const Workload& work) const;
  PortableSplit split(const Layout& layout, int64_t heads, int64_t rows, int64_t columns);

  const AttentionProblem& problem_;
  const AttentionOperands<Layout>& layouts_;
  const GpuInfo& gpu_;
  const CommonGpuPlan& common_;
  WorkspaceLayout& workspace_;
};

template <typename List>
std::string describe_tiles(const List& list, int index, const char* kept, const char* passing,
                           int64_t blocks) {
  const PortableTiles& tiles = list.at(static_cast<size_t>(index));
  return concatenate(tiles.general() ? "general" : "plain", " tier",
                     tiles.products() == Products::wgmma ? " with wgmma" : "", ", tiles of ",
                     tiles.kept, " ", kept, " x ", tiles.passing, " ", passing, " x ",
                     tiles.features, tiles.wide() ? " features at a time; " : " features; ", blocks,
                     " blocks\n");
}

}  // namespace attentile
