// One product, as a kernel takes it.
#pragma once

#include <cstdint>

#include "vnm/format.hpp"

namespace attentile::vnm {

// With S the first operand, D the dense one and O the other:
enum class ProductKind {
  sparse,      // O = S D
  transposed,  // O = S^T D; CPU only
  sampled,     // S's values = O D^T at S's pattern; CPU only
  dense        // O = S D for a dense S; GPU only
};

// A pattern as the tensor cores take it, checked, and padded to whole tiles and steps.
struct PreparedPattern {
  MatrixItems items;     // those that differ in their patterns
  MatrixBatch metadata;  // [step, 32 words for each 16 rows]
  MatrixBatch sources;   // [block of rows, slot]: a row of D, or -1; absent if m is 4
  MatrixBatch spoiled;   // [1, row]: whether its pattern is not valid
  int64_t padded_rows = 0;
};

// How Hopper's kernel reads D: along its rows or its columns, by the copy engine or by threads.
enum class DenseLoad : uint8_t { rows, columns, gathered_rows, gathered_columns };

ATTENTILE_HOST_DEVICE bool gathers(DenseLoad load) { return load >= DenseLoad::gathered_rows; }

// How it stores O: in vectors along its rows, in vectors down its columns, or by elements.
enum class Writes : uint8_t { along, down, elements };

struct Product {
  ProductKind kind = ProductKind::sparse;
  MatrixItems items;
  Operand first;
  MatrixBatch dense;  // its rows are contiguous, unless dense_load says otherwise
  MatrixBatch other;
  int64_t columns = 0;  // of D and O

  // On the CPU.
  bool dense_has_empty_rows = false;  // it is worth looking for them
  bool dense_has_gaps = false;        // as CellWalk::marks_gaps leaves them
  bool other_has_gaps = false;

  // On a GPU.
  int tile = 0;                  // an index into kGpuTiles
  int tile_rows = 0;             // those that are used
  bool values_by_words = false;  // S's rows are whole, aligned words of 4 bytes, but not vectors
  PreparedPattern prepared;      // for the portable kernels

  // On Hopper.
  bool positions_by_words = false;
  DenseLoad dense_load = DenseLoad::gathered_rows;
  Operand chooser;         // for gathered_columns: O has only the columns of D that its blocks keep
  bool read_once = false;  // all tiles run at once, so the L2 cache need not keep D for later ones
  Writes writes = Writes::elements;
  int sharers = 1;  // the blocks of a cluster, one below the other, which share D
  int multiprocessors = 0;

  // The matrix whose lists of columns are gathered.
  const Operand& listed() const { return chooser.sparse() ? chooser : first; }
};

// On a GPU, follows out = left right where an operand was expanded, since the zeros that stood for
// its dropped elements turn what is not finite into NaN.
struct NanRedo {
  MatrixItems items;
  Operand left;
  Operand right;
  MatrixBatch out;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t terms = 0;
};

// ---- CPU ---------------------------------------------------------------------------------------

inline constexpr int64_t kCpuTileRows = 256;
inline constexpr int64_t kCpuPanelBytes = 512;  // the widest row of sums that registers hold

// The groups whose columns are one task's rows of a transposed product.
ATTENTILE_HOST_DEVICE int64_t cpu_task_groups(const Format& format) {
  return clamped<int64_t>(1024 / format.m, 1, kStepColumns / 4);
}

// Rows of kCpuPanelBytes in a worker's scratch memory: a panel, two sets of lists, and the sums.
ATTENTILE_HOST_DEVICE int64_t cpu_scratch_rows(const Product& product) {
  const Format& format = product.first.format;
  const bool transposed = product.kind == ProductKind::transposed;
  return 3 * kStepColumns + (transposed ? cpu_task_groups(format) * format.m : kCpuTileRows);
}

// ---- GPU ---------------------------------------------------------------------------------------

struct GpuTile {
  int rows;
  int columns;
  int warps;
  int slabs;  // of 16 rows, in each warp
  int stages;
  int left_stages = 0;  // on Hopper, where the left operand has a ring of its own
  int cost = 0;         // on Hopper: the relative time of a step
};

// Each family's are listed largest first. The portable ones fit twice on a multiprocessor of an
// A100, and once in 99 KB.
inline constexpr GpuTile kGpuTiles[] = {
    // wgmma.sp
    {128, 256, 8, 1, 5, 3, 100},
    {128, 256, 8, 1, 4, 3, 102},
    {128, 128, 8, 1, 6, 4, 60},
    {64, 256, 8, 1, 4, 4, 66},
    {64, 128, 8, 1, 7, 7, 43},
    // mma.sp
    {128, 128, 4, 4, 3},
    {64, 128, 4, 4, 3},
    {32, 128, 4, 2, 4},
    // float32
    {32, 128, 8, 0, 2}};
// Copies of words pass through the L1 cache, of which the first tile leaves too little.
inline constexpr int kFirstTileForWords = 1;
inline constexpr int kFirstPortableTile = 5;
inline constexpr int kFloat32Tile = 8;

}  // namespace attentile::vnm
