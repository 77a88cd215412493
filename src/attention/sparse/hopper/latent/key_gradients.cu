// The second backward kernel on listed keys. A block takes one list and one slab of columns of
// either dK = scale * dS^T Q or dV = P^T dO, and adds each listed key's terms to that key's sums.
// See docs/internals/latent.md.
#include "attention/hopper/latent/warp_rows.cuh"
#include "attention/sparse/hopper/latent/head_rows.cuh"
#include "attention/sparse/hopper/latent/key_list.cuh"
#include "base/cuda/ptx/bulk_add.cuh"
#include "base/cuda/ptx/bulk_store.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

constexpr int kGroups = 2;  // which take alternate tiles of the list
constexpr int kSlabColumns = ListedBackwardPlan::kSlabColumns;
constexpr int kRowBlocks = ListedBackwardPlan::kSlabRowBlocks;
constexpr int kWarpKeys = kKeys / kGroupWarps;

struct Shared {
  SharedTile<kRows, kSlabColumns> slab[kRowBlocks];  // of Q or dO
  Tail parked[kGroups][kRowBlocks];                  // dS or P
  // The padding puts four neighbouring rows on different banks.
  float terms[kGroups * kGroupWarps][kWarpKeys][kSlabColumns + 8];
  Barrier landed[kGroups];
};

// All lists have their turn at one slab before any starts the next, so that the L2 cache has to
// hold only that slab of the sums.
struct SlabTask {
  HeadRows rows;  // its first block of them
  int row_blocks;
  bool of_values;
  int first_column;

  static ATTENTILE_DEVICE SlabTask of_block(const ListedBackward& call) {
    const unsigned turns = ceil_div<unsigned>(call.plan.row_blocks, kRowBlocks);
    const int first_block = blockIdx.x % turns * kRowBlocks;
    const int slab = blockIdx.x / turns / call.lists.size();
    const bool of_values = slab >= call.plan.key_slabs;
    return {{call, call.lists.begin + static_cast<int>(blockIdx.x / turns % call.lists.size()),
             first_block},
            smaller(call.plan.row_blocks - first_block, kRowBlocks),
            of_values,
            (of_values ? slab - call.plan.key_slabs : slab) * kSlabColumns};
  }

  ATTENTILE_DEVICE HeadRows block(const ListedBackward& call, int index) const {
    return {call, rows.list, rows.row_block + index};
  }
};

template <typename Element>
class TermAdder {
 public:
  ATTENTILE_DEVICE TermAdder(const ListedBackward& call, Shared& shared)
      : call_(call), shared_(shared), task_(SlabTask::of_block(call)) {}

  ATTENTILE_DEVICE void run() {
    start_slab();
    const KeyList list(call_.keys, task_.rows.owner);
    const int length = list.length();
    const int tiles = ceil_div<unsigned>(length, kKeys);
    if (group_ < tiles) start_tile(group_);
    wait_for_all_copies();
    fence_shared_writes();
    __syncthreads();
    // Stored terms must be there for hidden keys too.
    const int end = stores() ? call_.keys.lists.positions() : length;
#pragma unroll 1
    for (int tile = group_; tile * kKeys < end; tile += kGroups) {
      const int first = tile * kKeys + warp_ % kGroupWarps * kWarpKeys;
      const int position = first + lane_index() % kWarpKeys;
      const int key = stores() ? list.named_key(position, end) : list.key_at(position, end);
      Terms terms;
      terms.clear();
      if (tile < tiles) multiply(terms, tile, tiles);
      if (__any_sync(kWholeWarp, key >= 0)) send(terms, first, key);
    }
    if (lane_index() == 0) wait_for_bulk_reads();
  }

 private:
  using Terms = Accumulator<kSlabColumns>;
  static constexpr int kFirstBarrierId = 1;

  ATTENTILE_DEVICE bool stores() const { return call_.terms.data != nullptr; }

  // Each warpgroup brings one block of rows.
  ATTENTILE_DEVICE void start_slab() {
    static_assert(kGroups == kRowBlocks);
    if (warp_ % kGroupWarps >= kCopyingWarps || group_ >= task_.row_blocks) return;
    const WarpRows own(warp_ % kGroupWarps);
    const RowSource& source = task_.of_values ? call_.grad_out : call_.q;
    own.start(task_.block(call_, group_).address(source, own.own_row()), source.row_bytes,
              task_.first_column * sizeof(Element), shared_.slab[group_]);
  }

  ATTENTILE_DEVICE void start_tile(int tile) {
    if (threadIdx.x % kGroupThreads == 0) {
      Barrier& landed = shared_.landed[group_];
      landed.arrive_expecting(task_.row_blocks * sizeof(Tail));
      const int kind = task_.of_values ? call_.kWeights : call_.kGradScores;
#pragma unroll 1
      for (int block = 0; block < task_.row_blocks; ++block) {
        copy_box(&shared_.parked[group_][block], call_.parked,
                 task_.block(call_, block).parked(call_, kind, tile), landed,
                 CachePolicy(call_.plan.evicts_parked_first));
      }
    }
    __syncwarp();
  }

  ATTENTILE_DEVICE void multiply(Terms& terms, int tile, int tiles) {
    shared_.landed[group_].wait(tile / kGroups % 2);
#pragma unroll 1
    for (int block = 0; block < task_.row_blocks; ++block) {
      start_product<Element>(terms, Into::add, shared_.parked[group_][block].over_rows(),
                             shared_.slab[block].over_rows());
      terms.finish();
    }
    named_barrier_sync(kFirstBarrierId + group_, kGroupThreads);
    if (tile + kGroups < tiles) start_tile(tile + kGroups);
  }

  // For a warp, whose lane i has the key of its i-th row.
  ATTENTILE_DEVICE void send(const Terms& terms, int first_position, int own_key) {
    auto& staged = shared_.terms[warp_];
    if (lane_index() == 0) wait_for_bulk_reads();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float* const row = staged[lane_index() / 4 + r * 8] + thread_first_column();
#pragma unroll
      for (int column = 0; column < kSlabColumns; column += 8)
        *reinterpret_cast<float2*>(row + column) = {terms.at(r, column), terms.at(r, column + 1)};
    }
    fence_shared_writes();
    __syncwarp();
    const GlobalRows& sums = task_.of_values ? call_.sums.values : call_.sums.keys;
    const ListOwner& owner = task_.rows.owner;
    float* const first = sums.row<float>(owner.item, owner.key_head, 0) + task_.first_column;
    const int bytes = smaller(sums.columns - task_.first_column, kSlabColumns) * sizeof(float);
    const int term_column =
        task_.first_column + (task_.of_values ? call_.terms.columns - sums.columns : 0);
#pragma unroll 1
    for (int row = 0; row < kWarpKeys; ++row) {
      const int key = __shfl_sync(kWholeWarp, own_key, row);
      if (lane_index() != 0 || key < 0) continue;
      if (stores()) {
        store_bytes(call_.terms.row(task_.rows.list, first_position + row) + term_column,
                    shared_address(staged[row]), bytes);
      } else {
        add_bytes(first + key * sums.strides.row, staged[row], bytes);
      }
    }
    if (lane_index() == 0) commit_bulk_stores();
    __syncwarp();
  }

  const ListedBackward& call_;
  Shared& shared_;
  const SlabTask task_;
  const int warp_ = warp_index();
  const int group_ = warp_ / kGroupWarps;
};

template <typename Element>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    attention_listed_latent_key_gradients(const __grid_constant__ ListedBackward call) {
  Shared& shared = dynamic_shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.landed) barrier.init(1);
    fence_shared_writes();
  }
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  TermAdder<Element>(call, shared).run();
}

}  // namespace

void launch_key_gradients(const ListedBackward& call, ElementType type, void* stream) {
  const int64_t blocks =
      int64_t{call.plan.slabs()} * call.lists.size() * ceil_div(call.plan.row_blocks, kRowBlocks);
  with_element(type, [&]<typename Element>() {
    launch_kernel<attention_listed_latent_key_gradients<Element>, sizeof(Shared)>(
        {.blocks = blocks, .threads = kGroups * kGroupThreads, .early = true}, stream, call);
  });
}

}  // namespace attentile::cuda::hopper::latent
