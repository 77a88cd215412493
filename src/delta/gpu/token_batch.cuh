// A few tokens of one head in shared memory, and the step that each makes a state take.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/float_vectors.cuh"
#include "delta/gpu/outside_rows.cuh"
#include "delta/gpu/state_slice.cuh"

namespace attentile::cuda::delta_kernels {

using delta::kBatchTokens;

// Stands for the decay of a reset, which unlike a factor of 0 also clears NaN.
inline constexpr float kReset = -1;

ATTENTILE_DEVICE float decayed(float value, float decay) { return decay < 0 ? 0 : value * decay; }

// The tokens of a batch, and the slice that they are read for.
struct BatchPlace {
  int item;
  int key_head;
  int head;
  int first_token;
  int count;
  int first_column;
};

template <int kPatches>
struct alignas(16) TokenBatch {
  static constexpr int kRows = kPatches * kPatchRows;
  static constexpr int kTokenLanes = kWarpThreads / 2;  // a warp converts two tokens at once
  static constexpr int kLaneRows = kRows / kTokenLanes;

  // Each warp reads one of these.
  enum Part { kQuery, kKey, kDecay, kValue };

  float parts[kGroupWarps][kBatchTokens][kRows];  // with zeros past the last feature
  float betas[kBatchTokens];
  float norms[2][kBatchTokens];  // what the L2 norm has multiplied q and k by

  // It must lie between two block barriers.
  ATTENTILE_DEVICE void read(const Call& call, const BatchPlace& place) {
    const int part = warp_uniform(fresh_thread_index() / kWarpThreads);
    const int lane = fresh_thread_index() % kWarpThreads;
    const Numbers& tensor = part == kQuery   ? call.q
                            : part == kKey   ? call.k
                            : part == kDecay ? call.feature_log_decay
                                             : call.v;
    const int first_column = part == kValue ? place.first_column : 0;
    int columns = tensor.present() ? call.key_features : 0;
    if (part == kValue) columns = smaller(call.value_features - first_column, kSliceColumns);
    const int head = part < kDecay ? place.key_head : place.head;
    copy_rows(tensor, tensor.offset(place.item, head, place.first_token, first_column), place.count,
              columns, parts[part], lane);

    const Numbers& gate = part == kDecay ? call.log_decay : call.beta;
    float own_gate = part == kValue ? 1 : 0;
    if (part >= kDecay && gate.present() && lane < place.count) {
      own_gate = read_number(gate, gate.offset(place.item, place.head, place.first_token + lane));
    }
    if (part == kValue && lane < kBatchTokens) betas[lane] = own_gate;
    wait_for_all_copies();
    __syncwarp();

    const int first = lane % kTokenLanes * kLaneRows;
#pragma unroll 1
    for (int pair = 0; pair < place.count; pair += 2) {
      const int token = pair + lane / kTokenLanes;
      float values[kLaneRows];
      convert(parts[part][token], tensor.type, first, token < place.count ? columns : 0, values);
      __syncwarp();
      if (part == kDecay) {
        exponentiate(values, __shfl_sync(kWholeWarp, own_gate, token), call.key_features - first);
      } else if (part != kValue && call.l2_norm) {
        const float norm = normalize(values);
        if (first == 0) norms[part][token] = norm;
      }
      store_vectors(parts[part][token] + first, values);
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
    Four error = four_at(parts[kValue][token] + state.place.column());
    if (!call.corrects) return error;
    predicted = column_sums(predicted, state.place);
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
  // Starts to copy each token's numbers, in their own type, to the start of its row.
  ATTENTILE_DEVICE static void copy_rows(const Numbers& tensor, int64_t offset, int count,
                                         int columns, float (*rows)[kRows], int lane) {
    const int size = tensor.type == ElementType::float32 ? 4 : 2;
    const char* source = static_cast<const char*>(tensor.data) + offset * size;
    const int64_t step = tensor.strides.row * size;
    const bool has_vectors =
        tensor.column == 1 && (reinterpret_cast<uintptr_t>(source) | step) % 16 == 0;
    const uint32_t target = shared_address(rows);
#pragma unroll 1
    for (int token = 0; token < count; ++token, source += step) {
      if (has_vectors) [[likely]] {
#pragma unroll
        for (int first = 0; first < kRows * 4; first += kWarpThreads * 16) {
          const int at = first + lane * 16;
          if (at >= columns * size) continue;
          copy_prefix(target + token * kRows * 4 + at, source + at,
                      smaller(columns * size - at, 16));
        }
        continue;
      }
#pragma unroll 1
      for (int column = lane; column < columns; column += kWarpThreads) {
        const void* const number = source + column * tensor.column * size;
        if (size == 4) rows[token][column] = *static_cast<const float*>(number);
        if (size == 2) {
          reinterpret_cast<uint16_t*>(rows[token])[column] = *static_cast<const uint16_t*>(number);
        }
      }
    }
  }

  ATTENTILE_DEVICE static void convert(const float* row, ElementType type, int first, int columns,
                                       float (&values)[kLaneRows]) {
    with_number_type(type, [&]<typename Element>() {
      struct alignas(smaller<int>(kLaneRows * sizeof(Element), 16)) Run {
        Element elements[kLaneRows];
      };
      const Run run = *reinterpret_cast<const Run*>(reinterpret_cast<const Element*>(row) + first);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) values[i] = static_cast<float>(run.elements[i]);
    });
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) values[i] = first + i < columns ? values[i] : 0;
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
      logs[i] = i >= rows_left ? kReset : valid ? decay : kNaN;
    }
  }

  // Returns the factor that it has applied.
  ATTENTILE_DEVICE static float normalize(float (&values)[kLaneRows]) {
    const auto sum_of_squares = [&] {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) sum = fmaf(values[i], values[i], sum);
      return warp_total(sum, kTokenLanes);
    };
    const auto multiply = [&](float factor) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) values[i] *= factor;
      return factor;
    };
    float squares = sum_of_squares();
    float shrunk = 1;
    if (__any_sync(kWholeWarp, squares == kInfinity)) [[unlikely]] {
      shrunk = multiply(squares == kInfinity ? 0x1p-70F : 1);
      squares = sum_of_squares();
    }
    if (shrunk == 1) squares += static_cast<float>(DeltaProblem::kNormEpsilon);
    return shrunk * multiply(1 / sqrtf(squares));
  }
};

}  // namespace attentile::cuda::delta_kernels
