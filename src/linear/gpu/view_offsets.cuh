// A head's offsets in several views at once.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"
#include "linear/head_view.hpp"

namespace attentile::cuda::linear_kernels {

// Each lane works out one. HeadView::offset() takes a hundred instructions, and fetching a copy of
// them for each view would hold up a block's first loads. The views must be members of one object,
// and the whole warp must call both functions.
class ViewOffsets {
 public:
  template <typename... Views>
  ATTENTILE_DEVICE ViewOffsets(const HeadId& head_id, const HeadView& first, const Views&... rest) {
    const auto* const base = reinterpret_cast<const char*>(&first);
    int distance = 0;
    int lane = 0;
    ((distance = ++lane == lane_index()
                     ? static_cast<int>(reinterpret_cast<const char*>(&rest) - base)
                     : distance),
     ...);
    own_ = reinterpret_cast<const HeadView*>(base + distance)->offset(head_id);
  }

  // By the view's place among the arguments.
  ATTENTILE_DEVICE int64_t operator[](int index) const {
    return __shfl_sync(kWholeWarp, own_, index);
  }

 private:
  int64_t own_;
};

}  // namespace attentile::cuda::linear_kernels
