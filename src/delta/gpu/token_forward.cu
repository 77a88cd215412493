// The forward pass token by token: for decoding, and as the chunked kernels' exact route.
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/divisor.hpp"
#include "delta/gpu/launches.hpp"
#include "delta/gpu/token_batch.cuh"

namespace attentile::cuda::delta_kernels {
namespace {

// A task is one slice of one head of one sequence.
struct Parameters {
  Divisor slices;
  Divisor heads;
  Divisor group;
  unsigned tasks;
  unsigned ahead;
  Call call;
};

struct Task {
  int sequence;
  int key_head;
  int head;
  int first_column;

  ATTENTILE_DEVICE Task(const Parameters& parameters, unsigned index) {
    const auto [flat_head, slice] = parameters.slices.divide(static_cast<int>(index));
    const auto [own_sequence, own_head] = parameters.heads.divide(flat_head);
    sequence = own_sequence;
    head = own_head;
    key_head = parameters.group.divide(head).quotient;
    first_column = slice * kSliceColumns;
  }
};

ATTENTILE_DEVICE bool had_chunks(const Call& call, int sequence) {
  return call.flags != nullptr && call.first_chunk(sequence + 1) > call.first_chunk(sequence);
}

ATTENTILE_DEVICE bool is_left_over(const Call& call, const Task& task) {
  return (call.flags[task.sequence * call.value_heads + task.head] != 0) |
         !had_chunks(call, task.sequence);
}

// Looks at all the block's tasks at once, so that a call with no flag ends quickly.
ATTENTILE_DEVICE bool has_work(const Parameters& parameters) {
  bool found = false;
#pragma unroll 1
  for (unsigned index = blockIdx.x + threadIdx.x * gridDim.x; index < parameters.tasks;
       index += kTokenThreads * gridDim.x) {
    found |= is_left_over(parameters.call, {parameters, index});
  }
  return __syncthreads_or(found) != 0;
}

// Asks for a later task's slice, so that memory stays busy while blocks compute. It must come
// before the block's own state is loaded, or the load of the index would wait behind that.
ATTENTILE_DEVICE void prefetch_state(const Parameters& parameters, unsigned index) {
  if (parameters.ahead == 0 || index + parameters.ahead >= parameters.tasks) return;
  const Call& call = parameters.call;
  const Task task(parameters, index + parameters.ahead);
  const delta::Integers& indices = call.sequences.indices;
  const int64_t state = indices.present() ? indices[task.sequence] : task.sequence;
  if (indices.present() && (state < 0 || state >= call.sequences.slots)) return;
  if (had_chunks(call, task.sequence)) return;
  const StateMatrix matrix(call, call.initial_state, state, task.head, task.first_column);
#pragma unroll 1
  for (int line = threadIdx.x; line < matrix.rows; line += kTokenThreads) {
    const int column = matrix.row_stride == 1 ? line % kSliceColumns : 0;
    prefetch_line(matrix.data + (line - column) * matrix.row_stride + column * matrix.column_stride,
                  column < matrix.columns);
  }
}

template <int kPatches>
ATTENTILE_DEVICE void write_row(const Call& call, const BatchPlace& place, int token,
                                const TokenBatch<kPatches>& batch, StateSlice<kPatches>& state,
                                ColumnSums& column_sums) {
  Four sums{};
  state.for_each_row(
      [&](Four& row, int, float query) {
#pragma unroll
        for (int i = 0; i < kFour; ++i) sums[i] = fmaf(query * call.scale, row[i], sums[i]);
      },
      batch.parts[batch.kQuery][token]);
  sums = column_sums(sums, state.place);
  // Every thread has the sums of four columns, so each lane of the first warp picks one.
  const int pick = state.place.row_in_warp();
  const int column = place.first_column + state.place.column() + pick;
  if (threadIdx.x >= kWarpThreads || column >= call.value_features) return;
  write_number(call.out, call.out.offset(place.item, place.head, place.first_token + token, column),
               pick < 2 ? (pick == 0 ? sums[0] : sums[1]) : (pick == 2 ? sums[2] : sums[3]));
}

template <int kPatches>
ATTENTILE_DEVICE void run_task(const Parameters& parameters, unsigned index, int good,
                               TokenBatch<kPatches>& batch, ColumnSums& column_sums) {
  const Call& call = parameters.call;
  const Task task(parameters, index);
  if (call.flags != nullptr && !is_left_over(call, task)) return;
  const Range<int> columns{task.first_column,
                           smaller(task.first_column + kSliceColumns, call.value_features)};
  const bool in_place = call.sequences.indices.present();
  if (task.sequence >= good) [[unlikely]] {
    if (!in_place) spoil_state(call, call.final_state, task.sequence, task.head, columns);
    return;
  }
  const delta::Sequence sequence = call.sequences.at(task.sequence);
  if (in_place && sequence.tokens.empty()) return;
  if (sequence.fate != delta::Fate::run) [[unlikely]] {
    return fill(call.out, {sequence.item, {task.head, task.head + 1}, sequence.tokens, columns},
                sequence.fate == delta::Fate::skipped ? 0 : kNaN);
  }

  prefetch_state(parameters, index);
  const bool overwritten = in_place && had_chunks(call, task.sequence);
  StateSlice<kPatches> state;
  state.place.transposed = call.initial_state.strides.row == 1;
  state.load({call, overwritten ? call.backup : call.initial_state,
              overwritten ? task.sequence : sequence.state, task.head, task.first_column});
  for (int first = sequence.tokens.begin; first < sequence.tokens.end; first += kBatchTokens) {
    const BatchPlace place{sequence.item,
                           task.key_head,
                           task.head,
                           first,
                           smaller(sequence.tokens.end - first, kBatchTokens),
                           task.first_column};
    batch.read(call, place);  // the last row's sums were the barrier before it
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < place.count; ++token) {
      batch.correct(token, batch.find_error(call, token, state, column_sums), state);
      write_row(call, place, token, batch, state, column_sums);
    }
  }
  state.store({call, call.final_state, sequence.state, task.head, task.first_column});
}

template <int kPatches>
__global__ void __launch_bounds__(kTokenThreads, delta::resident_token_blocks(kPatches))
    token_forward_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ TokenBatch<kPatches> batch;
  __shared__ ColumnSums::Shared shared_sums;
  ColumnSums column_sums(shared_sums);
  const Call& call = parameters.call;
  const int good = good_sequences(call);

  const bool loops = gridDim.x < parameters.tasks;
  const unsigned tasks = !loops || has_work(parameters) ? parameters.tasks : 0;
  for (unsigned index = blockIdx.x; index < tasks; index += gridDim.x) {
    run_task(parameters, index, good, batch, column_sums);
  }
  fill_outside(call, good, [&](Range<int> tokens, float value, int block, int blocks) {
    fill(call.out, {0, {0, call.value_heads}, tokens, {0, call.value_features}}, value, block,
         blocks);
  });
}

}  // namespace

void launch_token_forward(const Call& call, const TokenPlan& plan, void* stream) {
  const int slices = ceil_div(call.value_features, kSliceColumns);
  const Parameters parameters{
      Divisor(slices),
      Divisor(call.value_heads),
      Divisor(call.group),
      static_cast<unsigned>(call.sequences.count * call.value_heads * slices),
      static_cast<unsigned>(plan.ahead),
      call};
  with_index<3>(delta::patches_of(call.key_features, false) / 2, [&]<int kIndex>() {
    launch_kernel<token_forward_kernel<1 << kIndex>>(plan.blocks, kTokenThreads, stream,
                                                     parameters);
  });
}

}  // namespace attentile::cuda::delta_kernels
