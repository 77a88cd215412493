#include "attention/cpu/packed.hpp"

#include <algorithm>

#include "attention/cpu/dense.hpp"
#include "attention/packed/bind.hpp"
#include "base/cpu/simd/run.hpp"

namespace attentile::cpu {
namespace {

void lay_out(const varlen::PackedTileMap& packed_map) {
  packed_map.record_outcome(packed_map.count);
  varlen::Rows rows;
  for (int index = 0; index < packed_map.count; ++index)
    packed_map.place(rows, index, packed_map.count);
  // The kernels visit the tokens outside every sequence too.
  if (packed_map.queries.in_place) {
    const int64_t tokens = packed_map.queries.tokens;
    const varlen::AlibiRows& alibi = packed_map.alibi;
    std::fill_n(packed_map.key_ranges, tokens, Range<int>{});
    if (alibi.query_offsets != nullptr) std::fill_n(alibi.query_offsets, tokens, 0);
    if (alibi.slopes != nullptr) {
      std::fill_n(alibi.slopes, tokens * alibi.heads * alibi.slope_bytes, std::byte{});
    }
  }
  for (int tile = 0; tile < packed_map.queries.tiles + packed_map.keys.tiles; ++tile) {
    packed_map.describe_tile(tile, 0, 1);
  }
}

template <typename Wide>
void write_slope_totals(const varlen::PackedTileMap& packed_map,
                        const varlen::SlopeGradient& gradient) {
  const Numbers& result = gradient.result;
  const baseline::Run elements{static_cast<std::byte*>(result.data), result.type, 1};
  for (int sequence = 0; sequence < packed_map.count; ++sequence) {
    for (int head = 0; head < gradient.heads; ++head) {
      baseline::write_first(static_cast<Wide>(gradient.total<Wide>(packed_map, sequence, head)),
                            elements.from(result.offset(sequence, head, 0)));
    }
  }
}

}  // namespace

void run_varlen(const ValidatedVarlen& call, const CpuVarlenPlan& plan, std::byte* workspace,
                const Threads& threads) {
  call.check_offsets(
      [](const Argument& tensor) { return static_cast<const std::byte*>(tensor.view().data); });
  const BoundTileMap bound = bind_tile_map(call, plan.packed_map, workspace);
  const int workers = plan.packed_map.queries.in_place ? 1 : static_cast<int>(plan.dense.threads);
  const auto share = [&](int64_t item) {
    return varlen::Share{static_cast<int>(item), workers, 0, 1};
  };
  lay_out(bound.packed_map);
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::gather_inputs(bound.packed_map, bound.inputs, share(item));
  });
  run_attention(plan.packed_map.dense, plan.dense, bound.dense, workspace + plan.packed_map.bytes,
                threads);
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::deliver_results(bound.packed_map, bound.results, share(item));
  });
  if (bound.slope_gradient.shares == nullptr) return;
  plan.packed_map.dense.type() == ElementType::float64
      ? write_slope_totals<double>(bound.packed_map, bound.slope_gradient)
      : write_slope_totals<float>(bound.packed_map, bound.slope_gradient);
}

}  // namespace attentile::cpu
