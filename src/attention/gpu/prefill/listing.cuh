// One block writes the work list. It shares the card between prompts and decodes, puts the longest
// work first, and splits the keys of those tiles that would end long after the rest.
//
// Costs are in steps, the time that a block takes for one tile of keys. They are added up as
// integers, so the same lengths are always split in the same way.
#pragma once

#include "attention/cached/cache_index.hpp"
#include "attention/gpu/alarm.cuh"
#include "attention/gpu/prefill/work_list.hpp"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::prefill {

// A bucket sort, with a bucket for each thread. Each queue has half of them, and each of those
// holds a quarter of an octave of lengths.
template <int kThreads>
class ListWriter {
 public:
  // The first `items` sequences have good offsets.
  ATTENTILE_DEVICE ListWriter(const Listing& listing, const GivenCacheIndex& index, int items)
      : listing_(listing), tiling_(listing.tiling), index_(index), items_(items) {}

  // For the whole block. The passes share one loop, since fetching code takes most of the time.
  ATTENTILE_DEVICE void write() {
    buckets()[threadIdx.x] = {};
    if (threadIdx.x == 0) shared().decode_cost = 0;
    __syncthreads();
#pragma unroll 1
    for (int pass = 0; pass < 3; ++pass) {
#pragma unroll 1
      for (int item = threadIdx.x; item < items_; item += kThreads) {
        const Sequence sequence = describe(item);
        if (sequence.listed.queries == 0) continue;
        pass == 0 ? measure(sequence) : place(sequence, pass == 2);
      }
      if (pass == 2) return;
      spoiled_ = __syncthreads_or(spoiled_) != 0;
      if (pass == 0) {
        choose_splits();
      } else {
        write_totals();
      }
      __syncthreads();
    }
  }

 private:
  using Sum = unsigned long long;
  static constexpr int kWarps = kThreads / kWarpThreads;
  static constexpr int kQueueBuckets = kThreads / 2;
  // As measured on an H200.
  static constexpr int kWorkCost = 2;  // of beginning and ending a work item
  static constexpr int kDecodeTaskCost = 2;
  static constexpr int kMergeCost = 8;
  // Of a step in the light queue, when memory has bandwidth to spare.
  static constexpr float kLightStepCost = 0.65F;

  // Work items, their slots for partial results, and entries of the list, in one number.
  static constexpr int kSlotShift = 31;
  static constexpr int kEntryShift = 64 - Tiling::kEntryBits;

  struct Bucket {
    Sum steps;   // of the sequences whose longest tile is this long
    Sum places;  // of the work items that are this long
    int sequences;
    int tiles;
    int most_steps;
    int last_steps;  // of a sequence's last tiles
    int split_tiles;
    int parts;
  };

  struct Shared {
    Bucket buckets[kThreads];
    Sum decode_cost;
    Sum heavy_cost;
    Sum heavy_places;
  };

  static ATTENTILE_DEVICE Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }
  static ATTENTILE_DEVICE Bucket* buckets() { return shared().buckets; }

  struct Sequence {
    ListedTiles listed;
    bool light;
    int tiles;  // in all groups
    int mean_keys;
    int most_keys;
    int last_keys;
  };

  // A sequence with a bad length gets no keys.
  ATTENTILE_DEVICE Sequence describe(int item) const {
    const Range<int64_t> tokens = index_.query_tokens(item);
    const auto queries = static_cast<int>(tokens.size());
    const bool fits = index_.fits(item);
    const int keys = fits ? static_cast<int>(index_.keys(item)) : 0;
    int64_t position = index_.places_queries ? keys - queries : listing_.query_offset;
    if (listing_.query_offsets.present()) position = listing_.query_offsets.at(item, 0, 0);

    const auto seen_by = [&](int query) {
      return static_cast<int>(listing_.band.keys_of(position + query, keys).size());
    };
    const int rows = queries * tiling_.group_heads;
    const int middle = seen_by(queries / 2);
    return {{.item = item,
             .first_token = static_cast<int>(tokens.begin),
             .queries = queries,
             .keys = keys,
             .spoiled = fits ? 0 : 1,
             .position = position},
            rows <= Tiling::kLightRows,
            tiling_.groups * tiling_.row_tiles(rows),
            middle,
            larger(middle, seen_by(queries - 1)),
            seen_by(0)};
  }

  ATTENTILE_DEVICE int steps_of(int keys) const {
    return tiling_.tile_keys.divide(keys).quotient + 1;
  }

  static ATTENTILE_DEVICE Bucket& bucket_of(const Sequence& sequence, float steps) {
    const int quarters = (__float_as_int(steps) - __float_as_int(1.0F)) >> 21;
    return buckets()[(sequence.light ? kQueueBuckets : 0) +
                     clamped(kQueueBuckets - 1 - quarters, 0, kQueueBuckets - 1)];
  }

  ATTENTILE_DEVICE void measure(const Sequence& sequence) {
    if (sequence.listed.queries <= tiling_.most_decoded) {
      const float each = sequence.mean_keys * tiling_.decoded_key_cost + kDecodeTaskCost;
      atomicAdd(&shared().decode_cost, static_cast<Sum>(tiling_.groups * each));
      return;
    }
    Bucket& bucket = bucket_of(sequence, steps_of(sequence.most_keys));
    atomicAdd(&bucket.steps,
              static_cast<Sum>(sequence.tiles) * (steps_of(sequence.mean_keys) + kWorkCost));
    atomicAdd(&bucket.sequences, 1);
    atomicAdd(&bucket.tiles, sequence.tiles);
    atomicMax(&bucket.most_steps, steps_of(sequence.most_keys));
    atomicMax(&bucket.last_steps, steps_of(sequence.last_keys));
    spoiled_ |= sequence.listed.spoiled != 0;
  }

  // Decoding saturates memory with a part of the card, and prompts get the rest. If there is little
  // to decode, a wrong estimate would cost more than that saves, and the decode kernel just
  // follows.
  ATTENTILE_DEVICE void share_card(float cost) {
    constexpr float kLeastShare = 0.05F;
    const auto decode_cost = static_cast<float>(shared().decode_cost);
    const float share = __fdividef(decode_cost, cost + decode_cost + 1);
    shares_card_ = tiling_.decoded_key_cost > 0 && share >= kLeastShare && tiling_.blocks > 1;
    blocks_ = tiling_.blocks;
    if (shares_card_)
      blocks_ = clamped(static_cast<int>((1 - share) * blocks_ + 0.5F), 1, blocks_ - 1);
  }

  ATTENTILE_DEVICE void choose_splits() {
    Bucket& own = buckets()[threadIdx.x];
    const auto [before, total] = block_prefix<kWarps>(own.steps);
    if (threadIdx.x == kQueueBuckets) shared().heavy_cost = before;
    const auto cost = static_cast<float>(total);
    share_card(cost);
    own.parts = 1;
    if (tiling_.splits && own.tiles > 0) {
      split_last_tiles(own, before == 0, __fdividef(cost, blocks_),
                       __fdividef(static_cast<float>(total - before - own.steps), blocks_));
    }
    const int slots = own.parts > 1 ? most_split(own) * own.parts : 0;
    if (block_prefix<kWarps>(slots).before + slots > Tiling::kSlotsPerBlock * tiling_.blocks)
      own.parts = 1;
    const auto heavy_cost = static_cast<float>(shared().heavy_cost);
    heavy_share_ =
        __fdividef(heavy_cost, heavy_cost + (cost - heavy_cost) * kLightStepCost + 1e-3F);
  }

  // Each sequence rounds its share of the bucket's split tiles up.
  static ATTENTILE_DEVICE int most_split(const Bucket& bucket) {
    return smaller(bucket.split_tiles + bucket.sequences - 1, bucket.tiles);
  }

  // Each block has `load` steps to do, and `slack` of them come after this bucket. Blocks start the
  // `first` bucket together, so its parts should fill whole rounds.
  ATTENTILE_DEVICE void split_last_tiles(Bucket& bucket, bool first, float load,
                                         float slack) const {
    const bool all = bucket.tiles <= blocks_ || bucket.most_steps > 1.25F * load;
    bucket.split_tiles = all ? bucket.tiles : first ? bucket.tiles % blocks_ : blocks_ / 2;
    if (bucket.split_tiles == 0) return;
    const float steps = all ? bucket.most_steps : bucket.last_steps;
    const float mean = fminf(__fdividef(static_cast<float>(bucket.steps), bucket.tiles), steps);
    const float harmless = fmaxf(fminf(2 * slack, load / 2), load / 8);
    const float wanted = fminf(fminf(ceilf(__fdividef(steps, harmless)), Tiling::kMostParts),
                               floorf(steps * (1.0F / Tiling::kLeastPartSteps)));
    const float fill = __fdividef(most_split(bucket), blocks_ + 0.1F);
    // The last blocks of a long call run faster than the others did, so an even end gains less.
    float best = steps - kMergeCost - (all && first ? 0 : load / 12);
#pragma unroll 1
    for (int rounds = 1; rounds <= (first ? 3 : 2); ++rounds) {
      const float parts = fmaxf(fminf(floorf(__fdividef(rounds, fill)), wanted), 1);
      float time = __fdividef(steps, parts);
      if (first)
        time = fmaxf(time, ceilf(parts * fill) * (__fdividef(mean, parts) + kWorkCost) - kWorkCost);
      if (time >= best) continue;
      best = time;
      bucket.parts = static_cast<int>(parts);
    }
  }

  // A sequence's whole tiles and its split ones each get an entry. The first call only counts them.
  ATTENTILE_DEVICE void place(const Sequence& sequence, bool writes) const {
    if (sequence.listed.queries <= tiling_.most_decoded) return;
    const float steps = steps_of(sequence.most_keys);
    const Bucket& own = bucket_of(sequence, steps);
    int split = 0;
    if (own.parts > 1) {
      split = own.split_tiles == own.tiles
                  ? sequence.tiles
                  : static_cast<int>(ceil_div<Sum>(
                        static_cast<Sum>(sequence.tiles) * own.split_tiles, own.tiles));
    }
    // Keys that stream past to other blocks soon push these out of the L2 cache.
    const int kept = tiling_.keys_in_cache / (shares_card_ || heavy_share_ < 0.75F ? 8 : 1);
    ListedTiles entry = sequence.listed;
    entry.section_groups = clamped(kept / larger(sequence.most_keys, 1), 1, tiling_.groups);
#pragma unroll 1
    for (int splits = 0; splits < 2; ++splits) {
      entry.parts = splits != 0 ? own.parts : 1;
      entry.first_tile = splits != 0 ? sequence.tiles - split : 0;
      const Sum works = splits != 0 ? split * own.parts : sequence.tiles - split;
      if (works == 0) continue;
      const Sum counts = Sum{1} << kEntryShift | works * splits << kSlotShift | works;
      const Sum before =
          atomicAdd(&bucket_of(sequence, __fdividef(steps, entry.parts)).places, counts);
      entry.first_work = works_in(before);
      entry.first_slot = slots_in(before);
      if (writes) listing_.list.entries[before >> kEntryShift] = entry;
    }
  }

  static ATTENTILE_DEVICE int works_in(Sum counts) { return counts & ((Sum{1} << kSlotShift) - 1); }
  static ATTENTILE_DEVICE int slots_in(Sum counts) {
    return (counts & ((Sum{1} << kEntryShift) - 1)) >> kSlotShift;
  }

  ATTENTILE_DEVICE void write_totals() const {
    Sum& places = buckets()[threadIdx.x].places;
    const auto [before, total] = block_prefix<kWarps>(places);
    places = before;
    if (threadIdx.x != kQueueBuckets) return;
    const int works = works_in(total);
    const int heavy_works = works_in(before);
    const int wanted = static_cast<int>(ceilf(heavy_share_ * blocks_));
    const int heavy_blocks = smaller(
        clamped(blocks_ - (works - heavy_works), smaller(wanted, blocks_), blocks_), heavy_works);
    const int blocks = smaller(blocks_, works);
    *listing_.list.totals = {.blocks = blocks,
                             .entries = static_cast<int>(total >> kEntryShift),
                             .works = works,
                             .heavy_works = heavy_works,
                             .slots = slots_in(total),
                             .heavy_blocks = heavy_blocks,
                             .busy_multiprocessors = shares_card_ ? blocks : 0,
                             .next = {heavy_blocks, heavy_works + blocks - heavy_blocks},
                             .alarm = spoiled_ ? kRaisedAlarm : 0};
  }

  const Listing& listing_;
  const Tiling& tiling_;
  const GivenCacheIndex& index_;
  const int items_;
  int blocks_ = 0;
  float heavy_share_ = 0;
  bool shares_card_ = false;
  bool spoiled_ = false;
};

}  // namespace attentile::cuda::prefill
