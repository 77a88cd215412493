// A few tokens of one head in shared memory, and the step that each makes a state take.
#pragma once

#include "delta/gpu/outside_rows.cuh"
#include "delta/gpu/state_slice.cuh"

namespace attentile::cuda::delta_kernels {

using delta::kBatchTokens;

// Stands for the decay of a reset, which unlike a factor of 0 also clears NaN.
inline constexpr float kReset = -1;

ATTENTILE_DEVICE float decayed(float value, float decay) { return decay < 0 ? 0 : value * decay; }

// read_number() in two halves, so that several loads can be on their way at once.
ATTENTILE_DEVICE uint32_t load_bits(const void* address, ElementType type, bool present) {
  uint32_t bits = 0;
  if (present && type == ElementType::float32) bits = __ldg(static_cast<const uint32_t*>(address));
  if (present && type != ElementType::float32) bits = __ldg(static_cast<const uint16_t*>(address));
  return bits;
}

ATTENTILE_DEVICE float number_of(uint32_t bits, ElementType type) {
  if (type == ElementType::float16) return unpack_pair<Float16>(bits).x;
  return __uint_as_float(type == ElementType::float32 ? bits : bits << 16);
}

// The tokens of a batch, and the slice that they are read for.
struct BatchPlace {
  int item;
  int head;
  int first_token;
  int count;
  int first_column;
};

template <int kPatches>
struct alignas(16) TokenBatch {
  static constexpr int kRows = kPatches * kPatchRows;
  static constexpr int kLaneRows = kRows / kWarpThreads;

  // Each warp reads one of these.
  enum Part { kQuery, kKey, kDecay, kValue };

  float parts[kGroupWarps][kBatchTokens][kRows];  // with zeros past the last feature
  float betas[kBatchTokens];
  float norms[2][kBatchTokens];  // what the L2 norm has multiplied q and k by

  // It must lie between two block barriers.
  ATTENTILE_DEVICE void read(const Call& call, const BatchPlace& place) {
    const int part = warp_uniform(fresh_thread_index() / kWarpThreads);
    const int lane = fresh_thread_index() % kWarpThreads;
    const Numbers& gate = part == kDecay ? call.log_decay : call.beta;
    const int64_t gate_offset = gate.offset(place.item, place.head, place.first_token + lane);
    const uint32_t gate_bits = load_bits(address_of(gate, gate_offset), gate.type,
                                         part >= kDecay && gate.present() && lane < place.count);
    const ElementType type = copy_bits(call, place, part, lane);
    const float own_gate = number_of(gate_bits, gate.type);
    if (part == kValue && lane < place.count) {
      betas[lane] = call.corrects ? own_gate : 1;
    }

#pragma unroll 1
    for (int token = 0; token < place.count; ++token) {
      float* const row = parts[part][token] + lane;
      float values[kLaneRows];
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        values[i] = number_of(__float_as_uint(row[i * kWarpThreads]), type);
      }
      if (part == kDecay) {
        exponentiate(values, __shfl_sync(kWholeWarp, own_gate, token), call.key_features - lane);
      } else if (part != kValue && call.l2_norm) {
        const float norm = normalize(values);
        if (lane == 0) norms[part][token] = norm;
      }
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) row[i * kWarpThreads] = values[i];
    }
  }

  // Decays the state, and returns the token's error: its value less what the state predicts.
  ATTENTILE_DEVICE Four find_error(const Call& call, int token, StateSlice<kPatches>& state,
                                   ColumnSums& column_sums) const {
    Four predicted{};
    state.for_each_row(
        [&](Four& row, int, float key, float decay) {
#pragma unroll
          for (int i = 0; i < kFour; ++i) {
            row[i] = decayed(row[i], decay);
            predicted[i] = fmaf(key, row[i], predicted[i]);
          }
        },
        parts[kKey][token], parts[kDecay][token]);
    Four error = four_at(parts[kValue][token] + own_column());
    if (!call.corrects) return error;
    predicted = column_sums(predicted);
#pragma unroll
    for (int i = 0; i < kFour; ++i) error[i] -= predicted[i];
    return error;
  }

  ATTENTILE_DEVICE void correct(int token, Four error, StateSlice<kPatches>& state) const {
#pragma unroll
    for (int i = 0; i < kFour; ++i) error[i] *= betas[token];
    state.for_each_row(
        [&](Four& row, int, float key) {
#pragma unroll
          for (int i = 0; i < kFour; ++i) row[i] = fmaf(key, error[i], row[i]);
        },
        parts[kKey][token]);
  }

 private:
  ATTENTILE_DEVICE static int64_t bytes_of(const Numbers& numbers, int64_t elements) {
    return elements << (numbers.type == ElementType::float32 ? 2 : 1);
  }

  ATTENTILE_DEVICE static const char* address_of(const Numbers& numbers, int64_t offset) {
    return static_cast<const char*>(numbers.data) + bytes_of(numbers, offset);
  }

  // Returns the type of the numbers, which are still as memory has them.
  ATTENTILE_DEVICE ElementType copy_bits(const Call& call, const BatchPlace& place, int part,
                                         int lane) {
    const Numbers& tensor = part == kQuery   ? call.q
                            : part == kKey   ? call.k
                            : part == kDecay ? call.feature_log_decay
                                             : call.v;
    const int head = part < kDecay ? place.head / call.group : place.head;
    const int first_column = part == kValue ? place.first_column : 0;
    int columns = tensor.present() ? call.key_features : 0;
    if (part == kValue) columns = smaller(call.value_features - first_column, kSliceColumns);

    const ElementType type = tensor.type;
    const char* row =
        address_of(tensor, tensor.offset(place.item, head, place.first_token, first_column + lane));
    const int64_t row_step = bytes_of(tensor, tensor.strides.row);
    const int64_t column_step = bytes_of(tensor, tensor.column * kWarpThreads);
#pragma unroll 2
    for (int token = 0; token < place.count; ++token, row += row_step) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int column = i * kWarpThreads + lane;
        parts[part][token][column] =
            __uint_as_float(load_bits(row + i * column_step, type, column < columns));
      }
    }
    return type;
  }

  // The rows past the last feature always reset, or they would keep a NaN that the others lose.
  ATTENTILE_DEVICE static void exponentiate(float (&logs)[kLaneRows], float head_log,
                                            int rows_left) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const bool valid = logs[i] <= 0 && head_log <= 0;
      const float decay = fminf(logs[i], head_log) == -kInfinity
                              ? kReset
                              : fast_exp2((logs[i] + head_log) * kLog2E);
      logs[i] = i * kWarpThreads >= rows_left ? kReset : valid ? decay : kNaN;
    }
  }

  // Returns the factor that it has applied.
  ATTENTILE_DEVICE static float normalize(float (&values)[kLaneRows]) {
    const auto sum_of_squares = [&] {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) sum = fmaf(values[i], values[i], sum);
      return warp_total(sum);
    };
    const auto multiply = [&](float factor) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) values[i] *= factor;
      return factor;
    };
    float squares = sum_of_squares();
    float shrunk = 1;
    if (squares == kInfinity) {
      shrunk = multiply(0x1p-70F);
      squares = sum_of_squares();
    } else {
      squares += static_cast<float>(DeltaProblem::kNormEpsilon);
    }
    return shrunk * multiply(1 / sqrtf(squares));
  }
};

}  // namespace attentile::cuda::delta_kernels
