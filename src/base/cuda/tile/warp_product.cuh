// Matrix products of one warp with mma.sync. A warp holds one or more slabs of 16 rows; each has
// the layout of an Accumulator. Every slab reuses the right operand, whose trip from shared memory
// is what limits the speed of a single one.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/tile/operand_tile.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda {

inline constexpr int kSlabRows = 16;

// Code compiled for Hopper alone multiplies with wgmma. It must then use split operands and one
// slab a warp, keep tiles aligned to 1024 bytes, and send a warpgroup's four warps the same way.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kUsesWgmma = true;
#else
inline constexpr bool kUsesWgmma = false;
#endif

// This thread's r-th row of a slab, counted from the warp's first.
ATTENTILE_DEVICE int slab_row(int slab, int r) {
  return slab * kSlabRows + lane_index() / 4 + r * 8;
}

// Shares a matrix out among a block's warps: down its rows first, and then across.
template <int kRows, int kAllColumns, int kWarps, int kSlabCount>
struct WarpGrid {
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kWarpRows = kSlabs * kSlabRows;
  static constexpr int kDown = kRows / kWarpRows;
  static constexpr int kAcross = kWarps / kDown;
  static constexpr int kColumns = kAllColumns / kAcross;
  static_assert(kDown * kWarpRows == kRows && kDown * kAcross == kWarps && kColumns % 16 == 0);

  static ATTENTILE_DEVICE int first_row() {
    const unsigned warp = kUsesWgmma ? warp_index() : threadIdx.x / kWarpThreads;
    return (kAcross == 1 ? warp : warp % kDown) * kWarpRows;
  }

  static ATTENTILE_DEVICE int first_column() {
    return kAcross == 1 ? 0 : threadIdx.x / kWarpThreads / kDown * kColumns;
  }
};

template <int kSlabs, int kColumns>
struct WarpMatrix {
  Accumulator<kColumns> slabs[kSlabs];

  // Calls visit(value, slab, r, column), where the column counts from thread_first_column().
  template <typename Visit>
  ATTENTILE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      slabs[slab].for_each([&](float& value, int r, int column) { visit(value, slab, r, column); });
    }
  }

  ATTENTILE_DEVICE float& at(int slab, int r, int column) { return slabs[slab].at(r, column); }

  ATTENTILE_DEVICE void clear() {
    for_each([](float& value, int, int, int) { value = 0; });
  }
};

template <typename Grid>
using MatrixOf = WarpMatrix<Grid::kSlabs, Grid::kColumns>;

// A WarpMatrix as the left operand of another product.
template <typename Element, int kSlabs, int kColumns>
struct WarpFragments {
  Fragments<PartOf<Element>, kColumns> parts[kPartsOf<Element>][kSlabs];
  float units[kSlabs][kThreadRows];  // if split: what a row of the halves' product is worth

  // `magnitudes` are those of the right operand's rows. They lie along the sum, so they must be
  // multiplied in here, and that spoils `source`.
  ATTENTILE_DEVICE WarpFragments(WarpMatrix<kSlabs, kColumns>& source, const float* magnitudes) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kIsSplit<Element>) {
        split(slab, source.slabs[slab], magnitudes);
      } else {
        parts[0][slab].round_from(source.slabs[slab]);
      }
    }
  }

  ATTENTILE_DEVICE void load_left(uint32_t* words, int part, int slab, int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = parts[part][slab].words[4 * step + i];
  }

  template <int kTileRows, int kTileColumns>
  ATTENTILE_DEVICE void store(OperandTile<Element, kTileRows, kTileColumns>& tile, int first_row,
                              int first_column) const {
    static_assert(!kIsSplit<Element>);
    const unsigned first =
        swizzled_offset(kTileRows, first_row + slab_row(0, 0), first_column / 8) +
        thread_first_column() * 2;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        const int vector = i / 2;
        const int rows = vector / 8 * kTileRows + slab * kSlabRows + i % 2 * 8;
        *reinterpret_cast<uint32_t*>(tile.parts[0] + (first ^ vector % 8 * 16) +
                                     rows * kPanelRowBytes) = parts[0][slab].words[i];
      }
    }
  }

 private:
  ATTENTILE_DEVICE void split(int slab, Accumulator<kColumns>& source, const float* magnitudes) {
    float largest[kThreadRows] = {};
    source.for_each([&](float& value, int r, int column) {
      value *= column_entry(magnitudes, column);
      largest[r] = fmaxf(largest[r], fabsf(value));
    });
    float gain[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float magnitude = split_magnitude(row_maximum(largest[r]));
      gain[r] = split_gain(magnitude);
      units[slab][r] = magnitude * (kSplitUnit * kSplitUnit);
    }
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      split_pair(source.values[2 * i] * gain[i % 2], source.values[2 * i + 1] * gain[i % 2],
                 parts[0][slab].words[i], parts[1][slab].words[i]);
    }
    if constexpr (kUsesWgmma) {
      parts[0][slab].pin_all();
      parts[1][slab].pin_all();
    }
  }
};

// Adds a x b, over kSteps times 16 terms, to kBlocks times 16 of the result's columns. Of split
// operands it takes three products and leaves out low x low. kSwapped orders them so that b x a
// would round the same way.
template <typename Element, int kSteps, int kBlocks, bool kSwapped = false, int kSlabs,
          int kColumns, typename Left, typename Right>
ATTENTILE_DEVICE void multiply_steps(WarpMatrix<kSlabs, kColumns>& result, const Left& a,
                                     const Right& b, int first_step = 0, int first_block = 0,
                                     int result_block = 0) {
  constexpr int kParts = kPartsOf<Element>;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[kParts][kSlabs][4];
#pragma unroll
    for (int i = 0; i < kParts * kSlabs; ++i) {
      a.load_left(left[i / kSlabs][i % kSlabs], i / kSlabs, i % kSlabs, first_step + step);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t right[kParts][4];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        b.load_right(right[part], part, first_block + block, first_step + step);
      }
#pragma unroll
      for (int term = 2 * kParts - 2; term >= 0; --term) {
        const int left_part = kSwapped ? term / 2 : term % 2;
        const int right_part = kSwapped ? term % 2 : term / 2;
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i) {
          multiply_add<PartOf<Element>>(
              result.slabs[i / 2].values + (result_block + block) * 8 + i % 2 * 4,
              left[left_part][i / 2], right[right_part] + i % 2 * 2);
        }
      }
    }
  }
}

// Starts result = a x b with wgmma, as the same three products in the same order.
template <int kSteps, bool kSwapped = false, int kColumns, typename Left, typename Right>
ATTENTILE_DEVICE void start_split_product(Accumulator<kColumns>& result, const Left& a,
                                          const Right& b, int first_step, int panel = 0) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 3 * kSteps; ++i) {
    const int step = first_step + i / 3;
    const int term = 2 - i % 3;
    const int left_part = kSwapped ? term / 2 : term % 2;
    const uint32_t right = b.descriptor(kSwapped ? term % 2 : term / 2, step, panel);
    if constexpr (requires { a.descriptor(0, 0, 0); }) {
      Wgmma<kColumns>::template from_shared<Float16, false, false>(
          result.values, a.descriptor(left_part, step, 0), right, i > 0);
    } else {
      Wgmma<kColumns>::template from_registers<Float16, true>(
          result.values, a.parts[left_part][0].words + 4 * step, right, i > 0);
    }
  }
  wgmma_commit();
}

// Up to this many features a product always runs in full. Past it, a test for each panel skips the
// padding; the branches also keep the compiler from overlapping more than the registers can hold.
template <typename Element>
inline constexpr int kUntestedFeatures = kIsSplit<Element> ? 32 : 128;

// result += a x b, for two tiles that are zero from term `depth` to kDepth. The tensor cores
// truncate their sums, so split operands go through them a panel at a time; their magnitudes are
// left to the caller.
template <typename Element, int kDepth, bool kSwapped = false, int kSlabs, int kColumns,
          typename Left, typename Right>
ATTENTILE_DEVICE void add_product(WarpMatrix<kSlabs, kColumns>& result, const Left& a,
                                  const Right& b, int depth = kDepth) {
  constexpr int kSteps = kPanelColumns / 16;
  static_assert(kDepth % kPanelColumns == 0);
#pragma unroll
  for (int first = 0; first < kDepth; first += kPanelColumns) {
    if (first >= kUntestedFeatures<Element> && first >= depth) break;
    if constexpr (kIsSplit<Element>) {
      WarpMatrix<kSlabs, kColumns> term;
      term.clear();
      multiply_steps<Element, kSteps, kColumns / 16, kSwapped>(term, a, b, first / 16);
      result.for_each([&](float& sum, int slab, int r, int at) { sum += term.at(slab, r, at); });
    } else {
      multiply_steps<Element, kSteps, kColumns / 16>(result, a, b, first / 16);
    }
  }
}

// result = a x b, rounded as add_product does.
template <typename Element, int kDepth, bool kSwapped = false, int kSlabs, int kColumns,
          typename Left, typename Right>
ATTENTILE_DEVICE void set_product(WarpMatrix<kSlabs, kColumns>& result, const Left& a,
                                  const Right& b, int depth = kDepth) {
  if constexpr (kUsesWgmma) {
    static_assert(kIsSplit<Element> && kSlabs == 1 && kDepth <= 2 * kPanelColumns);
    constexpr int kSteps = kPanelColumns / 16;
    Accumulator<kColumns>& sum = result.slabs[0];
    start_split_product<kSteps, kSwapped>(sum, a, b, 0);
    if constexpr (kDepth > kPanelColumns) {
      Accumulator<kColumns> term;
      start_split_product<kSteps, kSwapped>(term, a, b, kSteps);
      term.finish();
      sum.pin_all();
      sum.for_each([&](float& value, int r, int column) { value += term.at(r, column); });
    } else {
      sum.finish();
    }
  } else {
    // Adding to -0 changes nothing, so the compiler drops the first panel's additions.
    result.for_each([](float& value, int, int, int) { value = kIsSplit<Element> ? -0.0F : 0.0F; });
    add_product<Element, kDepth, kSwapped>(result, a, b, depth);
  }
}

// result += a x b, for a left operand in registers and a right one that is zero past `columns`.
template <typename Element, int kSlabs, int kColumns, int kDepth, typename Right>
ATTENTILE_DEVICE void add_weighted_rows(WarpMatrix<kSlabs, kColumns>& result,
                                        const WarpFragments<Element, kSlabs, kDepth>& a,
                                        const Right& b, int columns) {
  constexpr int kPiece = kIsSplit<Element> && !kUsesWgmma ? kPanelColumns / 2 : kPanelColumns;
  constexpr int kWidth = kColumns > kUntestedFeatures<Element> ? kPiece : kColumns;
#pragma unroll
  for (int first = 0; first < kColumns; first += kWidth) {
    if (first >= kUntestedFeatures<Element> && first >= columns) break;
    if constexpr (kIsSplit<Element>) {
      WarpMatrix<kSlabs, kWidth> term;
      if constexpr (kUsesWgmma) {
        start_split_product<kDepth / 16>(term.slabs[0], a, b, 0, first / kPanelColumns);
        term.slabs[0].finish();
      } else {
        term.clear();
        multiply_steps<Element, kDepth / 16, kWidth / 16>(term, a, b, 0, first / 16);
      }
      term.for_each([&](float& value, int slab, int r, int column) {
        float& sum = result.at(slab, r, first + column);
        sum = fmaf(value, a.units[slab][r], sum);
      });
    } else {
      multiply_steps<Element, kDepth / 16, kWidth / 16>(result, a, b, 0, first / 16, first / 16);
    }
  }
}

// Gives a product of split tiles its true size. `rows` and `columns` are the whole tiles'.
template <typename Element, typename Grid, int kRows, int kColumns>
ATTENTILE_DEVICE void restore_magnitudes(MatrixOf<Grid>& product,
                                         const RowMagnitudes<Element, kRows>& rows,
                                         const RowMagnitudes<Element, kColumns>& columns) {
  if constexpr (kIsSplit<Element>) {
    // The magnitudes meet first, since a huge one and a tiny one may cancel.
    product.for_each([&](float& value, int slab, int r, int column) {
      const float unit =
          rows.values[Grid::first_row() + slab_row(slab, r)] * (kSplitUnit * kSplitUnit);
      value *= unit * column_entry(columns.from(Grid::first_column()), column);
    });
  }
}

// The rows from `first_row` on, shifted so that store_rows() finds this warp's slab there.
ATTENTILE_DEVICE RowSpan slab_span(const RowSpan& rows, int first_row) {
  const int shift = first_row - fresh_thread_index() % kGroupThreads / kWarpThreads * kSlabRows;
  return {rows.item, rows.head, rows.first + shift, rows.count - shift};
}

}  // namespace attentile::cuda
