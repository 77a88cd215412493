#include "products/plan.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/workspace.hpp"
#include "products/parts.hpp"

namespace attentile::products {
namespace {

// The largest block of at most about `most` that cuts `size` evenly, as a multiple of `unit`.
int64_t even_block(int64_t size, int64_t most, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

CpuBlocking block_for_cpu(const Product& product, int64_t threads) {
  constexpr int64_t kCachedElements = 1 << 16;  // of the right factor, and of the sums
  constexpr int64_t kWidestPanel = 32;
  constexpr double kWorkOfOneThread = 5e5;
  constexpr int64_t kTasksOfOneThread = 4;
  constexpr int64_t kMostPlainPieces = 256;

  CpuBlocking blocking;
  const double work = work_of(product.items.count, product.summands.count, product.rows + 4,
                              product.columns + 16, product.terms + 8);
  blocking.workers = workers_for(work, kWorkOfOneThread, threads);
  const int64_t terms = std::max<int64_t>(product.terms, 1);
  const int64_t widest = kCachedElements / std::clamp<int64_t>(terms, 64, 2 * kPieceTerms);
  blocking.columns = even_block(product.columns, widest, kWidestPanel);
  const int64_t pieces = std::max<int64_t>(kCachedElements / blocking.columns / kPieceTerms, 2);
  blocking.terms = std::min(terms, pieces * kPieceTerms);
  blocking.one_pass = product.summands.count == 1 && blocking.terms == terms;
  blocking.compensated = product.summands.count * ceil_div(terms, kPieceTerms) > kMostPlainPieces;

  const int64_t other_tasks = product.items.count * ceil_div(product.columns, blocking.columns);
  const int64_t row_tasks = ceil_div(kTasksOfOneThread * (blocking.workers - 1) + 1, other_tasks);
  const int64_t tallest = blocking.one_pass ? 1024 : kCachedElements / blocking.columns;
  blocking.rows = even_block(product.rows, std::min(tallest, ceil_div(product.rows, row_tasks)), 8);

  // An odd number of cache lines, so that a column of them spreads over the cache's sets.
  blocking.pitch = blocking.columns + (product.type == ElementType::float64 ? 8 : 16);
  blocking.right_offset = (kStripRows + 16) * (kPieceTerms + 16);
  // The row after the right factor is spare.
  blocking.sums_offset = blocking.right_offset + (blocking.terms + 1) * blocking.pitch;
  blocking.sums_size = (blocking.one_pass ? kStripRows : blocking.rows) * blocking.pitch;
  blocking.scratch_size =
      blocking.sums_offset + blocking.sums_size * (blocking.compensated ? 2 : 1);
  return blocking;
}

Schedule schedule_for_gpu(const Product& product, const GpuInfo& gpu) {
  constexpr int64_t kLongestRun = 16;
  constexpr int64_t kFewestWaves = 3;
  Schedule schedule;
  schedule.row_tiles = static_cast<int>(ceil_div<int64_t>(product.rows, kTileRows));
  const auto column_tiles = ceil_div<int64_t>(product.columns, kTileColumns);
  const int64_t tiles = product.items.count * schedule.row_tiles * column_tiles;
  const int64_t slots =
      gpu.multiprocessors * std::max<int64_t>(gpu.shared_memory_bytes / kSharedBytes, 1);
  const int64_t steps = count_steps(product);
  schedule.parts = count_parts(product, tiles, slots);
  schedule.keeps_left = steps <= kStages;
  const int64_t run =
      schedule.keeps_left ? std::clamp<int64_t>(tiles / (slots * kFewestWaves), 1, kLongestRun) : 1;
  schedule.runs = static_cast<int>(ceil_div(column_tiles, run));
  if (product.triangle != Triangle::none) {
    // Every row of tiles reads the right factor, which should still be in the L2 cache.
    const double right_bytes =
        work_of(product.columns, std::max<int64_t>(steps, 1), kPanelRowBytes);
    schedule.section_items = std::clamp<int64_t>(
        static_cast<int64_t>(static_cast<double>(gpu.l2_bytes) / 2 / right_bytes), 1,
        product.items.count);
  }
  return schedule;
}

void require_short_axes(const Product& product) {
  constexpr int64_t kLongestAxis = 1 << 29;
  if (const int64_t size = std::max({product.rows, product.columns, product.terms});
      size > kLongestAxis) {
    fail(Fault::unsupported, "a matrix has an axis of size ", size, "; the limit on a GPU is 2^29");
  }
}

const char* access_of(const MatrixLayout& layout) {
  return layout.vectors ? "by vectors" : "by elements (no unit stride, or not aligned to 16 bytes)";
}

const char* result_access_of(const Product& product, const HopperKernel& kernel) {
  if (kernel.maps.result) return "by the copy engine";
  return kernel.schedule.adjacent_tiles ? "by shifted vectors" : access_of(product.layouts.result);
}

}  // namespace

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu) {
  CpuPlan plan{problem, cpu.instruction_set, {}, 0};
  for (size_t i = 0; i < problem.count; ++i) {
    const CpuBlocking& blocking = plan.blockings[i] =
        block_for_cpu(problem.storage[i].product, cpu.threads);
    WorkspaceLayout workspace;
    workspace.reserve({blocking.workers, blocking.scratch_size, size_of(wide_type(problem.type))});
    plan.workspace_bytes = std::max(plan.workspace_bytes, workspace.bytes());
  }
  return plan;
}

GpuPlan plan_for(const Problem& problem, const GpuTarget& target) {
  const GpuInfo& gpu = target.gpu;
  require_gpu_takes(target, problem.first_input, problem.type);
  if (gpu.shared_memory_bytes < kSharedBytes) {
    fail(Fault::unsupported, "the GPU has ", gpu.shared_memory_bytes,
         " bytes of shared memory; expected ", kSharedBytes);
  }
  GpuPlan plan;
  plan.problem = problem;
  for (size_t i = 0; i < problem.count; ++i) {
    const Product& product = problem.storage[i].product;
    require_short_axes(product);
    plan.hopper_kernels[i] = plan_hopper_kernel(product, target, plan.hopper_objections[i]);
    if (plan.hopper_kernels[i]) continue;
    const Schedule& schedule = plan.schedules[i] = schedule_for_gpu(product, gpu);
    if (schedule.parts == 1) continue;
    WorkspaceLayout workspace;
    workspace.reserve({product.items.count, schedule.row_tiles, schedule.runs, schedule.parts,
                       kTileRows * kTileColumns, size_of(ElementType::float32)});
    plan.workspace_bytes = std::max(plan.workspace_bytes, workspace.bytes());
  }
  return plan;
}

std::string describe(const Problem& problem) {
  constexpr const char* kTriangles[] = {"", ", lower triangle of the result",
                                        ", lower triangle of the left factor",
                                        ", upper triangle of the left factor"};
  std::string text;
  for (const auto& [result, product] : problem.products()) {
    text += concatenate("product: ", result, ", ", name_of(product.type), ", batch ",
                        product.items.count, " of [", product.rows, ", ", product.terms, "] x [",
                        product.terms, ", ", product.columns, "]",
                        kTriangles[static_cast<int>(product.triangle)]);
    if (product.summands.count != 1)
      text += concatenate(", each a sum of ", product.summands.count);
    const FeatureMap map = std::max(product.layouts.left.map, product.layouts.right.map);
    if (map != FeatureMap::none) text += concatenate(", feature map ", name_of(map));
    text += "\n";
  }
  return text;
}

std::string describe(const CpuPlan& plan) {
  std::string text = concatenate("kernel: cpu ", name_of(plan.instruction_set), "\n");
  for (size_t i = 0; i < plan.problem.count; ++i) {
    const CpuBlocking& blocking = plan.blockings[i];
    text += concatenate("tiles: ", blocking.rows, " x ", blocking.columns, " of ",
                        plan.problem.storage[i].result, ", ", blocking.terms,
                        " terms at a time, threads ", blocking.workers, "\n");
  }
  return text;
}

std::string describe(const GpuPlan& plan) {
  std::string text;
  for (size_t i = 0; i < plan.problem.count; ++i) {
    const auto& [result, product] = plan.problem.storage[i];
    if (const std::optional<HopperKernel>& hopper = plan.hopper_kernels[i]) {
      text += concatenate(
          "kernel: cuda sm90\ntiles: ", kTileRows, " x ", hopper->schedule.tile_columns, " of ",
          result, ", blocks ", hopper->blocks, "\naccess: ",
          hopper->maps.left ? "factors" : "left factor by shifted vectors, right factor",
          " by the copy engine, result ", result_access_of(product, *hopper), "\n");
      continue;
    }
    const Schedule& schedule = plan.schedules[i];
    text += concatenate("kernel: cuda sm80\ndeclined: sm90: ", plan.hopper_objections[i],
                        "\ntiles: ", kTileRows, " x ", kTileColumns, " of ", result, ", blocks ",
                        schedule.blocks(product), ", parts of each sum ", schedule.parts,
                        "\naccess: left factor ", access_of(product.layouts.left),
                        ", right factor ", access_of(product.layouts.right), ", result ",
                        access_of(product.layouts.result), "\n");
  }
  return text;
}

}  // namespace attentile::products
