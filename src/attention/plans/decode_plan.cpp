#include "attention/plans/decode_plan.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "base/failure.hpp"
#include "base/planning.hpp"
#include "base/strided_copy.hpp"
#include "base/swizzle.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

// The kernel counts the units of the whole schedule in 32 bits.
constexpr int64_t kMaxUnits = int64_t{1} << 29;

struct Pipeline {
  int resident_blocks;
  int keys;
  int least_stages;
};

// The first that fits is taken. With two blocks to a multiprocessor, one keeps memory busy while
// the other starts or ends a task.
constexpr std::array<Pipeline, 6> kPipelines = {
    {{2, 64, 2}, {2, 32, 2}, {1, 64, 2}, {1, 32, 2}, {1, 16, 2}, {1, 16, 1}}};

// The most that this many queries of a sequence can see between them.
int64_t keys_in_sight(const AttentionProblem& problem, int64_t queries) {
  return smaller(problem.band.left + problem.band.right + queries, problem.keys);
}

bool in_vectors(const Layout& layout, int64_t features) {
  int64_t steps = features | layout.head | layout.row;
  for (const int64_t stride : layout.batch) steps |= stride;
  return layout.column == 1 && layout.alignment >= kVectorBytes &&
         steps % kVectorBytes * size_of(layout.type) % kVectorBytes == 0;
}

// Values that are too wide for a warp go to several tasks, each of which reads the keys. If they
// lie in the keys, they go to several warps of one task instead.
void choose_columns(const AttentionProblem& problem, DecodeTiles& tiles) {
  constexpr int kStep = DecodeTiles::kColumnStep;
  const auto element = static_cast<int>(size_of(problem.type()));
  const auto stored = static_cast<int>(size_of(problem.layouts.k.type));
  const auto depth = round_up(static_cast<int>(larger<int64_t>(problem.key_features, 1)),
                              smaller(kPanelRowBytes / stored, kStep));
  tiles.query_pitch = depth * element;
  tiles.key_pitch = round_up(depth * stored, kPanelRowBytes);

  const auto columns = static_cast<int>(larger<int64_t>(problem.value_features, 1));
  const int parts = ceil_div(columns, DecodeTiles::kMaxColumns);
  if (!problem.values_in_keys) {
    tiles.column_parts = parts;
    tiles.warp_columns = tiles.columns = round_up(ceil_div(columns, parts), kStep);
    tiles.value_pitch = round_up(tiles.columns * stored, kPanelRowBytes);
    return;
  }
  tiles.warp_columns = tiles.columns = round_up(columns, kStep);
  tiles.key_pitch = larger(tiles.key_pitch, round_up(tiles.columns * stored, kPanelRowBytes));
  if (parts == 1) return;
  tiles.column_shift = parts == 2 ? 1 : 2;
  tiles.warp_columns =
      round_up(ceil_div(columns, 1 << tiles.column_shift), larger(kStep, kPanelRowBytes / stored));
}

// Gives each task as many stages as fit. Returns false if that leaves one too few.
bool fit_stages(int resident_blocks, int least_stages, const GpuInfo& gpu, DecodeTiles& tiles) {
  constexpr int64_t kReservedBytes = 1024;  // by the driver, for each block
  const auto room = static_cast<int>((gpu.shared_memory_bytes + kReservedBytes) / resident_blocks -
                                     kReservedBytes);
  for (int shift = 0; shift <= tiles.row_shift; ++shift) {
    tiles.stages[shift] =
        clamped((room - DecodeTiles::kParkedBytes - tiles.query_bytes(shift)) / tiles.stage_bytes(),
                least_stages, DecodeTiles::kMaxStages);
  }
  tiles.shared_bytes = room;
  return tiles.least_shared_bytes() <= room;
}

// These two decide the order of the sums.
void choose_rows_and_keys(int64_t group_rows, const GpuInfo& gpu, DecodeTiles& tiles) {
  const int most = smaller(DecodeTiles::row_shift_for(group_rows), 2 - tiles.column_shift);
  for (int shift = most; shift >= 0; --shift) {
    tiles.row_shift = shift;
    for (const auto& [resident_blocks, keys, least_stages] : kPipelines) {
      tiles.keys = keys;
      if (fit_stages(resident_blocks, least_stages, gpu, tiles)) return;
    }
  }
  fail(Fault::unsupported, "no GPU kernel takes this call: decoding needs ",
       tiles.least_shared_bytes(), " bytes of shared memory; the card has ",
       gpu.shared_memory_bytes);
}

// Returns how many blocks a multiprocessor holds.
int choose_stages(int most_blocks, const GpuInfo& gpu, DecodeTiles& tiles) {
  for (int blocks = most_blocks; blocks > 1; --blocks) {
    if (fit_stages(blocks, 2, gpu, tiles)) return blocks;
  }
  fit_stages(1, 1, gpu, tiles);
  return 1;
}

bool has_fixed_width(const AttentionProblem& problem, const GpuDecodePlan& plan, int row_bytes) {
  const DecodeTiles& tiles = plan.tiles;
  return size_of(problem.type()) == 2 &&
         std::has_single_bit(static_cast<unsigned>(tiles.columns)) && tiles.column_parts == 1 &&
         tiles.query_pitch == 2 * tiles.columns && !problem.values_in_keys &&
         tiles.keys == DecodeTiles::keys_at_fixed_width(row_bytes) && plan.q_in_vectors &&
         plan.k_in_vectors && plan.v_in_vectors;
}

// Returns how many blocks a multiprocessor holds.
int choose_tiles(const AttentionProblem& problem, const GpuInfo& gpu, GpuDecodePlan& plan) {
  DecodeTiles& tiles = plan.tiles;
  tiles.group_heads = static_cast<int>(problem.group_heads());
  tiles.groups = static_cast<int>(problem.query_heads) / tiles.group_heads;
  choose_columns(problem, tiles);
  const int group_rows = plan.most_queries * tiles.group_heads;
  choose_rows_and_keys(problem.batch_invariant ? DecodeTiles::kMaxRows : group_rows, gpu, tiles);
  tiles.row_shift = smaller(tiles.row_shift, DecodeTiles::row_shift_for(group_rows));
  tiles.rows = smaller(group_rows, tiles.tile_rows());

  const int row_bytes = tiles.columns * static_cast<int>(size_of(problem.layouts.k.type));
  plan.fixed_width = plan.hopper && has_fixed_width(problem, plan, row_bytes);
  if (!plan.fixed_width) return choose_stages(2, gpu, tiles);
  if (DecodeTiles::pairs_at_fixed_width(row_bytes)) tiles.value_pitch = 0;
  return choose_stages(DecodeTiles::blocks_at_fixed_width(row_bytes), gpu, tiles);
}

// What the host knows of the work, without the lengths.
struct Bounds {
  int usual_queries;  // of a sequence, if all have as many
  int64_t tasks;
  int key_tiles;  // of a task
  int levels;     // of its chunks
};

Bounds bounds_of(const AttentionProblem& problem, const GpuDecodePlan& plan) {
  const DecodeTiles& tiles = plan.tiles;
  const int64_t sequences = plan.items;
  Bounds bounds{.usual_queries = plan.most_queries,
                .tasks = sequences * tiles.tasks(plan.most_queries),
                .key_tiles = static_cast<int>(
                    ceil_div<int64_t>(keys_in_sight(problem, plan.most_queries), tiles.keys)),
                .levels = 0};
  int fewest_queries = plan.most_queries;
  if (problem.query_layout == QueryLayout::packed) {
    fewest_queries = 1;
    bounds.usual_queries =
        static_cast<int>(smaller<int64_t>(ceil_div(problem.queries, sequences), plan.most_queries));
    bounds.tasks = smaller(bounds.tasks, smaller(sequences, problem.queries) * tiles.tasks(1) +
                                             tiles.tasks(static_cast<int>(problem.queries)));
  }
  bounds.levels = plan.chunks.levels(tiles.tasks(fewest_queries), bounds.key_tiles);
  return bounds;
}

// Blocks of its own save a task the schedule and the second kernel. But they cannot help another
// task, so they are used only if even a full sequence leaves each of them little to do.
int choose_cluster(const GpuDecodePlan& plan, const Bounds& bounds, const GpuInfo& gpu) {
  constexpr int kFewTiles = 8;
  const DecodeTiles& tiles = plan.tiles;
  // Every sequence gets the blocks of the longest, and most of those would be idle.
  if (tiles.row_tiles(bounds.usual_queries) < tiles.row_tiles(plan.most_queries)) return 0;
  const int64_t tasks = plan.items * tiles.tasks(plan.most_queries);
  if (tasks > kMaxUnits) return 0;
  // A small slice of a card may have no room for a cluster.
  const int largest = plan.hopper && gpu.multiprocessors > 16 ? DecodeTiles::kMaxCluster : 1;
  // A task may have too many chunks for its blocks to hold one each, and then they need workspace.
  if (plan.chunks.present() && bounds.levels == 0) return 1;
  if (plan.chunks.present() && tasks > 8 * int64_t{gpu.multiprocessors}) return 0;
  const int parts = plan.chunks.present() ? 1 << bounds.levels : bounds.key_tiles;
  int cluster = 1;
  while (2 * cluster <= smaller(largest, parts) && 2 * cluster * tasks <= gpu.multiprocessors) {
    cluster *= 2;
  }
  const bool fills_card = 10 * cluster * tasks >= 9 * int64_t{gpu.multiprocessors};
  const int row_shift = DecodeTiles::row_shift_for(
      smaller(bounds.usual_queries * tiles.group_heads, tiles.tile_rows()));
  const int most_tiles = (fills_card ? 2 * kFewTiles : kFewTiles) >> row_shift;
  return bounds.key_tiles <= most_tiles * cluster || cluster == parts ? cluster : 0;
}

// Small blocks of the second kernel can start beside the first. Larger ones pay only if a few
// blocks must join many rows between them, at four columns for each thread.
int choose_join_threads(const GpuDecodePlan& plan, const Bounds& bounds) {
  constexpr int64_t kLeast = 128;
  const DecodeTiles& tiles = plan.tiles;
  const int64_t most = DecodeTiles::kMaxJoinThreads / (plan.chunks.present() ? 1 : 2);
  const int64_t rows = smaller(bounds.usual_queries * tiles.group_heads, tiles.rows);
  const int64_t pieces = rows * tiles.columns / 4 / ceil_div(plan.blocks, bounds.tasks);
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(clamped(pieces, kLeast, most))));
}

}  // namespace

// The costs are microseconds on an H200 at 128 features, fitted to both kernels' times.
bool decoding_is_faster(const AttentionProblem& problem, const GpuInfo& gpu) {
  constexpr double kDenseTile = 0.54;  // 128 queries by 64 keys
  constexpr double kDenseWave = 2.3;
  constexpr double kDecodeTile = 1.65;  // 64 rows by 64 keys
  constexpr double kDecodeStart = 8;    // beyond the dense kernel's
  if (!problem.has_rows()) return true;
  const int64_t group_heads = problem.group_heads();
  const int64_t group_rows = problem.queries * group_heads;
  if (problem.queries == 1 || group_rows <= DecodeTiles::kWarpRows) return true;

  constexpr int64_t kUsualBatch = 4;
  const int64_t batch = problem.batch_invariant ? kUsualBatch : problem.batch.count();
  const auto heads = static_cast<double>(batch * problem.query_heads);
  const auto count = [](int64_t size, int64_t tile) {
    return static_cast<double>(ceil_div(size, tile));
  };
  const double key_tiles = count(keys_in_sight(problem, problem.queries), DecodeTiles::kMaxKeys);
  const double waves = std::ceil(heads * count(problem.queries, 128) / gpu.multiprocessors);
  const double tasks =
      heads / static_cast<double>(group_heads) * count(group_rows, DecodeTiles::kMaxRows);
  return kDecodeStart + tasks * (key_tiles + 1) * kDecodeTile / gpu.multiprocessors <
         waves * (kDenseWave + key_tiles * kDenseTile);
}

GpuDecodePlan plan_gpu_decode(const AttentionProblem& problem, const GpuTarget& target,
                              int64_t most_queries) {
  const GpuInfo& gpu = target.gpu;
  const bool packed = problem.query_layout == QueryLayout::packed;
  const int64_t longest = packed ? smaller(problem.longest_queries, most_queries) : problem.queries;
  GpuDecodePlan plan;
  if (!problem.has_rows() || longest == 0 || longest > most_queries) return plan;
  plan.most_queries = static_cast<int>(longest);
  const int64_t* const sizes = problem.batch.sizes;
  plan.batch_axis = static_cast<int>(std::max_element(sizes, sizes + problem.batch.axes) - sizes);
  plan.items = sizes[plan.batch_axis];
  plan.multiprocessors = gpu.multiprocessors;
  plan.q_in_vectors = in_vectors(problem.layouts.q, problem.key_features);
  plan.k_in_vectors = in_vectors(problem.layouts.k, problem.key_features);
  plan.v_in_vectors =
      problem.values_in_keys || in_vectors(problem.layouts.v, problem.value_features);
  plan.out_in_vectors = in_vectors(problem.layouts.out, problem.value_features);
  plan.hopper = hopper_ruled_out(target) == nullptr;
  if (problem.batch_invariant) plan.chunks.filling = 3 * gpu.multiprocessors / 2;
  const int resident_blocks = choose_tiles(problem, gpu, plan);
  if (!problem.batch_invariant) plan.tiles.shared_bytes = plan.tiles.least_shared_bytes();

  const DecodeTiles& tiles = plan.tiles;
  const Bounds bounds = bounds_of(problem, plan);
  // That spares the cache's other contents, but a stream that is long runs slower for it.
  const int64_t short_stream_tiles = 4 * gpu.l2_bytes / tiles.stage_bytes();
  plan.evicts_first = tiles.row_tiles(bounds.usual_queries) == 1 &&
                      bounds.key_tiles <= short_stream_tiles / bounds.tasks;
  plan.cluster = choose_cluster(plan, bounds, gpu);
  if (plan.cluster > 0) {
    plan.blocks = plan.items * tiles.tasks(plan.most_queries) * plan.cluster;
    plan.slots =
        2 * larger(bounds.levels - std::countr_zero(static_cast<unsigned>(plan.cluster)), 0);
  } else {
    while (bounds.key_tiles >> plan.unit_shift > kMaxUnits / 2 / bounds.tasks) ++plan.unit_shift;
    plan.blocks = smaller(int64_t{resident_blocks} * gpu.multiprocessors,
                          bounds.tasks * (bounds.key_tiles + 1));
    plan.slots = 2 * (plan.chunks.present() ? bounds.levels : 1);
    plan.join_threads = choose_join_threads(plan, bounds);
  }
  WorkspaceLayout workspace;
  workspace.reserve({plan.blocks, plan.slots, tiles.rows, tiles.partial_pitch(), sizeof(float)});
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const GpuDecodePlan& plan) {
  if (plan.blocks == 0) return "kernel: none, as there are no scores\n";
  const DecodeTiles& tiles = plan.tiles;
  std::string text =
      concatenate("kernel: cuda decode\ntiles: ", tiles.rows, " rows x ", tiles.keys, " keys x ",
                  tiles.columns, " columns, ", tiles.stages[tiles.row_shift], " stages, ",
                  tiles.shared_bytes, " bytes of shared memory\nblocks: ", plan.blocks,
                  plan.cluster > 0 ? concatenate(", ", plan.cluster, " to each task\n")
                                   : ", with equal shares of all keys\n");
  if (plan.chunks.present()) text += "keys: in chunks that follow each sequence's own lengths\n";
  for (const auto& [name, fast] :
       {std::pair{"q", plan.q_in_vectors}, {"k", plan.k_in_vectors}, {"v", plan.v_in_vectors}}) {
    if (fast) continue;
    text += concatenate("slow: ", name, " is read element by element, because its rows are not ",
                        "whole, aligned vectors of 16 bytes\n");
  }
  return text;
}

}  // namespace attentile
