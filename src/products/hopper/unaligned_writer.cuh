// Writes a warp's 16 rows of a result that the copy engine cannot write, such as scores of odd
// length. A store to part of a 32-byte sector makes the L2 cache fetch the rest, so each row holds
// back its last elements until the next tile completes their sector.
#pragma once

#include <cstdint>
#include <type_traits>

#include "products/hopper/block.cuh"

namespace attentile::cuda::products_kernels {

// Serves one run of adjacent tiles, and must be offered each of them, from left to right.
template <typename Block>
class UnalignedWriter {
 public:
  using Sums = Accumulator<Block::Grid::kColumns>;

  ATTENTILE_DEVICE UnalignedWriter(const HopperParameters& parameters, unsigned char* staging,
                                   const TileRun& run, int first_row)
      : parameters_(parameters),
        schedule_(parameters.schedule),
        staging_(staging),
        first_row_(first_row),
        columns_{run.first_column, run.end_column} {
    if (!kCompiled || !schedule_.adjacent_tiles) return;
    result_ = reinterpret_cast<Bits*>(parameters.result) +
              parameters.product.items.offsets(run.item).result + first_row * row_stride();
  }

  // Returns false if it leaves the tile to another writer, as it does when told to `skip` it.
  ATTENTILE_DEVICE bool write(Sums sums, int column, bool skip) {
    if constexpr (kCompiled) {
      if (!schedule_.adjacent_tiles) return false;
      const int computed = first_row_ + schedule_.extent.highest_column + 1 - column;
      sums.for_each([&](float& value, int, int) { value *= parameters_.scale; });
      if (schedule_.fills && computed < kColumns) fill_above(sums, computed, parameters_.fill);
      uint32_t words[2 * kPanelWords];
      pack(sums, words);

      // A panel at or after `end` only writes what was held back.
      const int end = skip ? column : columns_.end;
      const int reach = schedule_.fills ? end : smaller(end, column + computed + kRows - 1);
      const int next = column + kColumns;
#pragma unroll 1
      for (; column < smaller(reach + kHeld - 1, next + (next >= end)); column += kPanelWidth) {
        stage(words);
        write_panel(column, end);
#pragma unroll
        for (int i = 0; i < kPanelWords; ++i) words[i] = words[kPanelWords + i];
      }
      if (skip) columns_.begin = next;
    }
    return kCompiled && !skip;
  }

 private:
  using Element = typename Block::Element;
  using Bits = std::conditional_t<Block::kFloat32, uint32_t, uint16_t>;
  static constexpr int kBytes = sizeof(Element);
  static constexpr int kRows = products::kStoredRows;
  static constexpr int kColumns = Block::Grid::kColumns;
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kSectorBytes = 32;
  static constexpr int kHeld = kSectorBytes / kBytes;
  static constexpr int kPanelWidth = kPanelRowBytes / kBytes;
  static constexpr int kPanelWords = kRows * kPanelRowBytes / 4 / kWarpThreads;
  // An odd number of vectors, so that eight rows meet all the banks.
  static constexpr int kPitch = (kHeld + kPanelWidth + kWidth) * kBytes;
  static constexpr bool kCompiled = kColumns == 2 * kPanelWidth && !Block::kUnalignedLeft;
  static_assert(!kCompiled || kRows * kPitch <= sizeof(Block::staging[0]));

  ATTENTILE_DEVICE int64_t row_stride() const { return parameters_.product.layouts.result.outer; }

  // Every four words are the thread's share of one sector of the 16 rows.
  static ATTENTILE_DEVICE void pack(const Sums& sums, uint32_t* words) {
#pragma unroll
    for (int i = 0; i < 2 * kPanelWords; ++i) {
      if constexpr (Block::kFloat32) {
        words[i] = __float_as_uint(sums.values[i]);
      } else {
        words[i] = pack_pair<Element>(sums.values[2 * i], sums.values[2 * i + 1]);
      }
    }
  }

  ATTENTILE_DEVICE void stage_sector(int sector, const uint32_t* four) const {
    const int lane = lane_index();
    unsigned char* const first = staging_ + sector * kSectorBytes;
    if constexpr (Block::kFloat32) {
      unsigned char* const own = first + lane / 4 * kPitch + lane % 4 * 8;
      *reinterpret_cast<uint2*>(own) = {four[0], four[1]};
      *reinterpret_cast<uint2*>(own + 8 * kPitch) = {four[2], four[3]};
    } else {
      store_matrices(shared_address(first) + lane % kRows * kPitch + lane / kRows * 16, four);
    }
  }

  // A staged row is the last sector's worth of the previous panel, and then this panel.
  ATTENTILE_DEVICE void stage(const uint32_t* words) {
    __syncwarp();
    stage_sector(0, held_);
#pragma unroll
    for (int i = 0; i < kPanelWords / 4; ++i) stage_sector(i + 1, words + 4 * i);
#pragma unroll
    for (int i = 0; i < 4; ++i) held_[i] = words[kPanelWords - 4 + i];
    __syncwarp();
  }

  // Eight lanes write four sectors of a row, from the one that holds `column`.
  ATTENTILE_DEVICE void write_panel(int column, int end_column) const {
    constexpr int kPasses = kRows / 4;
    const int lane = lane_index();
    uint32_t words[kPasses][4];
    int firsts[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = 4 * pass + lane / 8;
      const auto start = reinterpret_cast<uintptr_t>(result_ + row * row_stride());
      const int byte = kSectorBytes + lane % 8 * 16 - static_cast<int>(start % kSectorBytes);
      const uint32_t* const staged =
          reinterpret_cast<const uint32_t*>(staging_ + row * kPitch) + (byte >> 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[pass][i] =
            Block::kFloat32 ? staged[i] : __funnelshift_r(staged[i], staged[i + 1], byte * 8);
      }
      firsts[pass] = column - kHeld + static_cast<unsigned>(byte) / kBytes;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = 4 * pass + lane / 8;
      const int diagonal = first_row_ + row + schedule_.extent.highest_column;
      const int end = schedule_.fills ? end_column : smaller(end_column, diagonal + 1);
      if (first_row_ + row >= schedule_.extent.rows) continue;
      write_vector(result_ + row * row_stride() + firsts[pass], words[pass],
                   {columns_.begin - firsts[pass], end - firsts[pass]});
    }
  }

  static ATTENTILE_DEVICE void write_vector(Bits* target, const uint32_t* four, Range<int> kept) {
    if (kept.covers(0, kWidth)) {
      *reinterpret_cast<uint4*>(target) = {four[0], four[1], four[2], four[3]};
    } else if (kept.begin < kWidth && kept.end > 0) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto bits = static_cast<Bits>(four[i * kBytes / 4] >> i * kBytes % 4 * 8);
        if (kept.covers(i, 1)) target[i] = bits;
      }
    }
  }

  const HopperParameters& parameters_;
  const products::HopperSchedule& schedule_;
  unsigned char* staging_;
  Bits* result_ = nullptr;  // at the warp's first row
  int first_row_;
  Range<int> columns_;
  uint32_t held_[4] = {};
};

}  // namespace attentile::cuda::products_kernels
