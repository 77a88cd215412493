#include "attention/gpu/cached.hpp"

#include "attention/cached/values.hpp"
#include "attention/decode/run.hpp"
#include "attention/gpu/cache_updates.hpp"
#include "attention/gpu/dense.hpp"
#include "base/cuda/runtime/host_copy.hpp"

namespace attentile::cuda {
namespace {

// A tensor's values on the host, or null if it has none.
const int32_t* values_of(const Argument& tensor, HostCopy& copy) {
  return tensor.present() && !tensor.empty() ? reinterpret_cast<const int32_t*>(copy(tensor))
                                             : nullptr;
}

PageTable page_table_of(const CacheIndex& index) {
  if (!index.paged()) return {};
  return {.pages = {index.page_table, {.batch = index.table_item_stride}, index.table_page_stride},
          .width = static_cast<int>(index.capacity / index.page_size),
          .pool = index.pages,
          .page_size = Divisor(static_cast<int>(index.page_size))};
}

void check_and_append(const ValidatedCache& call, const Queue& queue) {
  if (checks_asked_for(queue)) {
    HostCopy lengths(queue);
    HostCopy pages(queue);
    HostCopy offsets(queue);
    CacheIndex index = call.problem().index;
    index.lengths = values_of(call.lengths(), lengths);
    index.page_table = values_of(call.page_table(), pages);
    check_values(call.problem().attention, index, values_of(call.query_offsets(), offsets));
  }
  cache::launch_append(call.problem(), call.data(), queue.stream);
}

}  // namespace

void run_with_cache(const ValidatedCache& call, const GpuDecodePlan& plan, std::byte* workspace,
                    const Queue& queue) {
  const DeviceScope scope(queue.device);
  check_and_append(call, queue);
  run_decode(call.problem().attention, plan, call.data().attention, call.data().index, workspace,
             queue);
}

void run_with_cache(const ValidatedCache& call, const GpuPrefillPlan& plan, std::byte* workspace,
                    const Queue& queue) {
  const DeviceScope scope(queue.device);
  check_and_append(call, queue);
  auto* const sequences = reinterpret_cast<PrefillSequence*>(workspace + plan.sequences_offset);
  cache::launch_prefill_sequences(call.problem(), call.data(), sequences, queue.stream);
  AttentionData dense = call.data().attention;
  dense.key_ranges = &sequences->key_begin;
  dense.query_offsets = &sequences->query_offset;
  run_attention(plan.dense, dense, workspace, queue, nullptr, page_table_of(call.data().index));
  cache::launch_spoil(call.problem(), call.data(), queue.stream);
}

}  // namespace attentile::cuda
