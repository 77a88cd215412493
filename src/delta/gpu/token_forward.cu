// The forward pass token by token: for decoding, and as the chunked kernels' exact route.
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
  int tasks;
  Call call;
};

struct Task {
  int sequence;
  int head;
  int first_column;

  ATTENTILE_DEVICE Task(const Parameters& parameters, int index) {
    const auto [flat_head, slice] = parameters.slices.divide(index);
    const auto [own_sequence, own_head] = parameters.heads.divide(flat_head);
    sequence = own_sequence;
    head = own_head;
    first_column = slice * kSliceColumns;
  }
};

ATTENTILE_DEVICE bool had_chunks(const Call& call, int sequence) {
  return call.flags != nullptr && call.first_chunk(sequence + 1) > call.first_chunk(sequence);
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
  sums = column_sums(sums);
  // Every thread has the sums of four columns, so each lane of the first warp picks one.
  const int pick = threadIdx.x / kRowThreads;
  const int column = place.first_column + own_column() + pick;
  if (pick >= kFour || column >= call.value_features) return;
  write_number(call.out, call.out.offset(place.item, place.head, place.first_token + token, column),
               pick < 2 ? (pick == 0 ? sums[0] : sums[1]) : (pick == 2 ? sums[2] : sums[3]));
}

template <int kPatches>
ATTENTILE_DEVICE void run_task(const Call& call, const Task& task, int good,
                               TokenBatch<kPatches>& batch, ColumnSums& column_sums) {
  const Range<int> columns{task.first_column,
                           smaller(task.first_column + kSliceColumns, call.value_features)};
  const bool in_place = call.sequences.indices.present();
  if (task.sequence >= good) {
    if (!in_place) spoil_state(call, call.final_state, task.sequence, task.head, columns);
    return;
  }
  const delta::Sequence sequence = call.sequences.at(task.sequence);
  if (in_place && sequence.tokens.empty()) return;
  if (sequence.fate != delta::Fate::run) {
    return fill(call.out, {sequence.item, {task.head, task.head + 1}, sequence.tokens, columns},
                sequence.fate == delta::Fate::skipped ? 0 : kNaN);
  }

  const bool overwritten = in_place && had_chunks(call, task.sequence);
  StateSlice<kPatches> state;
  state.load({call, overwritten ? call.backup : call.initial_state,
              overwritten ? task.sequence : sequence.state, task.head, task.first_column});
  for (int first = sequence.tokens.begin; first < sequence.tokens.end; first += kBatchTokens) {
    const BatchPlace place{sequence.item, task.head, first,
                           smaller(sequence.tokens.end - first, kBatchTokens), task.first_column};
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
__global__ void __launch_bounds__(kTokenThreads, kPatches <= 2 ? 4 : 2)
    token_forward_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ TokenBatch<kPatches> batch;
  __shared__ ColumnSums::Shared shared_sums;
  ColumnSums column_sums(shared_sums);
  const Call& call = parameters.call;
  const int good = good_sequences(call);

  // Each lane looks at one of the block's tasks, so that a call with no flag ends at once.
  for (int64_t first = blockIdx.x; first < parameters.tasks;
       first += int64_t{kWarpThreads} * gridDim.x) {
    const int64_t index = first + int64_t{lane_index()} * gridDim.x;
    bool wanted = index < parameters.tasks;
    if (wanted && call.flags != nullptr) {
      const Task task(parameters, static_cast<int>(index));
      wanted = (call.flags[task.sequence * call.value_heads + task.head] != 0) |
               !had_chunks(call, task.sequence);
    }
    for_each_lane_with(wanted, [&](int lane) {
      run_task(call, {parameters, static_cast<int>(first + lane * gridDim.x)}, good, batch,
               column_sums);
    });
  }
  fill_outside(call, good, [&](Range<int> tokens, float value, int block, int blocks) {
    fill(call.out, {0, {0, call.value_heads}, tokens, {0, call.value_features}}, value, block,
         blocks);
  });
}

}  // namespace

void launch_token_forward(const Call& call, int64_t blocks, void* stream) {
  const int slices = ceil_div(call.value_features, kSliceColumns);
  const Parameters parameters{Divisor(slices), Divisor(call.value_heads),
                              call.sequences.count * call.value_heads * slices, call};
  with_index<3>(delta::patches_of(call.key_features, false) / 2, [&]<int kIndex>() {
    launch_kernel<token_forward_kernel<1 << kIndex>>(blocks, kTokenThreads, stream, parameters);
  });
}

}  // namespace attentile::cuda::delta_kernels
