// What a warp does in all three kernels: its place in the block, its part in gathering the passing
// rows, and how it stores its results.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/sparse/portable/products.cuh"
#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda::listed::portable {

// A passing row of K and V, or of Q and dO.
template <typename Element>
struct RowPair {
  const Element* key;
  const Element* value;
  bool present;  // otherwise it is not read, and counts as zeros
};

template <typename Element>
class Warp {
 public:
  ATTENTILE_DEVICE explicit Warp(const GatherBlock& block) : block_(block) {
    const int warp = warp_index();
    slab_ = warp / block.slices;
    slice_ = warp - slab_ * block.slices;
  }

  ATTENTILE_DEVICE int slab() const { return slab_; }
  ATTENTILE_DEVICE bool has_first_slice() const { return slice_ == 0; }
  ATTENTILE_DEVICE int first_column() const { return slice_ * kSliceFeatures<Element>; }
  // This thread's r-th, of the block's kept rows.
  ATTENTILE_DEVICE int row(int r) const { return slab_ * kRows + lane_index() / 4 + r * 8; }

  ATTENTILE_DEVICE PassingSlice keys_in(int stage) const {
    return {stage + slice_ * kSlicePanels * kPanelBytes, block_.key_panels - slice_ * kSlicePanels};
  }
  ATTENTILE_DEVICE PassingSlice values_in(int stage) const {
    return {keys_in(stage).offset + block_.value_offset,
            block_.value_panels - slice_ * kSlicePanels};
  }

  ATTENTILE_DEVICE void keep(KeptSlice<Element>& kept, int r, const GlobalRows& tensor, int item,
                             int head, int row, bool present) const {
    kept.load(r,
              reinterpret_cast<const char*>(tensor.row<Element>(item, head, row) + first_column()),
              present ? (tensor.columns - first_column()) * int{sizeof(Element)} : 0);
  }

  // For the whole block. Each step is prepared, then behind a barrier gathered into a stage, and
  // some steps later used. It ends when use(step, stage) returns false, which it must for the first
  // step that gathered nothing.
  template <typename Prepare, typename Gather, typename Use>
  ATTENTILE_DEVICE void run_steps(Prepare prepare, Gather gather, Use use) const {
    static_assert(GatherBlock::kMostStages == 4);
    const int ahead = block_.stages - 1;
    int stage = 0;
#pragma unroll 1
    for (int step = 0;; ++step) {
      prepare(step);
      if (ahead == 3) {
        wait_for_copies<2>();
      } else if (ahead == 2) {
        wait_for_copies<1>();
      } else {
        wait_for_copies<0>();
      }
      __syncthreads();
      gather(step, stage);
      commit_copies();
      stage += block_.stage_bytes;
      if (stage == block_.exchange_offset) stage = 0;
      if (ahead == 0) [[unlikely]] {
        wait_for_copies<0>();
        __syncthreads();
      }
      if (step >= ahead && !use(step - ahead, stage)) return;
    }
  }

  // Starts this warp's copies into a stage. The whole warp calls find(row), which gives a RowPair.
  template <typename Find>
  ATTENTILE_DEVICE void gather(int stage, int key_columns, int value_columns, Find find) const {
    constexpr int kRowsAtOnce = 4;
    constexpr int kPanelFeatures = kPanelRowBytes / sizeof(Element);
    const int vector = lane_index() % 8;
    const int column = first_column() + vector * (kPanelFeatures / 8);
    const uint32_t memory = shared_address(in_shared<char>(0));
#pragma unroll 1
    for (int first = slab_ * kRowsAtOnce; first < kRows; first += block_.slabs * kRowsAtOnce) {
      const int row = first + lane_index() / 8;
      const RowPair<Element> pair = find(row);
      const auto copy = [&](PassingSlice target, const Element* source, int columns) {
#pragma unroll
        for (int panel = 0; panel < kSlicePanels; ++panel) {
          if (panel >= target.panels) break;
          copy_vector(
              memory + target.offset + swizzled_offset(kRows, row, vector) + panel * kPanelBytes,
              source + column + panel * kPanelFeatures,
              pair.present & (column + panel * kPanelFeatures < columns));
        }
      };
      copy(keys_in(stage), pair.key, key_columns);
      if (block_.value_offset != 0) copy(values_in(stage), pair.value, value_columns);
    }
  }

  // For the whole block, once in a step. Turns each slice's part of some products into the whole,
  // with the same bits in all warps of a slab.
  template <int kCount>
  ATTENTILE_DEVICE void add_slices(Scores (&products)[kCount]) const {
    if (block_.slices == 1) return;
    constexpr int kVectors = 2 * kCount;
    float4* const parts = in_shared<float4>(block_.exchange_offset) + lane_index() +
                          slab_ * block_.slices * kVectors * kWarpThreads;
    const auto for_each_vector = [&](int slice, auto visit) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        visit(products[i / 2].values + i % 2 * 4, parts[(slice * kVectors + i) * kWarpThreads]);
    };
    for_each_vector(slice_, [](float* own, float4& part) {
      part = {own[0], own[1], own[2], own[3]};
      own[0] = own[1] = own[2] = own[3] = 0;
    });
    __syncthreads();
#pragma unroll 1
    for (int slice = 0; slice < block_.slices; ++slice) {
      for_each_vector(slice, [](float* own, float4 part) {
        own[0] += part.x;
        own[1] += part.y;
        own[2] += part.z;
        own[3] += part.w;
      });
    }
  }

  // Stores the block's first `rows` rows, of which place_of(row) gives the beginning.
  template <typename PlaceOf>
  ATTENTILE_DEVICE void store(const ResultRows& target, int rows, PlaceOf place_of,
                              const SliceSums<Element>& sums,
                              const float (&factors)[kThreadRows]) const {
    // scatter_rows counts the rows of a warpgroup.
    const int shift =
        (slab_ - static_cast<int>(threadIdx.x % kGroupThreads / kWarpThreads)) * kRows;
    scatter_rows<Element>(
        target, rows - shift, [&](int row) { return place_of(row + shift); }, sums, factors,
        first_column());
  }

 private:
  const GatherBlock& block_;
  int slab_;
  int slice_;
};

}  // namespace attentile::cuda::listed::portable
