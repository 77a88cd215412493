#include "attention/gpu/cache_prologue.hpp"
#include "attention/gpu/good_sequences.cuh"
#include "attention/gpu/prefill/listing.cuh"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/float8.hpp"

namespace attentile::cuda::cache {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpThreads;
// Each block checks all the offsets, so more blocks than fit on a card at once would only add work.
constexpr int kMostBlocks = 1024;

template <typename Element, int kWidth>
struct alignas(kWidth * sizeof(Element)) Unit {
  Element elements[kWidth];
};

// All heads of one token, which a whole block moves.
struct Token {
  const Append& append;
  int64_t read;
  int64_t written;

  // Calls visit(head, source, target) for each unit of kWidth features.
  template <typename From, typename To, int kWidth, typename Visit>
  ATTENTILE_DEVICE void for_each_unit(Visit visit) const {
    const int units = append.features / kWidth;
#pragma unroll 1
    for (int at = threadIdx.x; at < append.heads * units; at += kThreads) {
      const int head = at / units;
      const int feature = (at - head * units) * kWidth;
      const From* const in = static_cast<const From*>(append.source) + read +
                             head * append.from.head + feature * append.from.column;
      To* const out = static_cast<To*>(append.target) + written + head * append.to.head +
                      feature * append.to.column;
      visit(head, *reinterpret_cast<const Unit<From, kWidth>*>(in),
            *reinterpret_cast<Unit<To, kWidth>*>(out));
    }
  }

  template <typename Bits, int kWidth>
  ATTENTILE_DEVICE void copy() const {
    for_each_unit<Bits, Bits, kWidth>([](int, const auto& in, auto& out) { out = in; });
  }

  template <typename Element, int kWidth>
  ATTENTILE_DEVICE void quantize() const {
    for_each_unit<Element, Float8, kWidth>([&](int head, const auto& in, auto& out) {
      const Unit<Element, kWidth> numbers = in;
      const float scale = append.scale.at(head);
      Unit<Float8, kWidth> rounded;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        rounded.elements[i] = to_float8(static_cast<float>(numbers.elements[i]) / scale);
      if (!isnan(scale)) out = rounded;
    });
  }

  ATTENTILE_DEVICE void store() const {
    if (append.to.type == ElementType::float8) {
      with_number_type(append.from.type, [&]<typename Element>() {
        append.in_vectors ? quantize<Element, Vector<Element>::kWidth>() : quantize<Element, 1>();
      });
    } else if (append.from.type == ElementType::float32) {
      append.in_vectors ? copy<uint32_t, 4>() : copy<uint32_t, 1>();
    } else {
      append.in_vectors ? copy<uint16_t, 8>() : copy<uint16_t, 1>();
    }
  }
};

ATTENTILE_DEVICE void append_token(const PrologueParameters& call, int good, int64_t task) {
  const GivenCacheIndex& index = call.index;
  int64_t token = task >> (call.tensors - 1);
  const int64_t item =
      index.packed() ? call.spare.sequences.queries.owner_of(token, good) : token / index.new_keys;
  if (!index.packed()) token -= item * index.new_keys;
  if ((index.packed() && item == good) || !index.fits(item)) return;
  const CacheSlot slot =
      index.slot(item, index.length(item) + token - index.new_tokens(item).begin);
  if (index.paged() && !index.exists(slot.outer)) return;
  const Append& append = call.appends[task & (call.tensors - 1)];
  Token{append, item * append.from.batch[0] + token * append.from.row,
        slot.outer * append.to.batch[0] + slot.row * append.to.row}
      .store();
}

// A number that does not fit becomes -1, which is as bad.
ATTENTILE_DEVICE int32_t narrow(int64_t number) {
  return number < 0 || number > INT32_MAX ? -1 : static_cast<int32_t>(number);
}

__global__ void __launch_bounds__(kThreads, 8)
    cache_prologue(const __grid_constant__ PrologueParameters call) {
  const GivenCacheIndex& index = call.index;
  const int good = index.packed() ? count_good_sequences(call.spare.sequences) : 0;
  // The work list takes as long as many tokens, so its block appends none.
  const int listers = call.listing.present() ? 1 : 0;
  if (static_cast<int>(blockIdx.x) < listers) {
    const int items = index.packed() ? good : static_cast<int>(call.items);
    prefill::ListWriter<kThreads>(call.listing, index, items).write();
  } else {
    for (int64_t task = blockIdx.x - listers; task < call.tokens * call.tensors;
         task += gridDim.x - listers) {
      append_token(call, good, task);
    }
  }

  if (call.lengths != nullptr) {
    for_each_thread_task(call.items,
                         [&](int64_t item) { call.lengths[item] = narrow(index.length(item)); });
  }
  if (call.page_table != nullptr) {
    for_each_thread_task(call.items * call.table_width, [&](int64_t at) {
      call.page_table[at] = narrow(index.page(at / call.table_width, at % call.table_width));
    });
  }
  if (call.cu_seqlens == nullptr) return;
  const varlen::Offsets& offsets = call.spare.sequences.queries.offsets;
  for_each_thread_task(call.items + 1, [&](int64_t at) {
    call.cu_seqlens[at] = good == 0 ? 0 : static_cast<int32_t>(offsets[smaller<int64_t>(at, good)]);
  });
  call.spare.fill(good, {static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpThreads),
                         static_cast<int>(gridDim.x * kWarps), lane_index(), kWarpThreads});
}

}  // namespace

void launch_prologue(const PrologueParameters& call, void* stream) {
  const int64_t integers = call.items * (call.page_table != nullptr ? call.table_width + 1 : 1);
  const int64_t spare_rows = call.spare.sequences.queries.tokens;
  const int64_t blocks = larger(call.tokens * call.tensors,
                                larger(spare_rows / (8 * kWarps), integers / kThreads) + 1);
  launch_kernel<cache_prologue>(
      smaller<int64_t>(blocks, kMostBlocks) + (call.listing.present() ? 1 : 0), kThreads, stream,
      call);
}

}  // namespace attentile::cuda::cache
