// The last kernel. With each chunk's state and its gradient known, the chunks are independent. A
// block takes one chunk of one key head at a time, and goes through the value heads of its group.
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/hopper/backward/feature_decay.cuh"
#include "delta/hopper/backward/head_decay.cuh"

namespace attentile::cuda::delta_kernels::backward {
namespace {

using Roles = WarpRoles<kGradientGroups>;

// A block's items are dealt to it in turn. Each is a chunk of a key head.
ATTENTILE_DEVICE uint32_t own_items(const Round& round) {
  const unsigned items = round.call.first_chunk(round.call.sequences.count) * round.key_heads;
  return (items + gridDim.x - 1 - blockIdx.x) / gridDim.x;
}

template <typename Element, bool kFeatureDecay>
class ItemLoader {
 public:
  ATTENTILE_DEVICE ItemLoader(const Round& round, GradientShared& shared)
      : round_(round), call_(round.call), shared_(shared) {}

  ATTENTILE_DEVICE void run() {
    const uint32_t heads = own_items(round_) * call_.group;
#pragma unroll 1
    for (uint32_t n = 0; n < heads; ++n) {
      const auto [item, member] = round_.by_group.divide(n);
      const auto [index, key_head] = round_.by_key_heads.divide(item * gridDim.x + blockIdx.x);
      const Chunk chunk = call_.chunk(index);
      const int head = key_head * call_.group + member;
      copy_head(round_.value_rows(chunk, head), round_.index(index, head), n);
      if constexpr (kFeatureDecay) {
        copy_inputs(round_.key_rows(chunk, key_head), 2 * n);
        call_.feature_log_decay.type == ElementType::float32
            ? copy_logs<float>(round_.value_rows(chunk, head), 2 * n + 1)
            : copy_logs<Element>(round_.value_rows(chunk, head), 2 * n + 1);
      } else if (member == 0) {
        copy_inputs(round_.key_rows(chunk, key_head), item);
      }
    }
    wait_for_all_copies();
  }

 private:
  // A split chunk has a second slot after each, in which the output's gradient is zeros.
  ATTENTILE_DEVICE void copy_head(const RowSpan& rows, int index, uint32_t item) {
    const int split = round_.numbers(index)->sweep.split;
    if (threadIdx.x == 0) {
      const int slot = shared_.number_ring.acquire(item);
      copy_bytes(&shared_.numbers[slot], round_.numbers(index), sizeof(ChunkNumbers),
                 shared_.number_ring.expect(item, sizeof(ChunkNumbers)));
    }
#pragma unroll 1
    for (int i = 0; i < 2 * round_.layout.slices; i += 2 - split, ++slices_) {
      Slice& slice = shared_.slices[shared_.slice_ring.acquire(slices_)];
      if (threadIdx.x == 0) {
        const int bytes = round_.layout.slice_bytes;
        copy_bytes(&slice.errors, round_.record(index, i % 2) + round_.layout.slice(i / 2), bytes,
                   shared_.slice_ring.expect(slices_, bytes));
      }
      start_panel_copies<Element, kLoaderThreads>(slice.grad_out.address(), call_.grad_out,
                                                  i % 2 == 0 ? call_.value_columns : 0, rows, i / 2,
                                                  1);
      arrive_after_copies(shared_.slice_ring.ready(slices_));
    }
  }

  ATTENTILE_DEVICE void copy_inputs(const RowSpan& rows, uint32_t item) {
    const uint32_t first = shared_.inputs[shared_.input_ring.acquire(item)][0].address();
#pragma unroll 1
    for (int x = 0; x < 2; ++x) {
      start_panel_copies<Element, kLoaderThreads>(first + x * sizeof(KeyTile),
                                                  x == 0 ? call_.q : call_.k, call_.key_columns,
                                                  rows, 0, kMostKeyPanels);
    }
    arrive_after_copies(shared_.input_ring.ready(item));
  }

  template <typename Number>
  ATTENTILE_DEVICE void copy_logs(const RowSpan& rows, uint32_t item) {
    constexpr int kRowVectors = kLogColumns / Vector<Number>::kWidth;
    constexpr int kStep = kLoaderThreads / kRowVectors;
    const Rows& logs = call_.feature_log_decay;
    const int feature = group_thread() % kRowVectors * Vector<Number>::kWidth;
    const int count = feature < call_.key_features ? rows.count : 0;
    int token = group_thread() / kRowVectors;
    const Number* source = logs.row<Number>(rows.item, rows.head, rows.first + token) + feature;
    shared_.input_ring.acquire(item);
#pragma unroll 2
    for (int n = 0; n < kChunkTokens;
         n += kStep, token += kStep, source += kStep * logs.strides.row) {
      copy_vector(shared_address(shared_.logs<Number>() + log_index<Number>(token, feature)),
                  source, token < count);
    }
    arrive_after_copies(shared_.input_ring.ready(item));
  }

  const Round& round_;
  const Call& call_;
  GradientShared& shared_;
  uint32_t slices_ = 0;
};

// For the two warps that store. v's gradient is beta Z.
template <typename Element>
ATTENTILE_DEVICE void write_value_gradients(const Round& round, GradientShared& shared) {
  const Call& call = round.call;
  const uint32_t heads = own_items(round) * call.group;
  const int thread = group_thread() - kLoaderThreads;
  uint32_t slices = 0;
#pragma unroll 1
  for (uint32_t n = 0; n < heads; ++n) {
    const ChunkNumbers& numbers = shared.numbers[shared.number_ring.wait(n)];
#pragma unroll 1
    for (int i = 0; i < 2 * round.layout.slices; i += 2 - numbers.sweep.split, ++slices) {
      const RowSpan rows = round.value_rows(numbers.chunk, numbers.head);
      const int column = i / 2 * kPanelColumns + thread % 8 * 8;
      const bool writes = i % 2 == 0 && call.grad_v.present() && column < call.value_columns;
      Element* target =
          call.grad_v.row<Element>(rows.item, rows.head, rows.first + thread / 8) + column;
      const Slice& slice = shared.slices[shared.slice_ring.wait(slices)];
      bool finite = true;
#pragma unroll 2
      for (int row = thread / 8; writes && row < rows.count; row += 8) {
        RowVector<Element> vector(&slice.grad_errors, row, thread % 8);
#pragma unroll
        for (float& value : vector.values) value *= numbers.beta[row];
        finite &= vector.store(target);
        target += 8 * call.grad_v.strides.row;
      }
      if (!finite) round.raise_flag(numbers.chunk.sequence, numbers.head);
      __syncwarp();
      shared.slice_ring.release(slices);
    }
    __syncwarp();
    shared.number_ring.release(n);
  }
}

template <typename Element, typename Sums>
ATTENTILE_DEVICE void sum_value_features(const HeadWork& work, Sums& sums, uint32_t& slices) {
  GradientShared& shared = work.shared;
  const int split = warp_uniform(work.numbers.sweep.split);
#pragma unroll 1
  for (int index = 0; index < work.round.layout.slices; ++index, slices += 1 + split) {
    // A split chunk adds the second piece of either factor times the first of the other.
#pragma unroll 1
    for (int term = 0; term <= 2 * split; ++term) {
      const Slice& left = shared.slices[shared.slice_ring.wait(slices + term % 2)];
      const Slice& right = shared.slices[shared.slice_ring.slot(slices + term / 2)];
      fence_shared_writes();
      sums.start(work, left, right);
      sums.finish();
    }
    shared.slice_ring.release(slices);
    if (split != 0) shared.slice_ring.release(slices + 1);
  }
}

// The first group writes q's gradient, and the second k's. The staged gradients treat the norms as
// constants, so the L2 norm still takes away their part along the input itself.
template <typename Element, int kPanels>
ATTENTILE_DEVICE void write_key_gradients(const HeadWork& work) {
  const Call& call = work.round.call;
  const Rows& tensor = work.group == 0 ? call.grad_q : call.grad_k;
  if (!tensor.present()) return;
  const RowSpan rows = work.round.key_rows(work.numbers.chunk, work.numbers.key_head);
  const unsigned thread = group_thread();
  const int n = thread % 8;
  Element* target = tensor.row<Element>(rows.item, rows.head, rows.first + thread / 8) + 8 * n;
  bool finite = true;
#pragma unroll
  for (int step = 0; step < kChunkTokens; step += 16, target += 16 * tensor.strides.row) {
    const int row = step + thread / 8;
    RowVector<Element> gradients[kPanels];
    RowVector<Element> x[kPanels];
    float along = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      gradients[panel] = {&work.shared.scores[work.group], row, 8 * panel + n};
      x[panel] = {&work.inputs[work.group], row, 8 * panel + n};
      along = x[panel].dot(gradients[panel], along);
    }
    const float norm = work.numbers.norms[work.group][row];
    along = warp_total(along, 8) * norm * norm;
    along = call.l2_norm ? along : 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < 8; ++i) gradients[panel].values[i] -= along * x[panel].values[i];
      const bool inside = row < rows.count && panel * kPanelColumns + 8 * n < call.key_columns;
      finite &= gradients[panel].store(target + panel * kPanelColumns, inside);
    }
  }
  if (!finite) work.raise_flag();
}

template <typename Element, typename Gradients>
ATTENTILE_DEVICE void compute_items(const Round& round, GradientShared& shared, int group) {
  const uint32_t heads = warp_uniform(own_items(round) * round.call.group);
  uint32_t slices = 0;
  Gradients gradients;
#pragma unroll 1
  for (uint32_t n = 0; n < heads; ++n) {
    const uint32_t inputs = Gradients::kFeatureDecay ? 2 * n : round.by_group.divide(n).quotient;
    const HeadWork work{round, shared, shared.numbers[shared.number_ring.wait(n)],
                        shared.inputs[shared.input_ring.slot(inputs)], group};
    typename Gradients::Sums sums;
    sum_value_features<Element>(work, sums, slices);
    shared.input_ring.wait(inputs);
    if (Gradients::kFeatureDecay) shared.input_ring.wait(inputs + 1);
    meet_other_group();  // which is then done with the last head's scores and terms
    gradients.add_head(work, sums);
    const bool ends_group = work.ends_group();
    if (Gradients::kFeatureDecay) shared.input_ring.release(inputs + 1);
    if (ends_group) {
      meet_other_group();
      gradients.stage(work);
      meet_other_group();
      work.has_two_panels() ? write_key_gradients<Element, 2>(work)
                            : write_key_gradients<Element, 1>(work);
    }
    __syncwarp();
    shared.number_ring.release(n);
    if (Gradients::kFeatureDecay || ends_group) shared.input_ring.release(inputs);
  }
}

template <typename Element, typename Gradients>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    delta_gradients_kernel(const __grid_constant__ Round round) {
  auto& shared = dynamic_shared_memory<GradientShared>();
  wait_for_earlier_kernels();
  Roles::run(
      shared,
      [&](int warp) {
        warp < kLoaderWarps ? ItemLoader<Element, Gradients::kFeatureDecay>(round, shared).run()
                            : write_value_gradients<Element>(round, shared);
      },
      [&](int warp) { compute_items<Element, Gradients>(round, shared, warp / kGroupWarps); });
}

}  // namespace

void launch_gradients(const Round& round, int blocks, void* stream) {
  with_kernel<2>(round.call.q.type, round.layout.feature_decay, [&]<typename Element, int kKind>() {
    using Gradients =
        std::conditional_t<kKind == 1, FeatureDecayGradients<Element>, HeadDecayGradients<Element>>;
    launch_kernel<delta_gradients_kernel<Element, Gradients>, sizeof(GradientShared)>(
        {.blocks = blocks, .threads = Roles::kThreads, .early = true}, stream, round);
  });
}

}  // namespace attentile::cuda::delta_kernels::backward
