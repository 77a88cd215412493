#include "attention/cpu/packed.hpp"

#include <algorithm>

#include "attention/cpu/dense.hpp"
#include "attention/packed/bind.hpp"
#include "base/cpu/simd/run.hpp"

namespace attentile::cpu {
namespace {

void lay_out(const varlen::Frame& frame) {
  frame.record_outcome(frame.count);
  varlen::Rows rows;
  for (int index = 0; index < frame.count; ++index) frame.place(rows, index, frame.count);
  // The kernels visit the tokens outside every sequence too.
  if (frame.queries.in_place) {
    const int64_t tokens = frame.queries.tokens;
    const varlen::AlibiRows& alibi = frame.alibi;
    std::fill_n(frame.key_ranges, tokens, Range<int>{});
    if (alibi.query_offsets != nullptr) std::fill_n(alibi.query_offsets, tokens, 0);
    if (alibi.slopes != nullptr) {
      std::fill_n(alibi.slopes, tokens * alibi.heads * alibi.slope_bytes, std::byte{});
    }
  }
  for (int tile = 0; tile < frame.queries.tiles + frame.keys.tiles; ++tile) {
    frame.describe_tile(tile, 0, 1);
  }
}

template <typename Wide>
void write_slope_totals(const varlen::Frame& frame, const varlen::SlopeGradient& gradient) {
  const Numbers& result = gradient.result;
  const baseline::Run elements{static_cast<std::byte*>(result.data), result.type, 1};
  for (int sequence = 0; sequence < frame.count; ++sequence) {
    for (int head = 0; head < gradient.heads; ++head) {
      baseline::write_first(static_cast<Wide>(gradient.total<Wide>(frame, sequence, head)),
                            elements.from(result.offset(sequence, head, 0)));
    }
  }
}

}  // namespace

void run_varlen(const ValidatedVarlen& call, const CpuVarlenPlan& plan, std::byte* workspace,
                const Threads& threads) {
  call.check_offsets(
      [](const Argument& tensor) { return static_cast<const std::byte*>(tensor.view().data); });
  const BoundFrame bound = bind_frame(call, plan.frame, workspace);
  const int workers = plan.frame.queries.in_place ? 1 : static_cast<int>(plan.dense.threads);
  const auto share = [&](int64_t item) {
    return varlen::Share{static_cast<int>(item), workers, 0, 1};
  };
  lay_out(bound.frame);
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::gather_inputs(bound.frame, bound.inputs, share(item));
  });
  run_attention(plan.frame.dense, plan.dense, bound.dense, workspace + plan.frame.bytes, threads);
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::deliver_results(bound.frame, bound.results, share(item));
  });
  if (bound.slope_gradient.shares == nullptr) return;
  plan.frame.dense.type() == ElementType::float64
      ? write_slope_totals<double>(bound.frame, bound.slope_gradient)
      : write_slope_totals<float>(bound.frame, bound.slope_gradient);
}

}  // namespace attentile::cpu
