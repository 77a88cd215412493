#include "attention/gpu/cache_updates.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::cache {
namespace {

constexpr int kThreads = 128;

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
