// Enqueues a planned attention call on a GPU. Only under ATTENTILE_CHECK does it allocate or wait.

#include "attention/decode/parameters.hpp"
#include "attention/gpu/batch_slices.hpp"
#include "attention/gpu/cache_prologue.hpp"
#include "attention/gpu/cache_updates.hpp"
#include "attention/gpu/exact/call.hpp"
#include "attention/gpu/packed_rows.hpp"
#include "attention/gpu/passes.hpp"
#include "attention/gpu/prefill/call.hpp"
#include "attention/hopper/dispatch.hpp"
#include "attention/hopper/latent/parameters.hpp"
#include "attention/hopper/short/launches.hpp"
#include "attention/packed/bind.hpp"
#include "attention/plan.hpp"
#include "attention/portable/dispatch.hpp"
#include "attention/portable/unfused/launches.hpp"
#include "attention/validate.hpp"
#include "attention/values.hpp"
#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"

namespace attentile {
namespace {

using namespace cuda;
using namespace operand;

void check_values_on_host(const ValidatedAttention& call, const Queue& queue) {
  HostCopy copy(queue);
  AttentionData on_host;
  for (const Operand* each : {&kCuSeqlensQ, &kCuSeqlensK, &kCacheLengths, &kPageTable,
                              &kQueryOffsets, &kKeyScale, &kValueScale}) {
    const Argument tensor = call[*each];
    if (!tensor.present() || tensor.empty()) continue;
    on_host.*each->data = const_cast<std::byte*>(copy(tensor));
  }
  check_values(call.problem(), on_host);
}

PageTable page_table_of(const CacheIndex& index) {
  if (!index.paged()) return {};
  return {.pages = {index.page_table, {.batch = index.table_item_stride}, index.table_page_stride},
          .width = static_cast<int>(index.capacity / index.page_size),
          .pool = index.pages,
          .page_size = Divisor(static_cast<int>(index.page_size))};
}

void launch_kernels(const GpuAttentionPlan& plan, const LaunchArguments& args) {
  launch_scans(args);
  if (plan.unfused) {
    unfused::run(args, *plan.unfused);
    return;
  }
  const bool backward = args.problem.pass == Pass::backward;
  if (plan.short_rows) {
    (backward ? hopper::short_rows::launch_backward : hopper::short_rows::launch_forward)(
        args, *plan.short_rows);
  } else if (backward) {
    const bool key_major = plan.hopper && plan.hopper->key_major[0];
    launch_backward_preparation(args, key_major ? plan.hopper->key_major[0]->upkeep : std::nullopt);
  }
  if (plan.hopper) hopper::run(args, *plan.hopper);
  if (plan.portable) portable::run(args, *plan.portable);
  if (args.plan.sink_sums_offset) launch_sink_gradient(args);
}

// `whole` has the caller's own problem and tensors.
void launch_exact_route(const LaunchArguments& whole) {
  const CommonGpuPlan& plan = whole.plan;
  const Geometry geometry =
      plan.items == whole.problem.batch.count() ? whole.geometry() : Geometry{};
  const exact::Call call{whole.problem,
                         whole.data,
                         whole.modifiers(),
                         whole.pages,
                         geometry.mask.bounding_ranges,
                         geometry.bias.bounding_ranges,
                         sequences_of(whole.problem, whole.data),
                         whole.alarm(),
                         whole.scratch<QueryRecord>(plan.records_offset),
                         whole.scratch<Range<int>>(plan.group_keys_offset),
                         whole.scratch<double>(plan.slope_shares_offset)};
  (plan.hopper ? exact::launch_hopper : exact::launch_portable)(call, plan.exact_blocks,
                                                                whole.stream);
}

void run_tiled(const AttentionProblem& problem, const GpuAttentionPlan& plan,
               const AttentionData& data, std::byte* workspace, const Queue& queue,
               const varlen::PackedTileMap* tile_map = nullptr) {
  const PageTable pages = page_table_of(cache_index(problem, data));
  AttentionData staged = data;
  if (plan.row_stats_offset) staged.row_stats = workspace + *plan.row_stats_offset;
  for (const auto& [name, operand, staging] : plan.copies) {
    staged.*operand = workspace + staging.offset;
    if (staging.direction == Staging::Direction::in) {
      copy_in(staging.copy, data.*operand, staged.*operand, queue.stream);
    }
  }
  if (plan.common) {
    for_each_slice(
        {plan.staged, *plan.common, staged, workspace, queue.stream, {}, 0, tile_map, pages},
        [&](const LaunchArguments& args) { launch_kernels(plan, args); });
  }
  for (const auto& [name, operand, staging] : plan.copies) {
    if (staging.direction == Staging::Direction::out) {
      copy_out(staging.copy, data.*operand, staged.*operand, queue.stream);
    }
  }
  if (plan.common) {
    launch_exact_route(
        {problem, *plan.common, data, workspace, queue.stream, {}, 0, tile_map, pages});
  }
}

void run_over_cache(const AttentionProblem& problem, const GpuCachePlan& plan,
                    const AttentionData& data, std::byte* workspace, void* stream) {
  const auto launch_decode = [&](const int* busy_multiprocessors) {
    if (!plan.decode) return;
    decode::launch(problem, *plan.decode, data, workspace + plan.decode_offset, stream,
                   busy_multiprocessors);
  };
  if (!plan.prefill) return launch_decode(nullptr);
  const PrefillPlan& own = *plan.prefill;
  const prefill::Call call = prefill::call_of(problem, own, data, workspace);
  (own.hopper ? prefill::launch_hopper : prefill::launch_portable)(call, own, stream);
  launch_decode(own.hopper ? &call.list.totals->busy_multiprocessors : nullptr);
  (own.hopper ? prefill::finish_hopper : prefill::finish_portable)(call, own, stream);
}

void run_kernels(const AttentionProblem& problem, const GpuCallPlan& plan,
                 const AttentionData& data, std::byte* workspace, const Queue& queue) {
  if (const auto* const latent = std::get_if<LatentPlan>(&plan.kernels))
    return hopper::latent::launch(problem, *latent, data, workspace, queue.stream);
  const auto* const tiled = std::get_if<GpuAttentionPlan>(&plan.kernels);
  if (const auto* const cached = std::get_if<GpuCachePlan>(&plan.kernels)) {
    run_over_cache(problem, *cached, data, workspace, queue.stream);
  } else if (tiled == nullptr) {
    decode::launch(problem, std::get<GpuDecodePlan>(plan.kernels), data, workspace, queue.stream);
  } else if (plan.tile_map) {
    const varlen::PackedTileMap tile_map = plan.tile_map->bind(workspace);
    launch_tile_map(sequences_of(problem, data), tile_map, queue.stream);
    run_tiled(problem, *tiled, data, workspace + plan.kernels_offset, queue, &tile_map);
  } else if (!plan.dense) {
    run_tiled(problem, *tiled, data, workspace, queue);
  } else {
    auto* const sequences = reinterpret_cast<PrefillSequence*>(workspace);
    cache::launch_prefill_sequences(problem, data, sequences, queue.stream);
    AttentionData dense = data;
    dense.key_ranges = &sequences->key_begin;
    dense.query_offsets = &sequences->query_offset;
    run_tiled(*plan.dense, *tiled, dense, workspace + plan.kernels_offset, queue);
    cache::launch_spoil(problem, data, queue.stream);
  }
  if (problem.key_source == KeySource::packed)
    launch_spare_rows(spare_rows_of(problem, data), queue.stream);
}

}  // namespace

void run(const ValidatedAttention& call, const GpuCallPlan& plan, std::byte* workspace,
         const Queue& queue) {
  const AttentionProblem& problem = call.problem();
  const AttentionData& data = call.data();
  if (problem.key_source != KeySource::dense && checks_asked_for(queue)) {
    check_values_on_host(call, queue);
  }
  const CachePrologue& prologue = plan.prologue;
  if (problem.has_cache()) {
    const auto* const cached = std::get_if<GpuCachePlan>(&plan.kernels);
    prefill::Listing listing;
    if (cached != nullptr && cached->prefill)
      listing = prefill::listing_of(problem, *cached->prefill, data, workspace + prologue.bytes);
    cache::launch_prologue(problem, prologue, listing, data, workspace, queue.stream);
  }
  if (!prologue.copies_any()) return run_kernels(problem, plan, data, workspace, queue);
  run_kernels(prologue.narrowed(problem), plan, prologue.narrowed(data, workspace),
              workspace + prologue.bytes, queue);
}

}  // namespace attentile
