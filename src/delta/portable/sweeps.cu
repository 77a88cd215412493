// Carries a state through a sequence's chunks, or its gradient back through them.
//
// The columns of a state do not affect each other. Each warp holds 16 of them, and the block
// shares the records. In prepare.cu's terms:
//   forward   R = V - keys S;   O = queries S + scores beta R;   S' = decay S + writes beta R
//   backward  dU = scores^T dO + writes^T dS';   dV = beta dU;
//             dS = decay dS' + queries^T dO - keys^T dV
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/portable/held_state.cuh"
#include "delta/portable/record_ring.cuh"
#include "delta/portable/traces.cuh"

namespace attentile::cuda::delta_kernels::portable {
namespace {

struct Parameters {
  Launch launch;
  RecordParts parts[2];  // forward in time, and backward
};

using delta::kStateStepBytes;

template <typename Element>
class Sweep {
  using Plain = typename Format<Element>::Plain;
  using Fine = typename Format<Element>::Fine;
  static constexpr int kTogether = Format<Element>::kStepsTogether;
  static constexpr int kReadBytes = Format<Element>::kReadStepBytes;
  static constexpr int kWriteBytes = Format<Element>::kWriteStepBytes;
  static constexpr int kBetasBytes = delta::TileFormat::betas_bytes();

 public:
  ATTENTILE_DEVICE Sweep(const Parameters& parameters, bool reversed, int index,
                         const Sequence& sequence, int head, int slice)
      : launch_(parameters.launch),
        call_(launch_.call),
        index_(index),
        sequence_(sequence),
        head_(head),
        value_step_(slice * launch_.plan.sweep_warps + warp_index()),
        chunks_(ceil_div(sequence.length, kChunkTokens)),
        state_(call_, &dynamic_shared_memory<float4>(), launch_.plan.key_steps, head, value_step_),
        ring_(parameters.parts[reversed],
              &dynamic_shared_memory<std::byte>() + launch_.plan.key_steps * kStateStepBytes,
              launch_.plan.slots,
              launch_.record(head, sequence.first_chunk + (reversed ? chunks_ - 1 : 0)),
              reversed ? -launch_.plan.record.bytes : launch_.plan.record.bytes, chunks_,
              launch_.plan.sweep_warps % kGroupWarps * kWarpThreads) {}

  // For a warp that has no columns.
  ATTENTILE_DEVICE void only_copy(const RecordParts& parts) {
#pragma unroll 1
    for (int left = chunks_ * parts.count; left > 0; --left) ring_.next();
  }

  ATTENTILE_DEVICE void run_forward_pass() {
    state_.load(call_.initial_state, sequence_.state);
    state_.store(call_.backup, index_, watch_);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) advance<true>(chunk);
    state_.store(call_.final_state, sequence_.state, watch_);
    watch_.report(call_, index_, head_);
  }

  ATTENTILE_DEVICE void run_backward_pass(bool reversed) {
    state_.load(reversed ? call_.grad_final_state : call_.initial_state, sequence_.state);
    if (!reversed) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks_; ++chunk) advance<false>(chunk);
      return;
    }
#pragma unroll 1
    for (int chunk = chunks_ - 1; chunk >= 0; --chunk) go_back(chunk);
    state_.store(call_.grad_initial_state, sequence_.state, watch_);
    watch_.report(call_, index_, head_);
  }

 private:
  ATTENTILE_DEVICE ChunkRows<Element> rows_of(const Rows& tensor, int chunk) const {
    const int first = chunk * kChunkTokens;
    return {tensor,
            Chunk{index_, sequence_.item, sequence_.first + first, sequence_.length - first}, head_,
            call_.value_features};
  }

  // Calls visit(first step, its part of the record) for kTogether steps at a time.
  template <int kStepBytes, typename Visit>
  ATTENTILE_DEVICE void for_steps(Visit visit) {
    constexpr int kSlotSteps = kSlotBytes / kStepBytes;
    static_assert(kSlotSteps % kTogether == 0);
    SharedBytes part;
#pragma unroll 1
    for (int step = 0; step < launch_.plan.key_steps; step += kTogether) {
      part = step % kSlotSteps == 0 ? ring_.next() : part + kTogether * kStepBytes;
      visit(step, part);
    }
  }

  template <Side kSide, typename Stored>
  ATTENTILE_DEVICE void trace(std::byte* tiles, int index, const Stored& pieces) const {
    if (value_step_ >= launch_.plan.value_steps) return;
    pieces.transposed().template store_lanes<kSide>(tiles, index);
  }

  ATTENTILE_DEVICE void trace_state(std::byte* tiles, int step, const Plain& state) const {
    trace<Side::right>(tiles, step * launch_.plan.value_steps + value_step_, state);
  }

  template <bool kTransposes = false>
  ATTENTILE_DEVICE static Plain right(SharedBytes tiles, int index) {
    return Plain::template load_quarters<Side::right, kTransposes>(tiles.address, index);
  }

  ATTENTILE_DEVICE static Tile betas_of(SharedBytes betas, int tile) {
    return along_tokens(betas.floats() + tile * kTileSize);
  }

  // decay * state + change. A decay whose sign is set stands for 1 plus itself.
  ATTENTILE_DEVICE static Tile decayed(const Tile& state, SharedBytes writes, const Tile& change) {
    const Tile decays = along_features((writes + kChunkTiles * Plain::kBytes).floats());
    return tile_of([&](int i) {
      const float kept = __float_as_int(decays[i]) < 0 ? 1 : 0;
      if constexpr (!std::is_same_v<Element, BFloat16>) {
        return fmaf(state[i], kept, fmaf(state[i], decays[i], change[i]));
      } else {
        return fmaf(state[i], kept + decays[i], change[i]);
      }
    });
  }

  // It either writes the chunk's results or leaves its traces.
  template <bool kEmits>
  ATTENTILE_DEVICE void advance(int chunk) {
    const Traces<Element> traces(launch_, head_, sequence_.first_chunk + chunk);
    StoredTile<Element> values[kChunkTiles];
    const auto v_rows = rows_of(call_.v, chunk);
#pragma unroll
    for (int t = 0; t < kChunkTiles; ++t) values[t] = v_rows.load(value_step_, t);

    Tile errors[kChunkTiles] = {};
    Tile out[kChunkTiles] = {};
    for_steps<kReadBytes>([&](int step, SharedBytes part) {
#pragma unroll
      for (int s = 0; s < kTogether; ++s, part = part + kReadBytes) {
        const Plain state(state_.at(step + s));
        if constexpr (!kEmits) trace_state(traces.state, step + s, state);
#pragma unroll
        for (int t = 0; t < kChunkTiles; ++t) {
          add_product(errors[t], state, right(part, t));
          if constexpr (kEmits) {
            add_product(out[t],
                        Plain::template load_quarters<Side::left>(part.address, kChunkTiles + t),
                        state);
          }
        }
      }
    });

    const SharedBytes triangle = ring_.next();
    const SharedBytes betas = kEmits ? triangle + kTriangleTiles * Plain::kBytes : triangle;
    Plain updates[kChunkTiles];
#pragma unroll
    for (int t = 0; t < kChunkTiles; ++t) {
      errors[t] = errors[t] + values[t].pieces().transposed().sum();
    }
#pragma unroll
    for (int t = kChunkTiles - 1; t >= 0; --t) {
      const Fine update(errors[t] * betas_of(betas, t));
      updates[t] = Plain(update);
#pragma unroll
      for (int later = t; later < kChunkTiles; ++later) {
        const int index = triangle_index(later, t);
        if constexpr (kEmits) {
          add_product(out[later],
                      Plain::template load_quarters<Side::left>(triangle.address, index),
                      updates[t]);
        } else {
          add_product(
              errors[later], update,
              Fine::template load_quarters<Side::right, true>(betas.address + kBetasBytes, index));
        }
      }
    }
    const auto out_rows = rows_of(call_.out, chunk);
#pragma unroll
    for (int t = 0; t < kChunkTiles; ++t) {
      if constexpr (kEmits) {
        out_rows.store(value_step_, t, out[t], watch_);
      } else {
        trace<Side::right>(traces.errors, value_step_ * kChunkTiles + t, Fine(errors[t]));
      }
    }

    for_steps<kWriteBytes>([&](int step, SharedBytes part) {
      Tile states[kTogether];
#pragma unroll
      for (int s = 0; s < kTogether; ++s, part = part + kWriteBytes) {
        Tile change{};
#pragma unroll
        for (int t = 0; t < kChunkTiles; ++t) add_product(change, updates[t], right(part, t));
        states[s] = decayed(state_.at(step + s), part, change);
      }
#pragma unroll
      for (int s = 0; s < kTogether; ++s) state_.set(step + s, states[s]);
    });
  }

  ATTENTILE_DEVICE void go_back(int chunk) {
    const Traces<Element> traces(launch_, head_, sequence_.first_chunk + chunk);
    StoredTile<Element> given[kChunkTiles];
    const auto grad_out_rows = rows_of(call_.grad_out, chunk);
#pragma unroll
    for (int t = 0; t < kChunkTiles; ++t) given[t] = grad_out_rows.load(value_step_, t);

    Tile grad_updates[kChunkTiles] = {};
    for_steps<kWriteBytes>([&](int step, SharedBytes part) {
      Tile gradients[kTogether];
#pragma unroll
      for (int s = 0; s < kTogether; ++s, part = part + kWriteBytes) {
        const Tile gradient = state_.at(step + s);
        const Plain pieces(gradient);
        trace_state(traces.grad_state, step + s, pieces);
#pragma unroll
        for (int t = 0; t < kChunkTiles; ++t)
          add_product(grad_updates[t], pieces, right<true>(part, t));
        gradients[s] = decayed(gradient, part, {});
      }
#pragma unroll
      for (int s = 0; s < kTogether; ++s) state_.set(step + s, gradients[s]);
    });

    const SharedBytes scores = ring_.next();
    Plain grad_out[kChunkTiles];
    Plain grad_v[kChunkTiles];
    const auto grad_v_rows = rows_of(call_.grad_v, chunk);
#pragma unroll
    for (int t = kChunkTiles - 1; t >= 0; --t) {
      grad_out[t] = given[t].pieces().transposed();
#pragma unroll
      for (int later = t; later < kChunkTiles; ++later) {
        add_product(grad_updates[t], grad_out[later],
                    right<true>(scores, triangle_index(later, t)));
      }
      trace<Side::left>(traces.grad_updates, value_step_ * kChunkTiles + t, Plain(grad_updates[t]));
      grad_v[t] = Plain(grad_updates[t] * betas_of(scores + kTriangleTiles * Plain::kBytes, t));
      grad_v_rows.store(value_step_, t, grad_v[t].transposed().sum(), watch_);
    }

    for_steps<kReadBytes>([&](int step, SharedBytes part) {
      Tile gradients[kTogether];
#pragma unroll
      for (int s = 0; s < kTogether; ++s, part = part + kReadBytes) {
        Tile through_keys{};
        Tile through_queries{};
#pragma unroll
        for (int t = 0; t < kChunkTiles; ++t) {
          add_product(through_keys, grad_v[t], right<true>(part, t));
          add_product(through_queries, grad_out[t], right<true>(part, kChunkTiles + t));
        }
        gradients[s] = state_.at(step + s) + (through_keys + through_queries);
      }
#pragma unroll
      for (int s = 0; s < kTogether; ++s) state_.set(step + s, gradients[s]);
    });
  }

  const Launch& launch_;
  const Call& call_;
  int index_;
  Sequence sequence_;
  int head_;
  int value_step_;
  int chunks_;
  HeldState state_;
  RecordRing ring_;
  Watch watch_;
};

ATTENTILE_HOST_DEVICE int slices_of(const Launch& launch) {
  return ceil_div(launch.plan.value_steps, launch.plan.sweep_warps);
}

// The two sweeps of a backward pass do not depend on each other, so they share a launch.
template <typename Element, bool kBackward>
__global__ void __launch_bounds__(kGroupThreads, 2)
    sweep_kernel(const __grid_constant__ Parameters parameters) {
  const Call& call = parameters.launch.call;
  const int slices = slices_of(parameters.launch);
  const bool reversed = kBackward && blockIdx.x >= gridDim.x / 2;
  const int task = blockIdx.x - (reversed ? gridDim.x / 2 : 0);
  const int heads = parameters.launch.heads;
  const int index = task / slices / heads;
  const Sequence sequence = call.sequence(index);
  if (sequence.length == 0) return;
  Sweep<Element> sweep(parameters, reversed, index, sequence,
                       parameters.launch.first_head + task / slices % heads, task % slices);
  if (warp_index() >= parameters.launch.plan.sweep_warps) {
    sweep.only_copy(parameters.parts[reversed]);
  } else if constexpr (kBackward) {
    sweep.run_backward_pass(reversed);
  } else {
    sweep.run_forward_pass();
  }
}

RecordParts parts_of(const Launch& launch, bool reversed) {
  const delta::TileFormat format(launch.call.q.type);
  const delta::RecordLayout& record = launch.plan.record;
  RecordParts parts;
  const auto add_steps = [&](bool reads) {
    parts.add_steps(reads ? 0 : record.writes, launch.plan.key_steps,
                    reads ? format.read_step_bytes() : format.write_step_bytes());
  };
  add_steps(!reversed);
  if (launch.backward() && !reversed) {
    parts.add(record.betas, record.writes - record.betas);
  } else {
    parts.add(record.scores, record.feedback - record.scores);
  }
  add_steps(reversed);
  return parts;
}

}  // namespace

void launch_sweeps(const Launch& launch, void* stream) {
  const Call& call = launch.call;
  const Parameters parameters{launch, {parts_of(launch, false), parts_of(launch, true)}};
  const int64_t tasks = int64_t{call.sequences.count} * launch.heads * slices_of(launch);
  with_any_element(call.q.type, [&]<typename Element>() {
    const size_t bytes = launch.plan.key_steps * kStateStepBytes + launch.plan.slots * kSlotBytes;
    with_flag(launch.backward(), [&]<bool kBackward>() {
      launch_kernel<sweep_kernel<Element, kBackward>>(
          {kBackward ? 2 * tasks : tasks, kGroupThreads, bytes, delta::kPortableSharedBytes},
          stream, parameters);
    });
  });
}

}  // namespace attentile::cuda::delta_kernels::portable
