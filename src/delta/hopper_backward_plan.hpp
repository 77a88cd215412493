// How Hopper's kernels run the delta rule's backward pass, and what they pass each other.
#pragma once

#include <cstdint>
#include <string>

#include "base/device_info.hpp"
#include "base/swizzle.hpp"
#include "base/workspace.hpp"
#include "delta/gpu_tiles.hpp"

namespace attentile {

namespace delta::hopper_backward {

// A panel is 64 x 64 numbers of 16 bits, swizzled as in shared memory.
inline constexpr int kPanelBytes = kChunkTokens * kPanelRowBytes;
inline constexpr int kMostKeyPanels = 2;
inline constexpr int kChunkNumbersBytes = 3840;

// A record holds the panels of one chunk and value head. These are their offsets in bytes.
struct RecordLayout {
  int key_panels = 0;
  int slices = 0;  // of 64 value features
  bool feature_decay = false;
  int key_bytes = 0;
  int first_slice = 0;
  int slice_bytes = 0;
  int bytes = 0;

  RecordLayout() = default;
  explicit RecordLayout(const DeltaProblem& problem)
      : key_panels(ceil_div(static_cast<int>(problem.key_features), kPanelColumns)),
        slices(ceil_div(static_cast<int>(problem.value_features), kPanelColumns)),
        feature_decay(problem.layouts.feature_log_decay.present()),
        key_bytes(key_panels * kPanelBytes),
        first_slice(queries_in() + (feature_decay ? 3 * key_bytes : 0)),
        slice_bytes(2 * (kPanelBytes + key_bytes)),
        bytes(slice(slices)) {}

  // What the preparation writes. Only a decay for each feature has the last three.
  static ATTENTILE_HOST_DEVICE int inverse(bool reverse) { return reverse ? kPanelBytes : 0; }
  static ATTENTILE_HOST_DEVICE int scores() { return 2 * kPanelBytes; }
  static ATTENTILE_HOST_DEVICE int queries_in() { return 3 * kPanelBytes; }
  ATTENTILE_HOST_DEVICE int keys_in() const { return queries_in() + key_bytes; }
  ATTENTILE_HOST_DEVICE int keys_out() const { return keys_in() + key_bytes; }

  // What the sweeps write, in the order in which the last kernel wants it.
  ATTENTILE_HOST_DEVICE int slice(int index) const { return first_slice + index * slice_bytes; }
  ATTENTILE_HOST_DEVICE int errors(int index, bool reverse) const {
    return slice(index) + (reverse ? kPanelBytes : 0);
  }
  ATTENTILE_HOST_DEVICE int state(int index, bool reverse) const {
    return slice(index) + 2 * kPanelBytes + (reverse ? key_bytes : 0);
  }
};

// A block's float32 sums of the gradients of q and k over the value heads of a group.
inline constexpr int kHeadSumsBytes = 2 * kChunkTokens * kMostKeyPanels * kPanelColumns * 4;

}  // namespace delta::hopper_backward

struct HopperDeltaBackwardPlan {
  delta::hopper_backward::RecordLayout record;
  int round_key_heads = 0;  // the kernels run for so many at a time, which bounds the workspace
  int block_slices = 0;     // that one block of the sweeps takes: 1 or 2
  int gradient_blocks = 0;

  // Offsets in the workspace.
  int64_t numbers = 0;
  int64_t records[2] = {};  // the rounded panels, and what their rounding lost
  int64_t head_sums = 0;
};

// Null if the kernels take the problem.
const char* hopper_backward_objection(const DeltaProblem& problem);

HopperDeltaBackwardPlan plan_hopper_backward(const DeltaProblem& problem, const GpuInfo& gpu,
                                             WorkspaceLayout& workspace);

std::string describe(const HopperDeltaBackwardPlan& plan);

}  // namespace attentile
