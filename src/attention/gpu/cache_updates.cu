#include "attention/gpu/cache_updates.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::cache {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpThreads;

// k or v, and its cache.
struct Append {
  Layout from;
  const char* source;
  Layout to;
  char* target;
  int64_t heads;
  int features;

  // By a whole warp.
  ATTENTILE_DEVICE void copy_row(int64_t item, int64_t head, int64_t token,
                                 CacheIndex::Slot slot) const {
    const auto bytes = static_cast<int>(size_of(from.type));
    const char* const read =
        source + (item * from.batch[0] + head * from.head + token * from.row) * bytes;
    char* const written =
        target + (slot.outer * to.batch[0] + head * to.head + slot.row * to.row) * bytes;
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(read) | reinterpret_cast<uintptr_t>(written) | features * bytes;
    if (from.column == 1 && to.column == 1 && offsets % sizeof(uint4) == 0) {
      copy_as<uint4>(read, written, features * bytes / static_cast<int>(sizeof(uint4)));
    } else if (bytes == sizeof(uint32_t)) {
      copy_as<uint32_t>(read, written, features);
    } else {
      copy_as<uint16_t>(read, written, features);
    }
  }

  template <typename Unit>
  ATTENTILE_DEVICE void copy_as(const char* read, char* written, int count) const {
    for (int at = lane_index(); at < count; at += kWarpThreads) {
      reinterpret_cast<Unit*>(written)[at * to.column] =
          reinterpret_cast<const Unit*>(read)[at * from.column];
    }
  }
};

struct AppendParameters {
  Append keys;
  Append values;
  CacheIndex index;
  int64_t rows;  // for each sequence and token, the heads of k and then those of v
};

__global__ void __launch_bounds__(kThreads) append(const __grid_constant__ AppendParameters call) {
  const CacheIndex& index = call.index;
  const int64_t heads = call.keys.heads + call.values.heads;
  for_each_warp_task(call.rows, [&](int64_t row) {
    const int64_t head = row % heads;
    const int64_t token = row / heads % index.appended;
    const int64_t item = row / heads / index.appended;
    if (!index.fits(item)) return;
    const CacheIndex::Slot slot = index.slot(item, index.length(item) + token);
    if (index.paged() && !index.exists(static_cast<int32_t>(slot.outer))) return;
    const bool of_keys = head < call.keys.heads;
    (of_keys ? call.keys : call.values)
        .copy_row(item, of_keys ? head : head - call.keys.heads, token, slot);
  });
}

struct SequenceParameters {
  CacheIndex index;
  int64_t items;
  int64_t queries;
  PrefillSequence* sequences;
};

__global__ void __launch_bounds__(kThreads)
    describe_sequences(const __grid_constant__ SequenceParameters call) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item >= call.items) return;
  const int64_t keys = call.index.fits(item) ? call.index.keys(item) : 0;
  call.sequences[item] = {0, static_cast<int32_t>(keys), static_cast<int32_t>(keys - call.queries)};
}

struct SpoilParameters {
  CacheIndex index;
  Band band;
  Numbers out;
  Strided<float> lse;
  int heads;
  int queries;
  int features;
};

// For a whole block.
ATTENTILE_DEVICE bool sees_missing_page(const SpoilParameters& call, int item) {
  const CacheIndex& index = call.index;
  if (!index.paged()) return false;
  const int64_t keys = index.keys(item);
  const Range<int64_t> seen{call.band.keys_of(keys - call.queries, keys).begin,
                            call.band.keys_of(keys - 1, keys).end};
  bool missing = false;
  for (int64_t at = seen.begin / index.page_size + threadIdx.x;
       at * index.page_size < seen.end && !seen.empty(); at += kThreads) {
    missing |= !index.exists(index.page(item, at));
  }
  return __syncthreads_or(missing) != 0;
}

// A block for each sequence. It writes only after a caller's mistake, so it need not be fast.
__global__ void __launch_bounds__(kThreads) spoil(const __grid_constant__ SpoilParameters call) {
  const int item = blockIdx.x;
  if (call.index.fits(item) && !sees_missing_page(call, item)) return;
  for (int head = 0; head < call.heads; ++head) {
    for (int query = threadIdx.x; query < call.queries; query += kThreads) {
      if (call.lse.present()) call.lse.at(item, head, query) = NAN;
#pragma unroll 1
      for (int feature = 0; feature < call.features; ++feature) {
        write_number(call.out, call.out.offset(item, head, query, feature), NAN);
      }
    }
  }
}

RowStrides strides_of(const Layout& layout) { return {layout.batch[0], layout.head, layout.row}; }

}  // namespace

void launch_append(const AttentionProblem& problem, const AttentionData& data, void* stream) {
  const AppendParameters parameters{
      {problem.layouts.new_k, static_cast<const char*>(data.new_k), problem.layouts.k,
       static_cast<char*>(data.k), problem.key_heads, static_cast<int>(problem.key_features)},
      {problem.layouts.new_v, static_cast<const char*>(data.new_v), problem.layouts.v,
       static_cast<char*>(data.v), problem.value_heads, static_cast<int>(problem.value_features)},
      cache_index(problem, data),
      // No sequence has room for more than the capacity, which also keeps the product in range.
      problem.new_keys > problem.keys
          ? 0
          : problem.batch.count() * problem.new_keys * (problem.key_heads + problem.value_heads)};
  launch_for<append, kWarps, kThreads>(parameters.rows, stream, parameters);
}

void launch_prefill_sequences(const AttentionProblem& problem, const AttentionData& data,
                              PrefillSequence* sequences, void* stream) {
  const SequenceParameters parameters{cache_index(problem, data), problem.batch.count(),
                                      problem.queries, sequences};
  launch_kernel<describe_sequences>(ceil_div<int64_t>(parameters.items, kThreads), kThreads, stream,
                                    parameters);
}

void launch_spoil(const AttentionProblem& problem, const AttentionData& data, void* stream) {
  const Layout& out = problem.layouts.out;
  const SpoilParameters parameters{cache_index(problem, data),
                                   problem.band,
                                   {data.out, strides_of(out), out.column, out.type},
                                   {static_cast<float*>(data.lse), strides_of(problem.layouts.lse)},
                                   static_cast<int>(problem.query_heads),
                                   static_cast<int>(problem.queries),
                                   static_cast<int>(problem.value_features)};
  launch_kernel<spoil>(problem.batch.count(), kThreads, stream, parameters);
}

}  // namespace attentile::cuda::cache
