// The backward pass token by token, which is the chunked kernels' exact route.
//
// A block takes one key head of one sequence, and goes back through it batch by batch. The state
// before batch b is checkpoint number popcount(b), so the checkpoints always hold the batches that
// b becomes as its low bits are cleared, and the next batch's state is never far from one of them.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/gpu/launches.hpp"
#include "delta/gpu/lost_gradients.cuh"
#include "delta/gpu/token_batch.cuh"

namespace attentile::cuda::delta_kernels {
namespace {

struct Parameters {
  Call call;
  Four* scratch;
};

// A gradient of 0 stays 0, so tokens that no gradient reaches hide their NaN from earlier ones.
ATTENTILE_DEVICE float times(float factor, float gradient) {
  return gradient == 0 ? 0 : factor * gradient;
}

template <int kPatches>
struct Shared {
  using Batch = TokenBatch<kPatches>;

  Batch batch;
  ColumnSums::Shared column_sums;
  Four errors[kBatchTokens][kRowThreads];
  // The gradients of q, k and the decays, in the order of Batch::Part.
  float gradients[3][kBatchTokens][Batch::kRows];
  float grad_betas[kBatchTokens];
};

template <int kPatches>
class Worker {
  using Batch = TokenBatch<kPatches>;
  using Slice = StateSlice<kPatches>;
  static constexpr int kSliceFours = Slice::kRows * kTokenThreads;

 public:
  ATTENTILE_DEVICE Worker(const Parameters& parameters, Shared<kPatches>& shared)
      : call_(parameters.call),
        shared_(shared),
        column_sums_(shared.column_sums),
        slices_(ceil_div(call_.value_features, kSliceColumns)),
        checkpoints_(delta::checkpoints_of(call_.sequences.tokens)),
        scratch_(parameters.scratch +
                 blockIdx.x * (int64_t{call_.group} * slices_ * checkpoints_ + kBatchTokens) *
                     kSliceFours) {}

  ATTENTILE_DEVICE void run(const delta::Sequence& sequence, int key_head) {
    sequence_ = sequence;
    key_head_ = key_head;
    batches_ = larger(ceil_div(sequence_.tokens.size(), kBatchTokens), 1);
    for (int batch = batches_ - 1; batch >= 0; --batch) {
      clear(Batch::kQuery);
      clear(Batch::kKey);
      for (int member = 0; member < call_.group; ++member) {
        clear(Batch::kDecay);
        if (threadIdx.x < kBatchTokens) shared_.grad_betas[threadIdx.x] = 0;
        const int head = key_head * call_.group + member;
        for (int slice = 0; slice < slices_; ++slice) {
          const int64_t first = kBatchTokens + (int64_t{member} * slices_ + slice) * checkpoints_;
          run_slice(batch, head, slice, scratch_ + first * kSliceFours);
        }
        __syncthreads();
        write_gate_gradients(place_of(batch, head, 0));
        __syncthreads();
      }
      write_key_gradients(place_of(batch, 0, 0));
      __syncthreads();
    }
  }

 private:
  ATTENTILE_DEVICE void clear(int part) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kBatchTokens * Batch::kRows; i += kTokenThreads) {
      shared_.gradients[part][i / Batch::kRows][i % Batch::kRows] = 0;
    }
  }

  ATTENTILE_DEVICE BatchPlace place_of(int batch, int head, int slice) const {
    const int first = sequence_.tokens.begin + batch * kBatchTokens;
    return {sequence_.item,
            key_head_,
            head,
            first,
            smaller(sequence_.tokens.end - first, kBatchTokens),
            slice * kSliceColumns};
  }

  // Each thread has memory of its own in a parked slice.
  ATTENTILE_DEVICE static void park(const Slice& slice, Four* parked) {
#pragma unroll
    for (int i = 0; i < Slice::kRows; ++i) parked[i * kTokenThreads + threadIdx.x] = slice.rows[i];
  }

  ATTENTILE_DEVICE static Slice unparked(const Four* parked) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < Slice::kRows; ++i) slice.rows[i] = parked[i * kTokenThreads + threadIdx.x];
    return slice;
  }

  // Between a parked slice and a caller's tensor.
  template <bool kLoads>
  ATTENTILE_DEVICE void move(const States& states, int head, int slice, Four* parked) const {
    const StateMatrix matrix(call_, states, sequence_.state, head, slice * kSliceColumns);
#pragma unroll 1
    for (int i = 0; i < Slice::kRows * kFour; ++i) {
      const int row = SlicePlace{}.row(i / kFour);
      const int column = SlicePlace{}.column() + i % kFour;
      const int64_t offset = row * matrix.row_stride + column * matrix.column_stride;
      const bool inside = row < matrix.rows && column < matrix.columns;
      float& value = parked[i / kFour * kTokenThreads + threadIdx.x][i % kFour];
      if (kLoads) value = inside ? matrix.data[offset] : 0;
      if (!kLoads && inside) matrix.data[offset] = value;
    }
  }

  ATTENTILE_DEVICE void run_slice(int batch, int head, int slice, Four* checkpoints) {
    Four* const carried = checkpoints + (checkpoints_ - 1) * kSliceFours;
    if (batch == batches_ - 1) {
      move<true>(call_.initial_state, head, slice, checkpoints);
      move<true>(call_.grad_final_state, head, slice, carried);
    }
    replay(batch, head, slice, checkpoints);
    const BatchPlace place = place_of(batch, head, slice);
    Slice gradient = unparked(carried);
#pragma unroll 1
    for (int token = place.count - 1; token >= 0; --token) undo_token(place, token, gradient);
    park(gradient, carried);
    if (batch == 0) move<false>(call_.grad_initial_state, head, slice, carried);
  }

  // Leaves the batch in shared memory, with each token's error and decayed state.
  ATTENTILE_DEVICE void replay(int batch, int head, int slice, Four* checkpoints) {
    const int start = batch == batches_ - 1 ? 0 : batch & (batch + 1);
    Slice state = unparked(checkpoints + __popc(start) * kSliceFours);
#pragma unroll 1
    for (int at = start; at <= batch; ++at) {
      if (at > start && (at ^ batch) < (at & -at))
        park(state, checkpoints + __popc(at) * kSliceFours);
      const BatchPlace place = place_of(at, head, slice);
      __syncthreads();
      shared_.batch.read(call_, place);
      __syncthreads();
#pragma unroll 1
      for (int token = 0; token < place.count; ++token) {
        const Four error = shared_.batch.find_error(call_, token, state, column_sums_);
        if (at == batch) {
          park(state, scratch_ + token * kSliceFours);
          if (threadIdx.x < kRowThreads) shared_.errors[token][threadIdx.x] = error;
        }
        shared_.batch.correct(token, error, state);
      }
    }
    __syncthreads();
  }

  ATTENTILE_DEVICE void undo_token(const BatchPlace& place, int token, Slice& gradient) {
    const Batch& batch = shared_.batch;
    const int column = place.first_column + SlicePlace{}.column();
    const int columns = call_.value_features - column;
    const auto offset_in = [&](const Numbers& tensor, int i) {
      return tensor.offset(place.item, place.head, place.first_token + token, column + i);
    };
    Four grad_out{};
#pragma unroll
    for (int i = 0; i < kFour; ++i) {
      if (i < columns) grad_out[i] = read_number(call_.grad_out, offset_in(call_.grad_out, i));
    }

    Four grad_update{};
    gradient.for_each_row(
        [&](Four& row, int, float query, float key) {
#pragma unroll
          for (int i = 0; i < kFour; ++i) {
            row[i] += times(query * call_.scale, grad_out[i]);
            grad_update[i] += times(key, row[i]);
          }
        },
        batch.parts[Batch::kQuery][token], batch.parts[Batch::kKey][token]);
    grad_update = column_sums_(grad_update, gradient.place);

    const float beta = batch.betas[token];
    const Four error = shared_.errors[token][threadIdx.x % kRowThreads];
    Four grad_error;
    float grad_beta = 0;
#pragma unroll
    for (int i = 0; i < kFour; ++i) {
      grad_error[i] = times(beta, grad_update[i]);
      grad_beta += times(error[i], grad_update[i]);
      if (threadIdx.x < kRowThreads && i < columns && call_.grad_v.present()) {
        write_number(call_.grad_v, offset_in(call_.grad_v, i), grad_error[i]);
      }
    }
    grad_beta = warp_total(grad_beta, kRowThreads);
    if (threadIdx.x == 0) shared_.grad_betas[token] += grad_beta;
    if (!call_.corrects) grad_error = {};

    gradient.for_each_row(
        [&](Four& row, int index, float key, float decay) {
          const Four state = scratch_[token * kSliceFours + index * kTokenThreads + threadIdx.x];
          float sums[3] = {};
#pragma unroll
          for (int i = 0; i < kFour; ++i) {
            const float update = beta * error[i];
            sums[Batch::kQuery] += times(fmaf(key, update, state[i]), call_.scale * grad_out[i]);
            sums[Batch::kKey] += times(update, row[i]) - times(state[i], grad_error[i]);
            row[i] -= times(key, grad_error[i]);
            sums[Batch::kDecay] += decay < 0 ? 0 : times(state[i], row[i]);
            row[i] = decay < 0 ? 0 : times(decay, row[i]);
          }
          add_row_sums(token, SlicePlace{}.row(index), sums);
        },
        batch.parts[Batch::kKey][token], batch.parts[Batch::kDecay][token]);
  }

  ATTENTILE_DEVICE void add_row_sums(int token, int row, const float (&sums)[3]) {
    const int part = threadIdx.x % kRowThreads;
    float own = 0;
#pragma unroll
    for (int each = 0; each < 3; ++each) {
      const float total = warp_total(sums[each], kRowThreads);
      if (each == part) own = total;
    }
    if (part < 3) shared_.gradients[part][token][row] += own;
  }

  ATTENTILE_DEVICE void write(const Numbers& tensor, const BatchPlace& place, int head, int token,
                              int column, float value) const {
    if (!tensor.present()) return;
    write_number(tensor, tensor.offset(place.item, head, place.first_token + token, column), value);
  }

  ATTENTILE_DEVICE void write_gate_gradients(const BatchPlace& place) const {
#pragma unroll 1
    for (int token = warp_index(); token < place.count; token += kGroupWarps) {
      float total = 0;
#pragma unroll 1
      for (int row = lane_index(); row < call_.key_features; row += kWarpThreads) {
        const float value = shared_.gradients[Batch::kDecay][token][row];
        write(call_.grad_feature_log_decay, place, place.head, token, row, value);
        total += value;
      }
      total = warp_total(total);
      if (lane_index() != 0) continue;
      write(call_.grad_log_decay, place, place.head, token, 0, total);
      write(call_.grad_beta, place, place.head, token, 0, shared_.grad_betas[token]);
    }
  }

  // If a key head's gradient has parts, the first gets the whole sum.
  ATTENTILE_DEVICE void write_key_gradients(const BatchPlace& place) const {
#pragma unroll 1
    for (int task = warp_index(); task < 2 * place.count; task += kGroupWarps) {
      const int part = task % 2;
      const int token = task / 2;
      const float* const gradient = shared_.gradients[part][token];
      const float* const unit = shared_.batch.parts[part][token];
      float along = 0;
#pragma unroll 1
      for (int row = lane_index(); row < call_.key_features; row += kWarpThreads) {
        along += times(unit[row], gradient[row]);
      }
      along = warp_total(along);
#pragma unroll 1
      for (int row = lane_index(); row < call_.key_features; row += kWarpThreads) {
        float value = gradient[row];
        if (call_.l2_norm) {
          value = times(shared_.batch.norms[part][token], value - times(unit[row], along));
        }
#pragma unroll 1
        for (int each = 0; each < call_.key_parts; ++each) {
          write(part == Batch::kQuery ? call_.grad_q : call_.grad_k, place,
                key_head_ * call_.key_parts + each, token, row, each == 0 ? value : 0);
        }
      }
    }
  }

  const Call& call_;
  Shared<kPatches>& shared_;
  ColumnSums column_sums_;
  int slices_;
  int checkpoints_;
  Four* scratch_;  // the states of a batch's tokens, and then each slice's checkpoints
  delta::Sequence sequence_;
  int key_head_ = 0;
  int batches_ = 0;
};

ATTENTILE_DEVICE bool is_wanted(const Call& call, int sequence, int key_head) {
  if (call.flags == nullptr) return true;
  bool wanted = call.first_chunk(sequence + 1) == call.first_chunk(sequence);
  const int* const flags = call.flags + sequence * call.value_heads + key_head * call.group;
#pragma unroll 1
  for (int member = 0; member < call.group; ++member) wanted |= flags[member] != 0;
  return wanted;
}

template <int kPatches>
__global__ void __launch_bounds__(kTokenThreads, 1)
    token_backward_kernel(const __grid_constant__ Parameters parameters) {
  const Call& call = parameters.call;
  const int good = good_sequences(call);
  const int tasks = call.sequences.count * call.key_heads;
  for (int first = blockIdx.x; first < tasks; first += kWarpThreads * gridDim.x) {
    const int own = first + lane_index() * gridDim.x;
    const bool wanted = own < tasks && is_wanted(call, own / call.key_heads, own % call.key_heads);
    for_each_lane_with(wanted, [&](int lane) {
      const int task = first + lane * gridDim.x;
      const int sequence = task / call.key_heads;
      const int key_head = task % call.key_heads;
      if (sequence < good) {
        const delta::Sequence found = call.sequences.at(sequence);
        if (!has_diverged(call, found, key_head)) {
          auto& shared = dynamic_shared_memory<Shared<kPatches>>();
          return Worker<kPatches>(parameters, shared).run(found, key_head);
        }
        fill_gradients(call, found.item, {key_head, key_head + 1}, found.tokens, kNaN);
      }
#pragma unroll 1
      for (int member = 0; member < call.group; ++member) {
        spoil_state(call, call.grad_initial_state, sequence, key_head * call.group + member,
                    {0, call.value_features});
      }
    });
  }
  fill_outside(call, good, [&](Range<int> tokens, float value, int block, int blocks) {
    fill_gradients(call, 0, {0, call.key_heads}, tokens, value, block, blocks);
  });
}

}  // namespace

void launch_token_backward(const Call& call, const TokenPlan& plan, std::byte* workspace,
                           void* stream) {
  with_flag(delta::patches_of(call.key_features, true) == 4, [&]<bool kWide>() {
    constexpr int kPatches = kWide ? 4 : 2;
    launch_kernel<token_backward_kernel<kPatches>, sizeof(Shared<kPatches>)>(
        plan.blocks, kTokenThreads, stream,
        Parameters{call, reinterpret_cast<Four*>(workspace + plan.scratch_offset)});
  });
}

}  // namespace attentile::cuda::delta_kernels
