// What the loading and the multiplying warps of Hopper's V:N:M product share.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"
#include "base/cuda/tile/shared_tile.cuh"
#include "base/cuda/tile/warp_product.cuh"
#include "base/strided.hpp"
#include "vnm/gpu/tile_place.cuh"

namespace attentile::cuda::vnm_kernels {

inline constexpr int kConsumerWarps = 2 * kGroupWarps;
inline constexpr int kStripVectors = 80;

// One launch. The warps' loops are bound by the count of their instructions, so the host works out
// whatever it can.
struct HopperProduct {
  CUtensorMap values_map;
  CUtensorMap dense_map;
  TileOrder order;
  int sharers;
  vnm::DenseLoad dense_load;
  bool sparse;
  bool values_by_words;
  bool positions_by_words;
  unsigned heads;
  int steps;
  int kept;  // values in a row of the left operand
  int words;
  unsigned v;  // this and the next three describe the lists
  int m;
  int width;
  int gathered;
  int box_bytes;  // of the dense operand
  vnm::Writes writes;
  bool read_once;
  Strided<const int32_t> lists;  // absent if every column is gathered
  Strided<const uint16_t> dense;
  Strided<const uint16_t> values;
  Strided<const uint32_t> positions;
  Strided<uint16_t> out;

  ATTENTILE_HOST_DEVICE bool gathers() const { return vnm::gathers(dense_load); }
  ATTENTILE_HOST_DEVICE bool threads_copy() const { return gathers() || values_by_words; }
  ATTENTILE_HOST_DEVICE bool by_rows() const {
    return dense_load == vnm::DenseLoad::rows || dense_load == vnm::DenseLoad::gathered_rows;
  }
};

template <typename Shape>
struct HopperTile : TilePlace {
  int batch;
  int head;

  ATTENTILE_DEVICE HopperTile(const HopperProduct& call, unsigned index)
      : TilePlace(call.order.place<Shape>(index)),
        batch(item / call.heads),
        head(item % call.heads) {}

  template <typename T>
  ATTENTILE_DEVICE T* at(const Strided<T>& matrix, int row, int column) const {
    return &matrix.at(batch, head, row, column);
  }

  // An axis along which a matrix broadcasts has size 1 in its map.
  ATTENTILE_DEVICE BoxOrigin origin(const RowStrides& strides, int row, int column) const {
    return {column, row, strides.head != 0 ? head : 0, strides.batch != 0 ? batch : 0};
  }
};

struct SlotBarriers {
  Barrier full;
  Barrier empty;
};

// One side's place in a ring of slots.
template <int kStages>
class Cursor {
 public:
  ATTENTILE_DEVICE explicit Cursor(SlotBarriers (&ring)[kStages]) : ring_(ring) {}

  ATTENTILE_DEVICE int next() const { return slot_; }

  ATTENTILE_DEVICE int wait_until_empty() {
    ring_[slot_].empty.wait(parity_ ^ 1);
    return advance();
  }

  ATTENTILE_DEVICE int wait_until_full() {
    ring_[slot_].full.wait(parity_);
    return advance();
  }

 private:
  ATTENTILE_DEVICE int advance() {
    const int before = slot_++;
    if (slot_ == kStages) {
      slot_ = 0;
      parity_ ^= 1;
    }
    return before;
  }

  SlotBarriers* ring_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

// A slot on the right holds a step of the dense operand. One on the left holds 64 values of each
// row, which is a line of the cache, and two steps of a V:N:M matrix.
template <typename Shape>
struct HopperMemory {
  static constexpr int kLeftStages = Shape::kLeftStages;

  union Right {
    SharedTile<kStepColumns, Shape::kColumns> rows;
    SharedTile<Shape::kColumns, kStepColumns> columns;
  } dense[Shape::kStages];
  SharedTile<Shape::kRows, kPanelColumns> values[kLeftStages];
  uint16_t positions[kLeftStages][Shape::kRows][kPanelColumns / 8];
  uint4 strips[kConsumerWarps][kStripVectors];  // results leave through these
  SlotBarriers right[Shape::kStages];
  SlotBarriers left[kLeftStages];
};

}  // namespace attentile::cuda::vnm_kernels
