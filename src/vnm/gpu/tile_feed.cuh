// A block's tile of a product, and the copies that bring each step of its sum to shared memory.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "base/swizzle.hpp"
#include "vnm/gpu/tile_place.cuh"
#include "vnm/product.hpp"

namespace attentile::cuda::vnm_kernels {

template <typename Element, typename Shape>
struct alignas(1024) Stage {
  static constexpr int kValueRowBytes = kStepValues * sizeof(Element);

  unsigned char gathered[kStepColumns * Shape::kColumns * sizeof(Element)];  // swizzled panels
  unsigned char values[Shape::kRows * kValueRowBytes];
  uint32_t metadata[Shape::kRows * vnm::kStepWords];

  // Rows of 64 bytes share a line of banks in pairs, so pairs are what the swizzle tells apart.
  static ATTENTILE_DEVICE int value_offset(int row, int vector) {
    return row * kValueRowBytes + (sizeof(Element) == 2 ? vector ^ (row >> 1 & 3) : vector) * 16;
  }
};

template <typename Element, typename Shape>
class TileFeed : public TilePlace {
 public:
  ATTENTILE_DEVICE explicit TileFeed(const vnm::Product& product)
      : TilePlace(TileOrder::of<Shape>(product, 1).template place<Shape>(blockIdx.x)),
        product_(product),
        steps(static_cast<int>(product.first.format.steps())) {
    const vnm::Format& format = product.first.format;
    kept_ = static_cast<int>(format.kept());
    values_ = &of<Element>(product.first.values)(first_row, 0);
    dense_ = of<Element>(product.dense).data + first_column + threadIdx.x % 8 * kWidth;
    metadata_ = of<uint32_t>(product.prepared.metadata).data;
    const int block = format.gathers() ? first_row / static_cast<int>(format.v) : 0;
    sources_ = &of<int32_t>(product.prepared.sources)(block, 0);
    find_sources(0);
  }

  template <typename T>
  ATTENTILE_DEVICE MatrixItem<T> of(const MatrixBatch& matrix) const {
    return matrix.item<T>(product_.items, item);
  }

  ATTENTILE_DEVICE bool is_sparse() const { return product_.kind == vnm::ProductKind::sparse; }

  ATTENTILE_DEVICE bool spoiled(int row) const {
    return is_sparse() && of<int32_t>(product_.prepared.spoiled).data[first_row + row] != 0;
  }

  // Starts the copies of a step, if there is one, as one group. Steps come in order.
  ATTENTILE_DEVICE void load(Stage<Element, Shape>& stage, int step) {
    if (step < steps) {
      load_gathered(stage);
      product_.values_by_words ? load_values<4>(stage, step) : load_values<16>(stage, step);
      load_metadata(stage, step);
      find_sources(step + 1);
    }
    commit_copies();
  }

 private:
  static constexpr int kWidth = 16 / sizeof(Element);
  static constexpr int kSlotsAtOnce = Shape::kThreads / 8;
  static constexpr int kOwnSlots = kStepColumns / kSlotsAtOnce;

  // The rows of the dense operand that this thread copies, looked up a step before they are needed.
  ATTENTILE_DEVICE void find_sources(int step) {
    const vnm::Format& format = product_.first.format;
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      const int slot = step * kStepColumns + i * kSlotsAtOnce + threadIdx.x / 8;
      if (format.gathers()) {
        next_[i] = step < steps ? sources_[slot] : -1;
      } else {
        const int row = is_sparse() ? slot : slot % 4 < 2 ? slot / 4 * 2 + slot % 2 : -1;
        next_[i] = row < format.width ? row : -1;
      }
    }
  }

  ATTENTILE_DEVICE void load_gathered(Stage<Element, Shape>& stage) const {
    const int vector = threadIdx.x % 8;
    const uint32_t target =
        shared_address(stage.gathered) + swizzled_offset(kStepColumns, threadIdx.x / 8, vector);
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      const Element* const row = dense_ + next_[i] * product_.dense.layout.row;
#pragma unroll
      for (int panel = 0; panel < Shape::kColumns / kWidth / 8; ++panel) {
        copy_vector(target + (panel * kStepColumns + i * kSlotsAtOnce) * kPanelRowBytes,
                    row + panel * 8 * kWidth,
                    (next_[i] >= 0) & ((panel * 8 + vector) * kWidth < columns));
      }
    }
  }

  template <int kPieceBytes>
  ATTENTILE_DEVICE void load_values(Stage<Element, Shape>& stage, int step) const {
    constexpr int kRowPieces = kStepValues * sizeof(Element) / kPieceBytes;
    constexpr int kRowsAtOnce = Shape::kThreads / kRowPieces;
    static_assert(kRowsAtOnce % 8 == 0, "the swizzle repeats every eight rows");
    const unsigned thread = fresh_thread_index();
    const int row = thread / kRowPieces;
    const unsigned byte = thread % kRowPieces * kPieceBytes;
    const int first = step * kStepValues + byte / sizeof(Element);
    const int rows_left = first < kept_ ? rows - row : 0;
    const int64_t stride = product_.first.values.layout.row;
    const Element* source = values_ + row * stride + first;
    const uint32_t target =
        shared_address(stage.values) + stage.value_offset(row, byte / 16) + byte % 16;
#pragma unroll
    for (int down = 0; down < Shape::kRows; down += kRowsAtOnce, source += kRowsAtOnce * stride) {
      const uint32_t at = target + down * stage.kValueRowBytes;
      kPieceBytes == 4 ? copy_word(at, source, down < rows_left)
                       : copy_vector(at, source, down < rows_left);
    }
  }

  ATTENTILE_DEVICE void load_metadata(Stage<Element, Shape>& stage, int step) const {
    const int thread = threadIdx.x;
    if (is_sparse() && thread * 4 < Shape::kRows * vnm::kStepWords) {
      copy_vector(shared_address(stage.metadata + thread * 4),
                  metadata_ + step * product_.prepared.metadata.layout.row +
                      first_row * vnm::kStepWords + thread * 4);
    }
  }

  const vnm::Product& product_;
  const Element* values_;
  const Element* dense_;
  const uint32_t* metadata_;
  const int32_t* sources_;
  int kept_;
  int next_[kOwnSlots];

 public:
  int steps;
};

}  // namespace attentile::cuda::vnm_kernels
