// The passes before the kernels for lists of blocks. One turns lists into ListedWorks, and the
// other puts a launch's works in order.
#include <climits>

#include "attention/gpu/alarm.cuh"
#include "attention/sparse/hopper/blocks/tile_lists.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed::blocks {
namespace {

constexpr int kListingWarps = 4;
constexpr int kStrips = ListedWork::kStrips;
constexpr int kGroupStrips = kGroupRows / ListedWork::kStripRows;
static_assert(ListedWork::kStripRows == kWarpThreads);

struct Listing {
  Geometry geometry;
  Lists lists;
  Alarm alarm;
  ChunkLists results;
  int* chunks;
  int capacity;
  int works;
  int block_queries;
  int tile_queries;
  int tiles_per_block;
  Divisor chunks_per_block;
  int chunks_per_step;
};

// A warp's view of a tile of queries. A lane has one row of each strip.
class TileRows {
 public:
  ATTENTILE_DEVICE TileRows(const Geometry& geometry, int item, int head, Range<int> queries,
                            bool pairs_heads) {
    Range<int> all;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int row = (pairs_heads ? strip % kGroupStrips : strip) * kWarpThreads + lane_index();
      exists_[strip] = row < queries.size();
      if (exists_[strip]) keys_[strip] = geometry.keys_of(item, head, queries.begin + row);
      all = all.bounding_range(keys_[strip]);
      waiting_ |= unsigned{!keys_[strip].empty()} << strip;
    }
    seen_ = warp_bounding_range(all);
  }

  ATTENTILE_DEVICE Range<int> seen() const { return seen_; }

  // Each lane brings a chunk's keys, or none. The first chunk usually settles every row.
  ATTENTILE_DEVICE void meet(Range<int> own) {
    for (unsigned lanes = __ballot_sync(kWholeWarp, !own.empty());
         lanes != 0 && __any_sync(kWholeWarp, waiting_ != 0); lanes &= lanes - 1) {
      const Range<int> chunk{__shfl_sync(kWholeWarp, own.begin, __ffs(lanes) - 1),
                             __shfl_sync(kWholeWarp, own.end, __ffs(lanes) - 1)};
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        waiting_ &= ~(unsigned{!keys_[strip].intersect(chunk).empty()} << strip);
    }
  }

  // A row that has met no chunk gets no keys, or its sum of 0 would send it along the exact route.
  ATTENTILE_DEVICE void describe(ListedWork& work) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Range<int> keys = (waiting_ >> strip & 1) != 0 ? Range<int>{} : keys_[strip];
      work.visible[strip * kWarpThreads + lane_index()] = keys;
      // A row that does not exist is never stored, so it need not be masked either.
      const Range<int> common = warp_intersection(exists_[strip] ? keys : Range<int>{0, INT_MAX});
      if (lane_index() == 0) work.common[strip] = common;
    }
  }

 private:
  Range<int> keys_[kStrips];
  bool exists_[kStrips];
  Range<int> seen_;
  unsigned waiting_ = 0;  // a bit for each row that has keys, and has met none of them
};

// A warp for each work.
__global__ void __launch_bounds__(kListingWarps* kWarpThreads)
    attention_blocks_listing(const __grid_constant__ Listing job) {
  let_next_kernel_start();
  const int index = blockIdx.x * kListingWarps + warp_index();
  if (index >= job.works) return;
  const Geometry& geometry = job.geometry;
  const ChunkLists& results = job.results;
  const int tile = index % results.tiles;
  const int item = index / results.tiles / results.heads;
  const int head = index / results.tiles % results.heads * results.heads_served.value();
  const int block = tile / job.tiles_per_block;
  const int skipped = tile % job.tiles_per_block * job.tile_queries;
  const int first_query = block * job.block_queries + skipped;
  const Range<int> queries{
      first_query, smaller(first_query + smaller(job.tile_queries, job.block_queries - skipped),
                           geometry.queries)};
  const bool pairs_heads = results.heads_per_work > 1;
  TileRows rows(geometry, item, head, queries, pairs_heads);

  int* const chunks = job.chunks + int64_t{index} * job.capacity;
  const int64_t list = job.lists.list_of(item, head, block);
  int count = 0;
  for (int first = 0; first < job.capacity; first += kWarpThreads) {
    const auto [entry, part] = job.chunks_per_block.divide(first + lane_index());
    const int listed = entry < job.lists.entries ? job.lists.block_at(list, entry) : Lists::kVoid;
    if (listed == Lists::kPastTheEnd) raise_alarm(job.alarm);
    const int key = (larger(listed, 0) * job.chunks_per_block.value() + part) * kChunkKeys;
    const Range<int> keys = listed >= 0 && key < geometry.keys
                                ? rows.seen().intersect({key, key + kChunkKeys})
                                : Range<int>{};
    const int flags = keys.empty() ? 0 : geometry.tile_flags(item, head, queries, keys);
    const unsigned live = __ballot_sync(kWholeWarp, flags != 0);
    if (flags != 0) chunks[count + __popc(live & ((1U << lane_index()) - 1))] = key + flags;
    count += __popc(live);
    rows.meet(flags != 0 ? keys : Range<int>{});
  }
  const int steps = larger(ceil_div(count, job.chunks_per_step), 1);
  if (count + lane_index() < steps * job.chunks_per_step)
    chunks[count + lane_index()] = round_up(geometry.keys, kChunkKeys);

  ListedWork& work = results.works[index];
  rows.describe(work);
  if (lane_index() != 0) return;
  work.steps = steps;
  work.item = item;
  work.head = head;
  work.pairs_heads = pairs_heads;
  work.chunks = chunks;
  work.queries = queries;
  work.trusted = geometry.irregular() ? rows.seen() : geometry.band_of(item, {0, geometry.queries});
  work.own_tiles[0] = {0, steps};
  work.own_tiles[1] = {0, pairs_heads || queries.size() > kGroupRows ? steps : 1};
}

// A work starts at least so many times its own length before the kernel should end.
constexpr float kLead = 2;
constexpr int kOrderingWarps = 32;
constexpr int kOrderingThreads = kOrderingWarps * kWarpThreads;

template <typename TileLists>
struct Ordering {
  TileLists lists;
  OrderedSource works;
  float lead;  // in steps of all blocks together, for each step of a work
};

// Works keep the schedule's order, which suits the L2 cache, but a long one moves up far enough to
// end in time. This is a counting sort by the time to start, in one block.
template <typename TileLists>
__global__ void __launch_bounds__(kOrderingThreads)
    attention_blocks_ordering(const __grid_constant__ Ordering<TileLists> job) {
  constexpr int kExtraSteps = 2;                            // for beginning and ending a work
  __shared__ int entries[BlocksLaunch::kMostOrderedWorks];  // a work's length, and later its bucket
  __shared__ int buckets[kOrderingThreads];
  __shared__ int longest;
  const int thread = threadIdx.x;
  const OrderedSource& works = job.works;
  buckets[thread] = 0;
  if (thread == 0) longest = 0;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  __syncthreads();

  const int share = ceil_div(works.ordered, kOrderingThreads);
  const Range<int> own{thread * share, smaller((thread + 1) * share, works.ordered)};
  float own_total = 0;
  int own_longest = 0;
#pragma unroll 4
  for (int i = own.begin; i < own.end; ++i) {
    const int length =
        job.lists.steps_at(works.source.schedule.tile(works.first_ordered() + i)) + kExtraSteps;
    entries[i] = length;
    own_total += static_cast<float>(length);
    own_longest = larger(own_longest, length);
  }
  own_longest = __reduce_max_sync(kWholeWarp, own_longest);
  if (lane_index() == 0) atomicMax(&longest, own_longest);
  auto [time, end] = block_prefix<kOrderingWarps>(own_total);
  const auto count = static_cast<float>(works.ordered);
  if (thread == 0) *works.state = {0, count / fmaxf(end - kExtraSteps * count, 1)};

  const float earliest = fminf(end - job.lead * static_cast<float>(longest), 0);
  const float buckets_per_step = kOrderingThreads / (end - earliest);
  for (int i = own.begin; i < own.end; ++i) {
    const auto length = static_cast<float>(entries[i]);
    const float start = fminf(time, end - job.lead * length);
    time += length;
    entries[i] =
        clamped(static_cast<int>((start - earliest) * buckets_per_step), 0, kOrderingThreads - 1);
    atomicAdd(&buckets[entries[i]], 1);
  }
  __syncthreads();
  buckets[thread] = block_prefix<kOrderingWarps>(buckets[thread]).before;
  __syncthreads();
  for (int i = own.begin; i < own.end; ++i)
    works.order[atomicAdd(&buckets[entries[i]], 1)] = works.first_ordered() + i;
}

template <typename TileLists>
void put_in_order(const LaunchArguments& args, const BlocksLaunch& launch, const TileLists& lists) {
  if (launch.ordered_works == 0) return;
  launch_kernel<attention_blocks_ordering<TileLists>>(
      {.blocks = 1, .threads = kOrderingThreads, .early = true}, args.stream,
      Ordering<TileLists>{lists, {args, launch}, kLead * static_cast<float>(launch.dense.blocks)});
}

}  // namespace

void prepare_query_major(const Arguments& args, const BlocksPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const HopperLaunch& launch = plan.query_major->dense;
  const int tile_keys = plan.pass == Pass::forward
                            ? blocks_tiles::kForwardTiles[launch.tiles].keys
                            : blocks_tiles::kQueryGradientTiles[launch.tiles].keys;
  const ChunkLists results(dense, plan);
  const Listing job{.geometry = dense.geometry(),
                    .lists = args.lists,
                    .alarm = dense.alarm(),
                    .results = results,
                    .chunks = dense.scratch<int>(plan.chunk_lists.chunks_offset),
                    .capacity = plan.chunk_lists.capacity,
                    .works = dense.items() * results.heads * results.tiles,
                    .block_queries = plan.block_queries,
                    .tile_queries = launch.tile_queries,
                    .tiles_per_block = plan.chunk_lists.tiles_per_block,
                    .chunks_per_block = Divisor(plan.block_keys / kChunkKeys),
                    .chunks_per_step = tile_keys / kChunkKeys};
  launch_kernel<attention_blocks_listing>(ceil_div(job.works, kListingWarps),
                                          kListingWarps * kWarpThreads, dense.stream, job);
  put_in_order(dense, *plan.query_major, results);
}

void prepare_key_major(const Arguments& args, const BlocksPlan& plan) {
  put_in_order(args.dense, *plan.key_major, QueryLists(args, plan));
}

}  // namespace attentile::cuda::listed::blocks
