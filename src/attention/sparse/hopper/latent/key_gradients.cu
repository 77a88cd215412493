// The second backward kernel on listed keys. A block takes a part of one list and one slab of
// columns of either dK = scale * dS^T Q or dV = P^T dO, and adds each listed key's terms to that
// key's sums. See docs/internals/latent.md.
#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/latent/warp_rows.cuh"
#include "attention/sparse/hopper/latent/head_rows.cuh"
#include "attention/sparse/hopper/latent/key_list.cuh"
#include "attention/sparse/hopper/whole_lines.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/ptx/vector_add.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

constexpr int kGroups = 2;  // which take alternate tiles of the list
// Of a multiprocessor. While one starts or multiplies, the other keeps the L2 cache adding.
constexpr int kResidentBlocks = 2;
constexpr int kSlabColumns = ListedBackwardPlan::kSlabColumns;
constexpr int kRowBlocks = ListedBackwardPlan::kSlabRowBlocks;
constexpr int kWarpKeys = kKeys / kGroupWarps;

// The slab in the sums, which have a row for each key, or in the list's stored terms, which have
// one for each position.
struct Target {
  float* first;
  int pitch;
  int columns;  // that the tensor has, from the slab's first on
};

struct Shared {
  SharedTile<kRows, kSlabColumns> slab[kRowBlocks];  // of Q or dO
  Tail parked[kGroups][kRowBlocks];                  // dS or P
  Barrier landed[kGroups];
  Target target;
};

// All lists have their turn at one slab and one part before any starts the next, so that the L2
// cache has to hold only that piece of the sums.
struct SlabTask {
  HeadRows rows;  // its first block of them
  int row_blocks;
  bool of_values;
  int first_column;
  int part;

  static ATTENTILE_DEVICE SlabTask of_block(const ListedBackward& call) {
    const unsigned block = blockIdx.x;
    const unsigned turns = ceil_div<unsigned>(call.plan.row_blocks, kRowBlocks);
    const int first_block = block % turns * kRowBlocks;
    const unsigned piece = block / turns / call.lists.size();
    const int slab = piece / call.plan.list_parts;
    const bool of_values = slab >= call.plan.key_slabs;
    return {
        {call, call.lists.begin + static_cast<int>(block / turns % call.lists.size()), first_block},
        smaller(call.plan.row_blocks - first_block, kRowBlocks),
        of_values,
        (of_values ? slab - call.plan.key_slabs : slab) * kSlabColumns,
        static_cast<int>(piece % call.plan.list_parts)};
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
    const unsigned tiles = ceil_div<unsigned>(length, kKeys);
    const int first_tile = tiles * task_.part / call_.plan.list_parts + group_;
    const int end_tile = tiles * (task_.part + 1) / call_.plan.list_parts;
    if (first_tile < end_tile) start_tile(first_tile);
    if (threadIdx.x == 0) shared_.target = find_target();
    wait_for_all_copies();
    fence_shared_writes();
    __syncthreads();
    // Stored terms must be there for hidden keys too.
    const int end = stores() ? call_.keys.lists.positions() : smaller(length, end_tile * kKeys);
    uint32_t parity = 0;
#pragma unroll 1
    for (int tile = first_tile; tile * kKeys < end; tile += kGroups, parity ^= 1) {
      const int position =
          tile * kKeys + warp_ % kGroupWarps * kWarpKeys + lane_index() % kWarpKeys;
      const int named = list.key_of(list.entry_at(position, end), position);
      const int key = stores() ? named : list.unless_hidden(named);
      Terms terms;
      terms.clear();
      if (tile < end_tile) {
        multiply(terms, parity);
        if (tile + kGroups < end_tile) start_tile(tile + kGroups);
      }
      if (__any_sync(kWholeWarp, key >= 0)) send(terms, stores() && key >= 0 ? position : key);
    }
  }

 private:
  using Terms = Accumulator<kSlabColumns>;
  static constexpr int kFirstBarrierId = 1;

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
                 CachePolicy(/*evict_first=*/true));
      }
    }
    __syncwarp();
  }

  ATTENTILE_DEVICE void multiply(Terms& terms, uint32_t parity) {
    shared_.landed[group_].wait(parity);
#pragma unroll 1
    for (int block = 0; block < task_.row_blocks; ++block) {
      start_product<Element>(terms, Into::add, shared_.parked[group_][block].over_rows(),
                             shared_.slab[block].over_rows());
      terms.finish();
    }
    named_barrier_sync(kFirstBarrierId + group_, kGroupThreads);
  }

  ATTENTILE_DEVICE bool stores() const { return call_.terms.data != nullptr; }

  ATTENTILE_DEVICE Target find_target() const {
    const GlobalRows& sums = task_.of_values ? call_.sums.values : call_.sums.keys;
    const int columns = sums.columns - task_.first_column;
    if (stores()) {
      const listed::KeyTerms& terms = call_.terms;
      return {terms.row(task_.rows.list, 0) +
                  (task_.of_values ? terms.columns - columns : task_.first_column),
              terms.columns, columns};
    }
    const ListOwner& owner = task_.rows.owner;
    const int head = task_.of_values ? owner.value_head : owner.key_head;
    return {sums.row<float>(owner.item, head, 0) + task_.first_column, sums.columns, columns};
  }

  // For a warp, whose lane i has the target of its i-th row, or a negative number for none.
  ATTENTILE_DEVICE void send(const Terms& terms, int own_row) const {
    constexpr int kLineColumns = 32;
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    const int own_column = (lane & 1) * 8 + (lane & 2) * 2 + (lane & 4) * 4;
    const Target target = shared_.target;
    const int columns_left = target.columns - own_column;
    const auto place_of = [&](int row) {
      return target.first + int64_t{row} * target.pitch + own_column;
    };
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int rows[2] = {__shfl_sync(kWholeWarp, own_row, r * 8 + lane / 8 * 2),
                           __shfl_sync(kWholeWarp, own_row, r * 8 + lane / 8 * 2 + 1)};
      float* const targets[2] = {place_of(rows[0]), place_of(rows[1])};
#pragma unroll
      for (int column = 0; column < kSlabColumns; column += kLineColumns) {
        uint32_t words[2][4];
        trade_into_lines(terms, r, column, lane, words);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (rows[i] < 0 || column >= columns_left) continue;
          auto* const place = reinterpret_cast<float4*>(targets[i] + column);
          const float4 quad{__uint_as_float(words[i][0]), __uint_as_float(words[i][1]),
                            __uint_as_float(words[i][2]), __uint_as_float(words[i][3])};
          if (stores()) {
            *place = quad;
          } else {
            add_to_global(place, quad);
          }
        }
      }
    }
  }

  const ListedBackward& call_;
  Shared& shared_;
  const SlabTask task_;
  const int warp_ = warp_index();
  const int group_ = warp_ / kGroupWarps;
};

template <typename Element>
__global__ void __launch_bounds__(kGroups* kGroupThreads, kResidentBlocks)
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
  const int64_t blocks = int64_t{call.plan.slabs()} * call.plan.list_parts * call.lists.size() *
                         ceil_div(call.plan.row_blocks, kRowBlocks);
  with_element(type, [&]<typename Element>() {
    launch_kernel<attention_listed_latent_key_gradients<Element>, sizeof(Shared)>(
        {.blocks = blocks, .threads = kGroups * kGroupThreads, .early = true}, stream, call);
  });
}

}  // namespace attentile::cuda::hopper::latent
