#include <initializer_list>
#include <utility>

#include "base/failure.hpp"
#include "delta/plan.hpp"

namespace attentile {
namespace {

using delta::kCpuChunkTokens;

constexpr double kWorkOfOneThread = 2e5;  // in elements of states that are updated

// The widest vector of any instruction set, in elements.
constexpr int64_t kPadding = 16;

// Every slice converts all of q and k, so narrower ones would mostly repeat work.
constexpr int64_t kNarrowestSlice = 32;

// With fewer, the products among the tokens cost more than the chunked form saves.
constexpr int64_t kFewestChunkedFeatures = 48;

// Past this, the backward pass sweeps a sequence once more, so as to keep fewer states.
constexpr int64_t kChunkStatesBytes = 8 << 20;
constexpr int64_t kFewestSegmentChunks = 32;

// Without the correction nothing damps a state's rounding errors, and they grow with the length.
constexpr int64_t kLongestInFloat32 = 2048;

void choose_slices(CpuDeltaPlan& plan, int64_t threads) {
  const DeltaProblem& problem = plan.problem;
  // Reading and writing a state costs about as much as a few tokens.
  const double tokens =
      work_of(problem.batch.count(), problem.tokens) + work_of(problem.sequences, 3);
  const double work = tokens * work_of(plan.heads, problem.key_features + 16,
                                       problem.value_features + 16, problem.backward ? 4 : 1);
  const int64_t workers = workers_for(work, kWorkOfOneThread, threads);
  const int64_t states = larger<int64_t>(problem.sequences * plan.heads, 1);
  // Each row's denominator needs the whole of the row.
  const int64_t wanted = plan.has_sum ? 1 : larger<int64_t>(workers / states, 1);
  plan.slice_columns = smaller(round_up(ceil_div(problem.value_features, wanted), kNarrowestSlice),
                               problem.value_features);
  plan.slices = ceil_div(problem.value_features, plan.slice_columns);
  plan.workers = smaller(workers, states * plan.slices);
}

void lay_out_scratch(CpuDeltaPlan& plan) {
  const DeltaProblem& problem = plan.problem;
  delta::CpuScratch& scratch = plan.scratch;
  const int64_t element_bytes = plan.in_float64 ? 8 : 4;
  const int64_t columns = round_up(plan.slice_columns + (plan.has_sum ? 1 : 0), kPadding);
  scratch.state_rows = round_up(problem.key_features, kPadding);
  scratch.state_elements = scratch.state_rows * (columns + 1);
  // An odd number of cache lines, so that a column of a buffer does not crowd a few sets.
  scratch.key_pitch = scratch.state_rows | kPadding;
  scratch.value_pitch = columns | kPadding;

  const int64_t chunks = larger<int64_t>(ceil_div<int64_t>(problem.tokens, kCpuChunkTokens), 1);
  const int64_t fitting = kChunkStatesBytes / (scratch.state_elements * element_bytes);
  if (problem.backward)
    plan.segment_chunks = smaller(larger(fitting, kFewestSegmentChunks), chunks);

  int64_t elements = 0;
  const auto place = [&](std::initializer_list<int64_t*> buffers, int64_t size) {
    for (int64_t* buffer : buffers) *buffer = std::exchange(elements, elements + size);
  };
  const int64_t tokens = smaller<int64_t>(problem.tokens, kCpuChunkTokens);
  place({&scratch.zeros, &scratch.ones, &scratch.spare},
        larger(scratch.key_pitch, scratch.value_pitch));
  place({&scratch.q, &scratch.k, &scratch.decay, &scratch.decayed_k}, tokens * scratch.key_pitch);
  place({&scratch.values}, plan.segment_chunks * tokens * scratch.value_pitch);
  place({&scratch.out}, tokens * scratch.value_pitch);
  if (plan.chunked) place({&scratch.slab}, kCpuChunkTokens * larger(scratch.state_rows, columns));
  place({&scratch.state}, scratch.state_elements);
  if (problem.backward) {
    place({&scratch.grad_updates, &scratch.updates}, tokens * scratch.value_pitch);
    place({&scratch.grad_q, &scratch.grad_k, &scratch.grad_decay}, tokens * scratch.key_pitch);
    place({&scratch.grad_state}, 2 * scratch.state_elements);
    place({&scratch.chunk_states}, plan.segment_chunks * scratch.state_elements);
    place({&scratch.segment_states},
          ceil_div(chunks, plan.segment_chunks) * scratch.state_elements);
  }
  scratch.bytes = round_up(elements * element_bytes, kWorkspaceAlignment);
}

// Gives the tasks parts to write in place of the gradient, unless each element has one writer.
void add_parts(CpuDeltaPlan& plan, delta::GradientParts parts, int64_t slices,
               WorkspaceLayout& workspace) {
  const DeltaProblem& problem = plan.problem;
  Layout& layout = plan.problem.layouts.*parts.layout;
  if (!layout.present()) return;
  const bool listed = problem.packed() && !parts.has_tokens;
  const BatchShape batch = listed ? BatchShape{1, {problem.sequences, 1, 1, 1, 1}} : problem.batch;
  parts.kept = parts.summed = batch;
  for (int axis = 0; axis < batch.axes; ++axis) {
    (layout.batch[axis] == 0 ? parts.kept : parts.summed).sizes[axis] = 1;
  }
  parts.parts_per_head = plan.heads / parts.heads * slices;
  if (parts.parts_per_head == 1 && parts.summed.count() == 1) return;

  parts.target = std::exchange(layout, {.type = wide_type(problem.type())});
  parts.offset = workspace.reserve(
      {batch.count(), plan.heads, slices, parts.rows, parts.columns, size_of(layout.type)});
  plan.summed[plan.summed_count++] = parts;
  if (batch.count() == 0) return;
  layout.column = 1;
  layout.row = parts.columns;
  layout.head = parts.rows * parts.columns;
  int64_t stride = plan.heads * slices * layout.head;
  for (int axis = batch.axes - 1; axis >= 0; --axis) {
    layout.batch[axis] = std::exchange(stride, stride * batch.sizes[axis]);
  }
}

void plan_parts(CpuDeltaPlan& plan, WorkspaceLayout& workspace) {
  using Layouts = DeltaOperands<Layout>;
  const DeltaProblem& problem = plan.problem;
  const int64_t heads = problem.value_heads;
  const int64_t keys = problem.key_features;
  const int64_t values = problem.value_features;
  const auto add = [&](Layout Layouts::*layout, void* DeltaData::*data, int64_t its_heads,
                       int64_t columns, int64_t slices, bool has_tokens = true) {
    add_parts(plan,
              {.layout = layout,
               .data = data,
               .target = {},
               .kept = {},
               .summed = {},
               .heads = its_heads,
               .rows = has_tokens ? problem.tokens : keys,
               .columns = columns,
               .has_tokens = has_tokens},
              slices, workspace);
  };
  add(&Layouts::grad_q, &DeltaData::grad_q, problem.key_heads * problem.queries_per_state, keys,
      plan.slices);
  add(&Layouts::grad_k, &DeltaData::grad_k, problem.key_heads, keys, plan.slices);
  add(&Layouts::grad_v, &DeltaData::grad_v, heads, values, 1);
  add(&Layouts::grad_beta, &DeltaData::grad_beta, heads, 1, plan.slices);
  add(&Layouts::grad_log_decay, &DeltaData::grad_log_decay, heads, 1, plan.slices);
  add(&Layouts::grad_feature_log_decay, &DeltaData::grad_feature_log_decay, heads, keys,
      plan.slices);
  add(&Layouts::grad_initial_state, &DeltaData::grad_initial_state, heads, values, 1, false);
  add(&Layouts::grad_initial_sum, &DeltaData::grad_initial_sum, heads, 1, 1, false);
}

}  // namespace

CpuDeltaPlan plan_for(const DeltaProblem& problem, const CpuInfo& cpu) {
  const DeltaOperands<Layout>& layouts = problem.layouts;
  CpuDeltaPlan plan;
  plan.problem = problem;
  plan.instruction_set = cpu.instruction_set;
  plan.in_float64 = problem.type() == ElementType::float64 ||
                    (problem.type() == ElementType::float32 && !problem.corrects &&
                     problem.tokens > kLongestInFloat32);
  plan.chunked = problem.corrects && !layouts.feature_log_decay.present() && !plan.in_float64 &&
                 problem.tokens >= kCpuChunkTokens &&
                 smaller(problem.key_features, problem.value_features) >= kFewestChunkedFeatures;
  plan.has_sum = problem.normalize || layouts.final_sum.present() ||
                 layouts.grad_final_sum.present() || layouts.grad_initial_sum.present();
  plan.heads = problem.value_heads * larger<int64_t>(problem.queries_per_state, 1);
  choose_slices(plan, cpu.threads);
  lay_out_scratch(plan);
  WorkspaceLayout workspace;
  workspace.reserve({plan.workers, plan.scratch.bytes});
  if (problem.backward) plan_parts(plan, workspace);
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const CpuDeltaPlan& plan) {
  std::string text = concatenate(
      "kernel: ", name_of(plan.instruction_set), "\nthreads: ", plan.workers,
      "\nstep: ", plan.chunked ? "the chunked form" : "the recurrence", " in ",
      plan.in_float64 ? "float64" : "float32", ", tasks ",
      plan.problem.sequences * plan.heads * plan.slices, ", slices ", plan.slices, "\n");
  for (int index = 0; index < plan.summed_count; ++index) {
    const delta::GradientParts& parts = plan.summed[index];
    text += concatenate("step: a result goes through the workspace, parts ",
                        parts.summed.count() * parts.parts_per_head, "\n");
  }
  return text;
}

}  // namespace attentile
