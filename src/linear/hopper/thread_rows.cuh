// Walks over the vectors of a matrix in global memory with few instructions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cuda/ptx/opaque.cuh"
#include "linear/gpu/global_panel.cuh"

namespace attentile::cuda::linear_kernels {

// This thread's vector in each of kPanels runs of 128 bytes, in the rows that RawPanel gives it.
template <int kPanels>
class ThreadRows {
  using Raw = RawPanel<BFloat16>;

 public:
  // Of the head at `offset`: `rows` rows from the first on, and the columns up to `end_column`.
  ATTENTILE_DEVICE ThreadRows(const HeadView& view, int64_t offset, int element_bytes,
                              int64_t first_row, int rows, int first_column, int64_t end_column)
      : stride_(view.layout.row * element_bytes) {
    const int column = first_column + Raw::column() * 2 / element_bytes;
    data_ =
        held(view.data + (offset + column) * element_bytes + (first_row + Raw::row(0)) * stride_);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      rows_[panel] = opaque(
          column + panel * kPanelRowBytes / element_bytes < end_column ? rows - Raw::row(0) : 0);
    }
  }

  // Calls visit(panel, pass, address, present) for the 64 rows from `first` on.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each(int first, Visit visit) const {
    std::byte* address = data_ + static_cast<uint32_t>(first) * stride_;
#pragma unroll
    for (int pass = 0; pass < Raw::kPasses; ++pass, address += Raw::kPassRows * stride_) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        visit(panel, pass, address + panel * kPanelRowBytes,
              first + pass * Raw::kPassRows < rows_[panel]);
      }
    }
  }

  // For bfloat16: copies the first kCopied panels, with zeros for what is not present, and brings
  // the others into the L2 cache.
  template <int kCopied = kPanels>
  ATTENTILE_DEVICE void start_copies(int first, SplitPanel<1>* panels) const {
    const uint32_t target =
        shared_address(panels) + swizzled_offset(kSide, Raw::row(0), Raw::column() / 8);
    for_each(first, [&](int panel, int pass, const std::byte* address, bool present) {
      if (panel >= kCopied) return prefetch_line(address, present && Raw::column() == 0);
      copy_vector(target + (panel * kSide + pass * Raw::kPassRows) * kPanelRowBytes, address,
                  present);
    });
  }

  ATTENTILE_DEVICE void prefetch(int first) const { start_copies<0>(first, nullptr); }

 private:
  std::byte* data_;
  uint64_t stride_;
  int rows_[kPanels];
};

}  // namespace attentile::cuda::linear_kernels
