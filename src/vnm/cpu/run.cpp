#include "base/cpu/simd/run.hpp"

#include <algorithm>

#include "vnm/cpu/kernels.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::vnm {
namespace {

template <typename Bits, CellWalkKind kKind>
void visit_tile(const CellWalk& walk, int64_t index) {
  const WalkTile<Bits, false> tile(walk, index);
  const int64_t rows = std::min<int64_t>(kWalkTileRows, walk.rows - tile.first_row);
  const int64_t cells = std::min<int64_t>(kWalkTileCells, walk.cells - tile.first_cell);
  int64_t blocks[kWalkTileRows];
  for (int64_t row = 0; row < rows; ++row) {
    blocks[row] = (tile.first_row + row) / walk.sparse.format.v;
  }
  const bool down = walk.down_first;
  for (int64_t outer = 0; outer < (down ? cells : rows); ++outer) {
    for (int64_t inner = 0; inner < (down ? rows : cells); ++inner) {
      const int64_t row = down ? inner : outer;
      tile.template visit<kKind>(tile.first_row + row, blocks[row],
                                 tile.first_cell + (down ? outer : inner));
    }
  }
}

class RunSteps final : public Runner {
 public:
  RunSteps(const CpuInfo& cpu, const cpu::Threads& threads) : cpu_(cpu), threads_(threads) {}

 private:
  using Runner::run;

  void run(const CellWalk& walk) override {
    constexpr int64_t kCellsOfOneThread = 4096;
    const int64_t cells = walk.items.count() * walk.rows * walk.cells;
    const int64_t workers = std::clamp<int64_t>(cells / kCellsOfOneThread, 1, cpu_.threads);
    with_walk_kind(walk.kind, [&]<CellWalkKind kKind>() {
      auto* const visit = cpu::baseline::with_bits(
          walk.dense.layout.type, []<typename Bits>(Bits) { return &visit_tile<Bits, kKind>; });
      for_each_item(threads_, workers, walk.tiles(),
                    [&](int64_t /*worker*/, int64_t tile) { visit(walk, tile); });
    });
  }

  void run(const Product& product, std::byte* scratch, int64_t workers) override {
    auto* const multiply = ATTENTILE_BUILD_FOR(cpu_.instruction_set, run_vnm_product);
    multiply({product, scratch, workers, threads_});
  }

  CpuInfo cpu_;
  cpu::Threads threads_;
};

}  // namespace

void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  call.check_values(in_place);
  RunSteps runner(std::get<CpuInfo>(plan.target), threads);
  plan.visit(call.data(), workspace, runner);
}

}  // namespace attentile::vnm
