// A 16-bit left factor whose rows do not start at multiples of 16 bytes, as those of a score matrix
// of odd length. The copy engine cannot fetch it, so warps copy the aligned vectors around each
// row, and the consumers pick their elements out of those.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "products/hopper/step_product.cuh"

namespace attentile::cuda::products_kernels {

// The transform warps do this, in place of their usual job.
template <typename Block>
class LeftCopier {
 public:
  ATTENTILE_DEVICE LeftCopier(const HopperParameters& parameters, Block& block)
      : parameters_(parameters), schedule_(parameters.schedule), block_(block) {}

  ATTENTILE_DEVICE void run() {
    block_.for_each_task(parameters_, [&](const Task& task) { copy(task.uniform_run()); });
    wait_for_all_copies();
  }

 private:
  using Element = typename Block::Element;
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kTerms = Block::kTerms;

  // A left factor that is not kept has a run for each tile, so only a run's first tile loads it.
  // A thread copies one vector of every eighth row, since those rows are all shifted alike.
  ATTENTILE_DEVICE void copy(const TileRun& run) {
    if (run.first_column >= run.live_columns) return;
    const products::Product& product = parameters_.product;
    const MatrixLayout& layout = product.layouts.left;
    const Element* const corner = reinterpret_cast<const Element*>(parameters_.data.left) +
                                  product.items.offsets(run.item).left +
                                  run.first_row * layout.outer + run.first_term * layout.inner;
    Range<int> group_terms[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      group_terms[group] = schedule_.extent.terms_of(run.first_row + group * kBandSize, kBandSize);
    }
#pragma unroll 1
    for (int summand = 0; summand < schedule_.summands; ++summand) {
      const Element* const matrix = corner + product.summands.offsets(summand).left;
      const Element* source = matrix + own_row() * parameters_.left_stride;
      const int column =
          static_cast<int>(thread() % UnalignedBand::kRowVectors) * kWidth - shift_of(source);
      source += column;
#pragma unroll 1
      for (int term = run.first_term; term < run.end_term; term += kTerms) {
        const int slot = block_.left_ring.acquire(steps_++);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (!meets_step(group_terms[group], term, kTerms)) continue;
          if (own_row() >= kWidth || column >= kTerms) continue;
          copy_band(block_.left[slot][group], source + group * kBandSize * layout.outer,
                    run.first_row + group * kBandSize, term, column);
        }
        if (thread() == 0) {
          block_.left_shifts[slot] = shift_of(matrix);
          block_.landed[slot].arrive();
        }
        arrive_after_copies(block_.landed[slot]);
        source += kTerms * layout.inner;
      }
    }
  }

  // The thread's vectors start at `column` of the band, which may be negative.
  ATTENTILE_DEVICE void copy_band(UnalignedBand& band, const Element* source, int row, int term,
                                  int column) const {
    const int rows_left = schedule_.extent.rows - row;
    const int terms_left = schedule_.extent.terms - term;
    const int down = (parameters_.left.transposed ? terms_left : rows_left) - own_row();
    const int along = (parameters_.left.transposed ? rows_left : terms_left) - column;
    const uint32_t target = shared_address(band.bytes) + thread() * sizeof(uint4);
    const int64_t stride = kWidth * parameters_.left_stride;
    if (along >= kWidth) {
#pragma unroll
      for (int i = 0; i < kBandSize; i += kWidth, source += stride) {
        copy_vector(target + i * band.kRowBytes, source, i < down);
      }
    } else {
      const int bytes = larger(along, 0) * static_cast<int>(sizeof(Element));
#pragma unroll
      for (int i = 0; i < kBandSize; i += kWidth, source += stride) {
        copy_prefix(target + i * band.kRowBytes, source, i < down ? bytes : 0);
      }
    }
  }

  static ATTENTILE_DEVICE int own_row() { return thread() / UnalignedBand::kRowVectors; }

  static ATTENTILE_DEVICE int shift_of(const Element* first) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(first) % sizeof(uint4) / sizeof(Element));
  }

  static ATTENTILE_DEVICE unsigned thread() {
    return threadIdx.x - (kLoadingWarp + 1) * kWarpThreads;
  }

  const HopperParameters& parameters_;
  const products::HopperSchedule& schedule_;
  Block& block_;
  uint32_t steps_ = 0;
};

// Reads a warp's rows of a band in either order: by words where they are aligned, else by elements.
template <typename Element>
class UnalignedReader {
 public:
  using Left = LeftFragments<Element>;

  ATTENTILE_DEVICE UnalignedReader(const HopperParameters& parameters, int first_row)
      : parameters_(parameters), first_row_(first_row) {}

  // `shift` is that of the band's first row.
  ATTENTILE_DEVICE Left read(const UnalignedBand& band, int shift) const {
    constexpr int kPitch = UnalignedBand::kRowBytes / 2;
    const auto at = [&](int row, int column) {
      const int own_shift = (shift + row * static_cast<int>(parameters_.left_stride & 7)) & 7;
      return reinterpret_cast<const uint16_t*>(band.bytes) + row * kPitch + own_shift + column;
    };
    const int lane = fresh_thread_index() % kWarpThreads;
    const int row = first_row_ + lane / 4;
    const int term = lane % 4 * 2;
    if (parameters_.left.transposed) return gather<8, 8 * kPitch>(at(term, row), at(term + 1, row));
    const uint16_t* const first = at(row, term);
    if ((shift | parameters_.left_stride) % 2 != 0) return gather<8 * kPitch, 8>(first, first + 1);
    Left left;
#pragma unroll
    for (int i = 0; i < 4 * Left::kSlices; ++i) {
      left.words[i] = *reinterpret_cast<const uint32_t*>(first + i % 2 * 8 * kPitch + i / 2 * 8);
    }
    return left;
  }

 private:
  // From the thread's first two terms, and the distances to eight rows and to eight terms further.
  template <int kDown, int kAlong>
  static ATTENTILE_DEVICE Left gather(const uint16_t* even, const uint16_t* odd) {
    Left left;
#pragma unroll
    for (int i = 0; i < 4 * Left::kSlices; ++i) {
      const int offset = i % 2 * kDown + i / 2 * kAlong;
      left.words[i] = even[offset] | static_cast<uint32_t>(odd[offset]) << 16;
    }
    return left;
  }

  const HopperParameters& parameters_;
  int first_row_;
};

}  // namespace attentile::cuda::products_kernels
