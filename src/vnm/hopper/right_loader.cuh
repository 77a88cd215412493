// Brings the rows of the dense operand that a tile needs to shared memory.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "vnm/hopper/pipeline.cuh"

namespace attentile::cuda::vnm_kernels {

// Stands in for the rows of a group that is out of place. Every row of a tile takes two of a
// group's four, so this spoils them all.
struct alignas(16) NanRow {
  uint16_t elements[256] = {};

  constexpr NanRow() {
    for (uint16_t& element : elements) element = 0xffff;
  }
};
static __device__ const NanRow kNanRow;

// The rows that a thread copies. Eight neighbouring lanes take one group of four in each step. Each
// of them looks up and checks the group of another step, a round of eight steps ahead.
class SourceRows {
 public:
  static constexpr int kRoundSteps = 8;
  static constexpr int kAbsent = -1;
  static constexpr int kAstray = -2;  // fills a group that is out of place

  ATTENTILE_DEVICE SourceRows(const HopperProduct& call, const int32_t* list, int first_slot)
      : call_(call),
        listed_(call.lists.present() ? call.gathered : 0),
        group_(first_slot / 4 + threadIdx.x % kRoundSteps * kStepGroups + threadIdx.x / 8),
        list_(list + group_ * 4 * call.lists.column) {
    look_up();
  }

  ATTENTILE_DEVICE void start_round() {
    const int first = has(0) ? group_ * call_.m : 0;
    const int end = smaller(first + call_.m, call_.width);
    bool astray = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int before = i == 0 ? first - 1 : fetched_[i - 1];
      astray |= has(i) & ((fetched_[i] <= before) | (fetched_[i] >= end));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) checked_[i] = astray ? kAstray : fetched_[i];
    group_ += kRoundSteps * kStepGroups;
    look_up();
  }

  // For a whole warp.
  ATTENTILE_DEVICE void find(int (&rows)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = __shfl_sync(kWholeWarp, checked_[i], step, kRoundSteps);
  }

 private:
  static constexpr int kStepGroups = kStepColumns / 4;
  static_assert(kStepGroups * kRoundSteps == kGroupThreads);

  ATTENTILE_DEVICE bool has(int i) const { return group_ * 4 + i < call_.gathered; }

  ATTENTILE_DEVICE void look_up() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fetched_[i] = has(i) ? group_ * 4 + i : kAbsent;
      if (group_ * 4 + i < listed_) fetched_[i] = list_[i * call_.lists.column];
    }
    list_ += kRoundSteps * kStepColumns * call_.lists.column;
  }

  const HopperProduct& call_;
  int listed_;
  int group_;
  const int32_t* list_;
  int checked_[4];
  int fetched_[4];
};

template <typename Shape>
class RightLoader {
 public:
  using Memory = HopperMemory<Shape>;

  ATTENTILE_DEVICE RightLoader(const HopperProduct& call, Memory& shared)
      : call_(call), shared_(shared), cursor_(shared.right), copy_(call.read_once) {}

  // For one warp.
  ATTENTILE_DEVICE void copy(const HopperTile<Shape>& tile) {
#pragma unroll 1
    for (int step = 0; step < call_.steps; ++step) copy_boxes(tile, step * kStepColumns);
  }

  // These two are for the block's first warpgroup.
  ATTENTILE_DEVICE SourceRows look_up(const HopperTile<Shape>& tile) const {
    const int32_t* const list = tile.at(call_.lists, tile.first_row / call_.v, 0);
    return {call_, list, call_.by_rows() ? 0 : tile.first_column};
  }

  // Calls before(step) ahead of each step's copies.
  template <typename Before>
  ATTENTILE_DEVICE void gather(const HopperTile<Shape>& tile, SourceRows sources, Before before) {
    if (call_.steps == 0) return;
    call_.by_rows() ? gather_rows(tile, sources, before) : gather_columns(tile, sources, before);
  }

 private:
  static constexpr int kPanels = Shape::kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kStepColumns * kPanelRowBytes;

  ATTENTILE_DEVICE unsigned char* panel(int slot, int index) const {
    return shared_.dense[slot].rows.panels[index];
  }

  // A box fills a panel, whichever way the matrix lies. The blocks of a cluster take turns at them.
  // The copy engine is slow to make zeros, so boxes past the last column are left out.
  ATTENTILE_DEVICE void copy_boxes(const HopperTile<Shape>& tile, int first) {
    const int slot = cursor_.wait_until_empty();
    if (!elect_one()) return;
    const bool by_rows = call_.by_rows();
    const int boxes = ceil_div<unsigned>(tile.columns, kPanelColumns);
    Barrier& full = shared_.right[slot].full;
    full.arrive_expecting(boxes * call_.box_bytes);
    const auto origin = [&](int index) {
      const int column = tile.first_column + index * kPanelColumns;
      return tile.origin(call_.dense.strides, by_rows ? first : column, by_rows ? column : first);
    };
    if (call_.sharers == 1) {
#pragma unroll
      for (int index = 0; index < kPanels; ++index) {
        if (index < boxes) copy_box(panel(slot, index), call_.dense_map, origin(index), full);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kPanels; pair += 2) {
        const int index = pair + blockIdx.x % 2;
        if (index < boxes)
          multicast_box(panel(slot, index), call_.dense_map, origin(index), full, 0b11);
      }
    }
  }

  template <typename Before>
  ATTENTILE_DEVICE void gather_rows(const HopperTile<Shape>& tile, SourceRows& sources,
                                    Before before) {
    const int column = threadIdx.x % 8 * 8;
    const uint16_t* const dense = tile.at(call_.dense, 0, tile.first_column + column);
    before(0);
#pragma unroll 1
    for (int step = 0; step < call_.steps;) {
      sources.start_round();
      const int end = smaller(step + SourceRows::kRoundSteps, call_.steps);
#pragma unroll 1
      do {
        int rows[4];
        sources.find(rows, step);
        fill_slot([&](int i, int index, uint32_t target) {
          const int across = index * kPanelColumns;
          copy_(target, line(dense, rows[i], call_.dense.strides.row) + across,
                across < (rows[i] == SourceRows::kAbsent ? 0 : tile.columns - column));
        });
        if (++step < call_.steps) before(step);
      } while (step < end);
    }
  }

  // The tile's columns stay the same from step to step.
  template <typename Before>
  ATTENTILE_DEVICE void gather_columns(const HopperTile<Shape>& tile, SourceRows& sources,
                                       Before before) {
    sources.start_round();
    int columns[kPanels][4];
#pragma unroll
    for (int index = 0; index < kPanels; ++index) sources.find(columns[index], index);
    const uint16_t* const dense = tile.at(call_.dense, 0, 0);
#pragma unroll 1
    for (int step = 0; step < call_.steps; ++step) {
      before(step);
      const int row = step * kStepColumns + threadIdx.x % 8 * 8;
      fill_slot([&](int i, int index, uint32_t target) {
        copy_(target, line(dense + row, columns[index][i], call_.dense.column),
              row < call_.kept && columns[index][i] != SourceRows::kAbsent);
      });
    }
  }

  static ATTENTILE_DEVICE const uint16_t* line(const uint16_t* first, int index, int64_t stride) {
    static_assert(Shape::kColumns <= sizeof(NanRow) / sizeof(uint16_t));
    const uint16_t* const inside = first + static_cast<unsigned>(index) * stride;
    return index >= 0 ? inside : kNanRow.elements;
  }

  // A thread takes one vector of its group's four lines in every panel: copy(line, panel, target).
  template <typename Copy>
  ATTENTILE_DEVICE void fill_slot(Copy copy) {
    // The shuffle in unhoisted() is what StreamingCopy asks for.
    const uint32_t first =
        unhoisted(shared_address(panel(cursor_.next(), 0)) +
                  swizzled_offset(kStepColumns, threadIdx.x / 8 * 4, threadIdx.x % 8));
    const int slot = cursor_.wait_until_empty();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int index = 0; index < kPanels; ++index) {
        copy(i, index, (first ^ i * 16) + i * kPanelRowBytes + index * kPanelBytes);
      }
    }
    arrive_after_copies(shared_.right[slot].full);
  }

  const HopperProduct& call_;
  Memory& shared_;
  Cursor<Shape::kStages> cursor_;
  StreamingCopy copy_;
};

}  // namespace attentile::cuda::vnm_kernels
