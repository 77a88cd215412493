// How the portable kernels run a call of attention to listed keys. They take every call.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/sparse/list_tiling.hpp"
#include "base/swizzle.hpp"

namespace attentile {

enum class SparseKernel : uint8_t { forward, query_gradient, key_gradients };

// A block keeps some rows in registers, while others are gathered and pass by in steps. A warp has
// one slab of the kept rows, and of their features one slice.
struct GatherBlock {
  static constexpr int kRows = 16;  // of a slab, and of a step
  static constexpr int kSlicePanels = 2;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kMostSlabs = 4;
  static constexpr int kMostSlices = 9;  // 576 features of float32
  static constexpr int kMostStages = 4;
  static constexpr int kFactBytes = 512;  // after each stage's panels, about its passing queries
  static constexpr int kOwnBytes = 1152;  // after all else, for the kernel's own use

  // That the registers allow in a block, or on a multiprocessor, without spilling.
  static constexpr int most_warps(SparseKernel kernel) {
    return kernel == SparseKernel::forward ? 12 : 8;
  }

  int slabs = 1;
  int slices = 1;
  int stages = 1;
  // A stage has the panels of K or Q, and then those of V or dO.
  int key_panels = 0;
  int value_panels = 0;
  int value_offset = 0;  // 0 if the values lie in the keys
  int facts_offset = 0;
  int stage_bytes = 0;
  int exchange_offset = 0;  // where the slices add up their parts of the scores
  int own_offset = 0;

  ATTENTILE_HOST_DEVICE int kept_rows() const { return slabs * kRows; }
  int warps() const { return slabs * slices; }
  int shared_bytes() const { return own_offset + kOwnBytes; }
};

// A launch whose blocks keep the rows of a list.
struct ListLaunch {
  GatherBlock block;
  ListTiling tiling;
};

// A launch whose blocks keep keys. If the common plan sums keys, those are a part of one list.
// Otherwise they are a part of one block of keys, and all the rows that list it pass by.
struct KeyLaunch {
  GatherBlock block;
  int key_tiles = 1;  // of each list, or of each block of keys

  std::optional<KeyTermsPlan> terms;  // in place of atomic additions

  // A block of keys that twice as many lists name is cut into pieces of this many, or a few more.
  int piece_entries = 0;
  int slots = 0;  // the most pieces that a matrix of lists can have
  int64_t owners_offset = 0;
  int64_t pieces_offset = 0;
};

struct PortableSparsePlan {
  std::optional<ListLaunch> forward;
  std::optional<ListLaunch> query_gradient;
  std::optional<KeyLaunch> key_gradients;
  bool sums_keys = false;
};

PortableSparsePlan plan_portable_sparse(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                        SparseCommonPlan& common, WorkspaceLayout& workspace);

std::string describe(const PortableSparsePlan& plan);

}  // namespace attentile
