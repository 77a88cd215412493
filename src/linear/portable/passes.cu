// The steps of linear attention that only move and add numbers.
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "linear/gpu/global_panel.cuh"
#include "linear/gpu/launches.hpp"
#include "linear/gpu/view_offsets.cuh"

namespace attentile::cuda::linear_kernels {
namespace {

constexpr int kThreads = 128;

// Calls visit(head_id, index) for each of `count` indices of every head, each in one thread.
template <typename Visit>
ATTENTILE_DEVICE void for_each_index(const BatchShape& batch, int64_t heads, int64_t count,
                                     Visit visit) {
  for_each_thread_task(batch.count() * heads * count, [&](int64_t index) {
    const int64_t flat_head = index / count;
    const int64_t item = flat_head / heads;
    visit(HeadId{batch, item, flat_head - item * heads}, index - flat_head * count);
  });
}

ATTENTILE_DEVICE float* state_element(const SegmentScan& scan, const StateView& state,
                                      const HeadId& head_id, int element) {
  const int columns = static_cast<int>(scan.value_features);
  const int past_matrix = element - static_cast<int>(scan.key_features) * columns;
  const HeadView& view = past_matrix < 0 ? state.matrix : state.sum;
  float* const first = view.find<float>(head_id);
  if (first == nullptr) return nullptr;
  if (past_matrix >= 0) return first + past_matrix * view.layout.row;
  return first + element / columns * view.layout.row + element % columns * view.layout.column;
}

__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ SegmentScan scan) {
  for_each_index(
      scan.batch, scan.heads, scan.elements(), [&](const HeadId& head_id, int64_t element) {
        constexpr int kLoadsAtOnce = 16;
        const bool packed = scan.first_segments != nullptr;
        const int skipped = packed ? scan.first_segments[head_id.item] : 0;
        const int segments = packed ? scan.first_segments[head_id.item + 1] - skipped
                                    : static_cast<int>(scan.segments);
        float* const parts = scan.states.find<float>(head_id, skipped) + element;
        const double* const decays = scan.segment_decay.find<const double>(head_id, skipped);
        const float* const initial = state_element(scan, scan.initial, head_id, element);
        const auto segment = [&](int n) { return scan.reversed ? segments - 1 - n : n; };
        double state = initial != nullptr ? *initial : 0;
        for (int first = 0; first < segments; first += kLoadsAtOnce) {
          float sums[kLoadsAtOnce];
#pragma unroll
          for (int i = 0; i < kLoadsAtOnce; ++i) {
            sums[i] = first + i < segments ? parts[segment(first + i) * scan.states.part] : 0;
          }
#pragma unroll
          for (int i = 0; i < kLoadsAtOnce; ++i) {
            if (first + i >= segments) break;
            const int at = segment(first + i);
            if (!scan.total_only) parts[at * scan.states.part] = static_cast<float>(state);
            state = (decays != nullptr ? faded(state, __ldg(decays + at)) : state) + sums[i];
          }
        }
        for (int at = 0; scan.total_only && at < (packed ? segments : 1); ++at) {
          parts[at * scan.states.part] = static_cast<float>(state);
        }
        float* const final = state_element(scan, scan.final, head_id, element);
        if (final != nullptr) *final = static_cast<float>(state);
      });
}

// A thread takes this many neighbouring columns.
constexpr int kSumWidth = 8;

ATTENTILE_HOST_DEVICE int64_t threads_of_row(const PartSum& sum) {
  return larger<int64_t>(ceil_div<int64_t>(sum.columns, kSumWidth), 1);
}

// Returns what the row must be multiplied by.
ATTENTILE_DEVICE float finish_denominator(const PartSum& sum, const HeadId& head_id, int64_t row,
                                          bool saves) {
  const auto* const parts = reinterpret_cast<const float*>(sum.denominator_parts.data) + row;
  float total = 0;
  sum.for_each_part(sum.denominator_parts, head_id,
                    [&](int64_t offset) { total += parts[offset]; });
  total += static_cast<float>(sum.eps);
  if (saves) sum.denominators.find<float>(head_id)[row * sum.denominators.layout.row] = total;
  return quotient_or_zero(1.0F, total);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ PartSum sum) {
  const int64_t row_threads = threads_of_row(sum);
  for_each_index(
      sum.kept, sum.heads, sum.rows * row_threads, [&](const HeadId& head_id, int64_t index) {
        const int64_t row = index / row_threads;
        const int64_t column = (index - row * row_threads) * kSumWidth;
        const float* const parts =
            reinterpret_cast<const float*>(sum.parts.data) + row * sum.parts.layout.row + column;
        float values[kSumWidth] = {};
        if (sum.columns == 1) {  // a decay's gradient, which may have very many parts
          double total = 0;
          sum.for_each_part(sum.parts, head_id, [&](int64_t offset) { total += parts[offset]; });
          values[0] = static_cast<float>(total);
        } else if (sum.columns > 1) {
          sum.for_each_part(sum.parts, head_id, [&](int64_t offset) {
            const auto* const vectors = reinterpret_cast<const float4*>(parts + offset);
            const float4 low = vectors[0];
            const float4 high = vectors[1];
            const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int i = 0; i < kSumWidth; ++i) values[i] += terms[i];
          });
        }
        if (sum.denominator_parts.present()) {
          const float factor =
              finish_denominator(sum, head_id, row, column == 0 && sum.denominators.present());
          for (float& value : values) value *= factor;
        }

        const Layout& layout = sum.target.layout;
        Element* const target =
            sum.target.find<Element>(head_id) + row * layout.row + column * layout.column;
        store_strided(target, layout.column, sum.columns - column, values);
      });
}

constexpr int kRowThreads = 8;  // so that each load takes whole cache lines
constexpr int kPasses = 4;
constexpr int kPassRows = kThreads / kRowThreads;
constexpr int kBlockRows = kPasses * kPassRows;

// A block takes some rows of one head. The first rows come last, since the next sweep starts there.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
    factors_kernel(const __grid_constant__ RowFactors rows) {
  constexpr int kWidth = Vector<Element>::kWidth;
  const int64_t heads = rows.batch.count() * rows.heads;
  for (int64_t task = heads * ceil_div<int64_t>(rows.rows, kBlockRows) - 1 - blockIdx.x; task >= 0;
       task -= gridDim.x) {
    const int64_t run = task / heads;
    auto item = static_cast<uint32_t>(task - run * heads);
    const uint32_t head = next_digit(item, rows.heads);
    const HeadId head_id{rows.batch, item, head};
    const ViewOffsets offsets(head_id, rows.out, rows.grad_out, rows.denominators, rows.factors);
    const auto* const out = reinterpret_cast<const Element*>(rows.out.data) + offsets[0];
    const auto* const grad_out = reinterpret_cast<const Element*>(rows.grad_out.data) + offsets[1];
    const auto row_of = [&](int pass) {
      return run * kBlockRows + pass * kPassRows + threadIdx.x / kRowThreads;
    };
    // The threads of a row share one for each pass, and the first of them each finish one.
    const int own = threadIdx.x % kRowThreads;
    const int64_t saved =
        offsets[2] + smaller(row_of(own), rows.rows - 1) * rows.denominators.layout.row;
    const float denominator = reinterpret_cast<const float*>(rows.denominators.data)[saved];
    const int64_t at =
        offsets[3] + row_of(own);  // in the factors and the extras, which are laid out alike
    float products[kPasses] = {};
#pragma unroll 2
    for (int column = own * kWidth; column < rows.columns; column += kRowThreads * kWidth) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int64_t row = smaller(row_of(pass), rows.rows - 1);
        const auto read = [&](const Element* head, const HeadView& view, float(&values)[kWidth]) {
          const Element* const source = head + row * view.layout.row + column;
          unpack_vector<Element>(__ldg(reinterpret_cast<const uint4*>(source)), values);
        };
        float left[kWidth];
        float right[kWidth];
        read(out, rows.out, left);
        read(grad_out, rows.grad_out, right);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) products[pass] = fmaf(left[i], right[i], products[pass]);
      }
    }
    float product = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float total = warp_total(products[pass], kRowThreads);
      if (pass == own) product = total;
    }
    if (own >= kPasses || row_of(own) >= rows.rows) continue;
    reinterpret_cast<float*>(rows.extras.data)[at] = -product;
    reinterpret_cast<float*>(rows.factors.data)[at] =
        quotient_or_zero(static_cast<float>(rows.scale), denominator);
  }
}

}  // namespace

void launch(const SegmentScan& scan, void* stream) {
  launch_for<scan_kernel, kThreads, kThreads>(scan.batch.count() * scan.heads * scan.elements(),
                                              stream, scan);
}

void launch(const PartSum& sum, void* stream) {
  const int64_t count = sum.kept.count() * sum.heads * sum.rows * threads_of_row(sum);
  with_any_element(sum.target.layout.type, [&]<typename Element>() {
    launch_for<sum_kernel<Element>, kThreads, kThreads>(count, stream, sum);
  });
}

void launch(const RowFactors& factors, void* stream) {
  const int64_t count =
      factors.batch.count() * factors.heads * ceil_div<int64_t>(factors.rows, kBlockRows);
  with_any_element(factors.out.layout.type, [&]<typename Element>() {
    launch_for<factors_kernel<Element>, 1, kThreads>(count, stream, factors);
  });
}

}  // namespace attentile::cuda::linear_kernels
