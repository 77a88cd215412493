#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "delta/gpu/launches.hpp"
#include "delta/gpu/linear_copies.hpp"
#include "delta/hopper/backward/launch.hpp"
#include "delta/hopper/forward/launch.hpp"
#include "delta/plan.hpp"
#include "delta/portable/launches.hpp"
#include "delta/validate.hpp"

namespace attentile {
namespace {

using namespace cuda::delta_kernels;

Rows rows_of(void* data, const Layout& layout) {
  if (!layout.present()) return {};
  return {{data, {layout.batch[0], layout.head, layout.row}, layout.column, layout.type}};
}

States states_of(void* data, const Layout& layout) {
  const Rows rows = rows_of(data, layout);
  return {{static_cast<float*>(rows.data), rows.strides, rows.column}};
}

void set_sizes(Call& call, const DeltaProblem& problem) {
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  call.items = narrow(problem.batch.count());
  call.key_heads = narrow(problem.key_heads);
  call.value_heads = narrow(problem.value_heads);
  call.group = narrow(problem.group());
  call.key_features = narrow(problem.key_features);
  call.value_features = narrow(problem.value_features);
  call.key_columns = narrow(padded_columns(problem.key_features, problem.type()));
  call.value_columns = narrow(padded_columns(problem.value_features, problem.type()));
  call.most_chunks = narrow(delta::chunk_bound(problem));
  call.scale = static_cast<float>(problem.scale);
  call.l2_norm = problem.l2_norm;
  call.corrects = problem.corrects;
}

void set_tensors(Call& call, const DeltaOperands<Layout>& layouts, const DeltaData& data) {
#define ATTENTILE_SET(name, view_of) call.name = view_of(data.name, layouts.name)
  ATTENTILE_SET(q, rows_of);
  ATTENTILE_SET(k, rows_of);
  ATTENTILE_SET(v, rows_of);
  ATTENTILE_SET(beta, rows_of);
  ATTENTILE_SET(log_decay, rows_of);
  ATTENTILE_SET(feature_log_decay, rows_of);
  ATTENTILE_SET(initial_state, states_of);
  ATTENTILE_SET(out, rows_of);
  ATTENTILE_SET(final_state, states_of);
  ATTENTILE_SET(grad_out, rows_of);
  ATTENTILE_SET(grad_final_state, states_of);
  ATTENTILE_SET(grad_q, rows_of);
  ATTENTILE_SET(grad_k, rows_of);
  ATTENTILE_SET(grad_v, rows_of);
  ATTENTILE_SET(grad_beta, rows_of);
  ATTENTILE_SET(grad_log_decay, rows_of);
  ATTENTILE_SET(grad_feature_log_decay, rows_of);
  ATTENTILE_SET(grad_initial_state, states_of);
#undef ATTENTILE_SET
}

void set_buffers(Call& call, const GpuDeltaPlan& plan, std::byte* workspace) {
  const auto integers = [&](int64_t offset) { return reinterpret_cast<int*>(workspace + offset); };
  if (const auto& table = plan.table) {
    auto* const chunks = reinterpret_cast<Chunk*>(workspace + table->chunks_offset);
    call.table = {integers(table->first_chunks_offset), plan.has_chunks() ? chunks : nullptr,
                  integers(table->good_sequences_offset), table->few_tokens};
  }
  if (plan.has_chunks()) {
    call.counters = integers(plan.flags_offset);
    call.flags = call.counters + delta::kCounters;
  }
  if (plan.backup_offset) {
    const int64_t matrix = int64_t{call.key_features} * call.value_features;
    call.backup = {{reinterpret_cast<float*>(workspace + *plan.backup_offset),
                    {call.value_heads * matrix, matrix, call.value_features},
                    1}};
  }
}

void launch_chunked(const Call& /*call*/, std::monostate /*plan*/, std::byte* /*workspace*/,
                    void* /*stream*/) {}

void launch_chunked(const Call& call, const HopperDeltaBackwardPlan& plan, std::byte* workspace,
                    void* stream) {
  launch_hopper_backward(call, plan, workspace, stream);
}

void launch_chunked(const Call& call, const PortableDeltaPlan& plan, std::byte* workspace,
                    void* stream) {
  portable::Launch launch{call, plan, workspace};
  for (; launch.first_head < call.value_heads; launch.first_head += launch.heads) {
    launch.heads = smaller(plan.round_heads, call.value_heads - launch.first_head);
    launch_preparation(launch, stream);
    launch_sweeps(launch, stream);
    if (!launch.backward()) continue;
    launch_gradients(launch, stream);
    if (call.grad_q.present() || call.grad_k.present()) launch_key_gradients(launch, stream);
  }
}

void launch_chunked(const Call& call, const HopperForwardPlan& plan, std::byte* workspace,
                    void* stream) {
  launch_hopper_forward(call, plan, workspace, stream);
}

void launch_all(const GpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
                void* stream) {
  Call call;
  call.sequences = {plan.problem, data};
  call.key_parts = plan.key_parts;
  set_sizes(call, plan.problem);
  set_tensors(call, plan.problem.layouts, data);
  set_buffers(call, plan, workspace);

  if (plan.has_chunks() || plan.table) launch_setup(call, stream);
  std::visit([&](const auto& family) { launch_chunked(call, family, workspace, stream); },
             plan.chunked);
  if (!plan.problem.backward) return launch_token_forward(call, plan.tokens, stream);
  launch_token_backward(call, plan.tokens, workspace, stream);
}

void run_without_options(const GpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
                         const cuda::Queue& queue) {
  DeltaData staged = data;
  for (const auto& copy : plan.copies) {
    if (!copy) break;
    staged.*copy->data = workspace + copy->staging.offset;
    if (copy->staging.direction != Staging::Direction::in) continue;
    cuda::copy_in(copy->staging.copy, data.*copy->data, staged.*copy->data, queue.stream);
  }
  for (int64_t index = 0; plan.tokens.blocks > 0 && index < plan.outer.count(); ++index) {
    DeltaData launched = staged;
    const auto move = [&](const char*, const Layout& layout, void*& first) {
      if (first == nullptr) return;
      first = static_cast<std::byte*>(first) +
              layout.batch_offset(plan.outer, index) * size_of(layout.type);
    };
    if (index > 0) for_each_delta_operand(move, plan.problem.layouts, launched);
    launch_all(plan, launched, workspace, queue.stream);
  }
  for (const auto& copy : plan.copies) {
    if (!copy || copy->staging.direction != Staging::Direction::out) continue;
    cuda::copy_out(copy->staging.copy, data.*copy->data, staged.*copy->data, queue.stream);
  }
}

}  // namespace

void run_delta(const GpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
               const cuda::Queue& queue) {
  if (!plan.linear) return run_without_options(plan, data, workspace, queue);
  run_without_options(plan, fill_stand_ins(*plan.linear, data, workspace, queue.stream), workspace,
                      queue);
  empty_stand_ins(*plan.linear, data, workspace, queue.stream);
}

void run(const ValidatedDelta& call, const GpuDeltaPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  run_delta(plan, call.data(), workspace, queue);
}

}  // namespace attentile
