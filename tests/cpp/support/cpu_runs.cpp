#include "support/cpu_runs.hpp"

#include <gtest/gtest.h>

#include <cstddef>

namespace attentile::test {
namespace {

// Runs the last worker first, on one thread, so that it takes every item.
void last_worker_first(int64_t count, attentile_task task, void* task_data, void* /*pool*/) {
  for (int64_t worker = count - 1; worker >= 0; --worker) task(worker, worker + 1, task_data);
}

// In exactly the workspace that it asks for, so that a sanitizer sees any access past it.
void run_pass(attentile_context context, auto measure, auto run, const auto*... arguments) {
  ASSERT_EQ(measure(arguments..., &context, &context.workspace_bytes), ATTENTILE_OK);
  std::vector<std::byte> workspace(context.workspace_bytes, std::byte{0xff});
  context.workspace = workspace.data();
  ASSERT_EQ(run(arguments..., &context), ATTENTILE_OK) << attentile_last_error();
}

}  // namespace

void run_on(int64_t threads, const AttentionCase& call, const attentile_key_lists* lists,
            attentile_parallel_for parallel_for) {
  attentile_context context{};
  context.size = sizeof(context);
  context.threads = threads;
  context.parallel_for = parallel_for;
  call.poison_results();
  if (lists == nullptr) {
    run_pass(context, attentile_attention_workspace, attentile_attention, &call.args);
    run_pass(context, attentile_attention_backward_workspace, attentile_attention_backward,
             &call.args, &call.gradients);
  } else {
    run_pass(context, attentile_sparse_attention_workspace, attentile_sparse_attention, &call.args,
             lists);
    run_pass(context, attentile_sparse_attention_backward_workspace,
             attentile_sparse_attention_backward, &call.args, lists, &call.gradients);
  }
}

std::vector<std::vector<double>> results_of(const AttentionCase& call) {
  std::vector<std::vector<double>> results;
  for (const attentile_tensor& tensor :
       {call.args.out, call.gradients.q, call.gradients.k, call.gradients.v, call.gradients.bias}) {
    results.push_back(Array(tensor).values);
  }
  return results;
}

void expect_repeatable(const AttentionCase& call, const attentile_key_lists* lists,
                       const AttentionTruth& truth, const Sizes& thread_counts) {
  for (const int64_t threads : thread_counts) {
    SCOPED_TRACE(threads);
    run_on(threads, call, lists);
    call.expect_results(truth);
    const auto first = results_of(call);
    run_on(threads, call, lists, last_worker_first);
    EXPECT_TRUE(results_of(call) == first);
  }
}

}  // namespace attentile::test
