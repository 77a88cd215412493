#include "attention/plans/decode_plan.hpp"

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
constexpr int64_t kMaxUnits = int64_t{1} << 30;
// What the driver keeps of a multiprocessor's shared memory for each block.
constexpr int64_t kReservedBytes = 1024;

struct Pipeline {
  int resident_blocks;
  int keys;
  int stages;
};

// The first that fits is taken. With two blocks to a multiprocessor, one keeps memory busy while
// the other starts or ends a task.
constexpr std::array<Pipeline, 8> kPipelines = {{{2, 64, 3},
                                                 {2, 64, 2},
                                                 {2, 32, 3},
                                                 {2, 32, 2},
                                                 {1, 64, 2},
                                                 {1, 32, 2},
                                                 {1, 16, 2},
                                                 {1, 16, 1}}};

// The most that a sequence's queries can see between them.
int64_t keys_in_sight(const AttentionProblem& problem) {
  return smaller(problem.band.left + problem.band.right + problem.queries, problem.keys);
}

bool in_vectors(const Layout& layout, int64_t features) {
  const int64_t width = kVectorBytes / size_of(layout.type);
  return layout.column == 1 && layout.alignment >= kVectorBytes &&
         (features | layout.batch[0] | layout.head | layout.row) % width == 0;
}

void choose_columns(const AttentionProblem& problem, DecodeTiles& tiles) {
  const auto element = static_cast<int>(size_of(problem.type()));
  const auto depth = static_cast<int>(larger<int64_t>(problem.key_features, 1));
  const auto columns = static_cast<int>(larger<int64_t>(problem.value_features, 1));
  tiles.column_parts = ceil_div(columns, DecodeTiles::kMaxColumns);
  tiles.columns = round_up(ceil_div(columns, tiles.column_parts), DecodeTiles::kColumnStep);
  tiles.key_pitch = round_up(depth * element, kPanelRowBytes);
  tiles.value_pitch = tiles.columns * element;
}

// Returns how many blocks a multiprocessor holds.
int choose_rows_and_keys(int group_rows, const GpuInfo& gpu, DecodeTiles& tiles) {
  for (int row_warps = DecodeTiles::kWarps; row_warps > 0; row_warps /= 2) {
    const int tile_rows = row_warps * DecodeTiles::kWarpRows;
    if (row_warps > 1 && group_rows <= tile_rows / 2) continue;
    tiles.row_warps = row_warps;
    tiles.rows = smaller(group_rows, tile_rows);
    tiles.row_tiles = ceil_div(group_rows, tile_rows);
    for (const auto& [resident_blocks, keys, stages] : kPipelines) {
      tiles.keys = keys;
      tiles.stages = stages;
      const int64_t needed = resident_blocks * (tiles.shared_bytes() + kReservedBytes);
      if (needed <= gpu.shared_memory_bytes + kReservedBytes) return resident_blocks;
    }
  }
  fail(Fault::unsupported, "no GPU kernel takes this call: decoding needs ", tiles.shared_bytes(),
       " bytes of shared memory; the card has ", gpu.shared_memory_bytes);
}

// Blocks of its own save a task the schedule and the second kernel. But they cannot help another
// task, so they are used only if even a full sequence leaves each of them little to do.
int choose_cluster(const GpuDecodePlan& plan, int64_t tasks, int64_t key_tiles,
                   const GpuInfo& gpu) {
  constexpr int kFewTiles = 8;
  // A small slice of a card may have no room for a cluster.
  const int largest = plan.hopper && gpu.multiprocessors > 16 ? DecodeTiles::kMaxCluster : 1;
  int cluster = 1;
  while (2 * cluster <= smaller<int64_t>(largest, key_tiles) &&
         2 * cluster * tasks <= gpu.multiprocessors) {
    cluster *= 2;
  }
  const bool fills_card = 10 * cluster * tasks >= 9 * int64_t{gpu.multiprocessors};
  const int most_tiles = (fills_card ? 2 * kFewTiles : kFewTiles) / plan.tiles.row_warps;
  const bool too_many_to_count = key_tiles >= kMaxUnits / tasks;
  return key_tiles <= int64_t{most_tiles} * cluster || too_many_to_count ? cluster : 0;
}

bool has_fixed_width(const AttentionProblem& problem, const GpuDecodePlan& plan) {
  const DecodeTiles& tiles = plan.tiles;
  return size_of(problem.type()) == 2 &&
         std::has_single_bit(static_cast<unsigned>(tiles.columns)) && tiles.column_parts == 1 &&
         tiles.key_pitch == tiles.value_pitch &&
         tiles.keys == DecodeTiles::keys_at_fixed_width(tiles.columns) && plan.q_in_vectors &&
         plan.k_in_vectors && plan.v_in_vectors;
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

  const auto heads = static_cast<double>(problem.batch.count() * problem.query_heads);
  const auto count = [](int64_t size, int64_t tile) {
    return static_cast<double>(ceil_div(size, tile));
  };
  const double key_tiles = count(keys_in_sight(problem), DecodeTiles::kMaxKeys);
  const double waves = std::ceil(heads * count(problem.queries, 128) / gpu.multiprocessors);
  const double tasks =
      heads / static_cast<double>(group_heads) * count(group_rows, DecodeTiles::kMaxRows);
  return kDecodeStart + tasks * (key_tiles + 1) * kDecodeTile / gpu.multiprocessors <
         waves * (kDenseWave + key_tiles * kDenseTile);
}

GpuDecodePlan plan_gpu_decode(const AttentionProblem& problem, const GpuTarget& target) {
  const GpuInfo& gpu = target.gpu;
  GpuDecodePlan plan;
  if (!problem.has_rows()) return plan;
  DecodeTiles& tiles = plan.tiles;
  tiles.group_heads = static_cast<int>(problem.group_heads());
  tiles.groups = static_cast<int>(problem.query_heads) / tiles.group_heads;
  choose_columns(problem, tiles);
  const int resident_blocks =
      choose_rows_and_keys(static_cast<int>(problem.queries) * tiles.group_heads, gpu, tiles);
  plan.shared_limit = gpu.shared_memory_bytes;
  plan.q_in_vectors = in_vectors(problem.layouts.q, problem.key_features);
  plan.k_in_vectors = in_vectors(problem.layouts.k, problem.key_features);
  plan.v_in_vectors = in_vectors(problem.layouts.v, problem.value_features);
  plan.out_in_vectors = in_vectors(problem.layouts.out, problem.value_features);
  plan.hopper = hopper_ruled_out(target) == nullptr;
  plan.fixed_width = plan.hopper && has_fixed_width(problem, plan);

  const int64_t tasks = problem.batch.count() * tiles.tasks_per_sequence();
  const int64_t key_tiles = ceil_div<int64_t>(keys_in_sight(problem), tiles.keys);
  // That spares the cache's other contents, but a stream that is long runs slower for it.
  const int64_t short_stream_tiles = 4 * gpu.l2_bytes / tiles.stage_bytes();
  plan.evicts_first = tiles.row_tiles == 1 && key_tiles <= short_stream_tiles / tasks;
  plan.cluster = choose_cluster(plan, tasks, key_tiles, gpu);
  if (plan.cluster > 0) {
    plan.blocks = tasks * plan.cluster;
    return plan;
  }
  plan.blocks = smaller(int64_t{resident_blocks} * gpu.multiprocessors, tasks * (key_tiles + 1));
  WorkspaceLayout workspace;
  workspace.reserve({plan.blocks, 2, tiles.rows, tiles.partial_pitch(), sizeof(float)});
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const GpuDecodePlan& plan) {
  if (plan.blocks == 0) return "kernel: none, as there are no scores\n";
  const DecodeTiles& tiles = plan.tiles;
  std::string text =
      concatenate("kernel: cuda decode\ntiles: ", tiles.rows, " rows x ", tiles.keys, " keys x ",
                  tiles.columns, " columns, ", tiles.stages, " stages, ", tiles.shared_bytes(),
                  " bytes of shared memory\nblocks: ", plan.blocks,
                  plan.cluster > 0 ? concatenate(", ", plan.cluster, " to each task\n")
                                   : ", with equal shares of all keys\n");
  for (const auto& [name, fast] :
       {std::pair{"q", plan.q_in_vectors}, {"k", plan.k_in_vectors}, {"v", plan.v_in_vectors}}) {
    if (fast) continue;
    text += concatenate("slow: ", name, " is read element by element, because its rows are not ",
                        "whole, aligned vectors of 16 bytes\n");
  }
  return text;
}

}  // namespace attentile
