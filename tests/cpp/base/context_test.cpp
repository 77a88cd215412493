// Where and how a call runs: its workspace, its threads, its kernel family and its device.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <thread>
#include <vector>

#include "support/attention_case.hpp"
#include "support/failed_with.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

class ContextTest : public testing::Test {
 protected:
  ContextTest() { context.size = sizeof(context); }

  attentile_status forward() const { return attentile_attention(&call.args, &context); }

  size_t forward_bytes() const {
    size_t bytes = 0;
    EXPECT_EQ(attentile_attention_workspace(&call.args, &context, &bytes), ATTENTILE_OK);
    return bytes;
  }

  size_t backward_bytes() const {
    size_t bytes = 0;
    EXPECT_EQ(attentile_attention_backward_workspace(&call.args, &call.gradients, &context, &bytes),
              ATTENTILE_OK);
    return bytes;
  }

  std::string explain() const {
    const char* text = "";
    EXPECT_EQ(attentile_attention_explain(&call.args, &context, &text), ATTENTILE_OK);
    return text;
  }

  // At an odd address, full of NaN, and between guards that expect_correct() checks.
  void give_workspace(size_t bytes) {
    const Sizes shape = {static_cast<int64_t>(bytes)};
    context.workspace = call.arena.allocate(ATTENTILE_BOOL, shape, Order::padded).data;
    context.workspace_bytes = bytes;
  }

  AttentionCase call{ATTENTILE_FLOAT32, {.queries = 70}};
  attentile_context context{};
};

TEST_F(ContextTest, ACallAsksItsAllocatorOnceForTheStatedWorkspace) {
  std::vector<std::vector<std::byte>> given;
  context.allocator = &given;
  context.allocate = [](size_t bytes, void* all) -> void* {
    return static_cast<decltype(given)*>(all)->emplace_back(bytes, std::byte{0xff}).data();
  };
  ASSERT_EQ(forward(), ATTENTILE_OK);
  ASSERT_EQ(attentile_attention_backward(&call.args, &call.gradients, &context), ATTENTILE_OK);
  call.expect_correct();
  ASSERT_EQ(given.size(), 2U);
  EXPECT_EQ(given[0].size(), forward_bytes());
  EXPECT_EQ(given[1].size(), backward_bytes());

  context.allocate = [](size_t, void*) -> void* { return nullptr; };
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_OUT_OF_MEMORY, "could not allocate a workspace"));
}

TEST_F(ContextTest, TheStatedWorkspaceIsEnoughAtAnyAlignment) {
  give_workspace(forward_bytes());
  ASSERT_EQ(forward(), ATTENTILE_OK);
  give_workspace(backward_bytes());
  ASSERT_EQ(attentile_attention_backward(&call.args, &call.gradients, &context), ATTENTILE_OK);
  call.expect_correct();
}

TEST_F(ContextTest, ASmallerWorkspaceIsRefused) {
  give_workspace(std::max(forward_bytes(), backward_bytes()));
  const auto before = call.arena.blocks();
  context.workspace_bytes = forward_bytes() - 1;
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_WORKSPACE_TOO_SMALL,
                          "expected at least " + std::to_string(forward_bytes())));
  context.workspace_bytes = backward_bytes() - 1;
  EXPECT_TRUE(failed_with(attentile_attention_backward(&call.args, &call.gradients, &context),
                          ATTENTILE_WORKSPACE_TOO_SMALL, std::to_string(context.workspace_bytes)));
  EXPECT_TRUE(call.arena.blocks() == before);
}

TEST_F(ContextTest, AWorkspaceThatHoldsATensorIsRefused) {
  context.workspace = call.args.q.data;
  context.workspace_bytes = forward_bytes();
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_INVALID_ARGUMENT, "the workspace (at"));
}

TEST_F(ContextTest, PlanningNeedsNoMemory) {
  const std::string text = explain();
  EXPECT_NE(text.find("workspace: " + std::to_string(forward_bytes())), std::string::npos) << text;
  for (attentile_tensor* tensor : {&call.args.q, &call.args.k, &call.args.v, &call.args.out}) {
    tensor->data = nullptr;
  }
  EXPECT_EQ(explain(), text);
}

TEST_F(ContextTest, TheCallersParallelForRunsTheWorkersInAnyOrder) {
  int64_t most_workers = 0;
  context.threads = 3;
  context.pool = &most_workers;
  context.parallel_for = [](int64_t count, attentile_task task, void* task_data, void* pool) {
    int64_t& most = *static_cast<int64_t*>(pool);
    most = std::max(most, count);
    for (int64_t worker = count; worker-- > 0;) task(worker, worker + 1, task_data);
  };
  call.run(&context);
  call.expect_correct();
  EXPECT_GT(most_workers, 1);
  EXPECT_LE(most_workers, context.threads);
}

TEST_F(ContextTest, AThreadLimitMayBeHugeButNotNegative) {
  context.threads = -1;
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_INVALID_ARGUMENT, "threads is -1"));
  context.threads = INT64_MAX;
  call.run(&context);
  call.expect_correct();
}

TEST_F(ContextTest, EachFamilyCanBeForced) {
  ASSERT_FALSE(cpu_families().empty());
  for (const std::string& family : cpu_families()) {
    const ForcedFamily forced(family);
    EXPECT_NE(explain().find("kernel: cpu " + family), std::string::npos) << explain();
  }
#if defined(__aarch64__)
  EXPECT_EQ(cpu_families().back(), "neon");
#endif
}

TEST_F(ContextTest, AGpuFamilyLeavesCpuCallsAlone) {
  const ForcedFamily forced("sm90");
  EXPECT_NE(explain().find("kernel: cpu " + cpu_families().back()), std::string::npos);
}

TEST_F(ContextTest, AnUnknownOrUnavailableFamilyIsRefused) {
  const ForcedFamily unknown("avx3");
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_INVALID_ARGUMENT, "ATTENTILE_KERNEL is \"avx3\""));
  const ForcedFamily foreign(cpu_families().back() == "neon" ? "avx2" : "neon");
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_UNSUPPORTED, "this processor cannot run"));
}

TEST_F(ContextTest, AGpuThatIsNotThereIsAnError) {
  call.args.lse = call.args.row_stats = {};
  for (attentile_tensor* tensor : {&call.args.q, &call.args.k, &call.args.v, &call.args.out}) {
    tensor->device_type = ATTENTILE_CUDA;
    tensor->device_index = 1000;
  }
#ifdef ATTENTILE_WITH_CUDA
  EXPECT_NE(forward(), ATTENTILE_OK);
#else
  EXPECT_TRUE(failed_with(forward(), ATTENTILE_UNSUPPORTED,
                          "on cuda:1000, but attentile was built without CUDA"));
#endif
}

TEST(ConcurrentCallers, GetTheirOwnResultsAndErrors) {
  const auto caller = [](int64_t number) {
    const AttentionCase call(ATTENTILE_FLOAT32, {.queries = 30 + number});
    attentile_context context{};
    context.size = sizeof(context);
    for (int round = 0; round < 5; ++round) {
      context.threads = -1 - number;
      const attentile_status status = attentile_attention(&call.args, &context);
      context.threads = 3;
      call.run(&context);
      EXPECT_TRUE(failed_with(status, ATTENTILE_INVALID_ARGUMENT,
                              "threads is " + std::to_string(-1 - number)));
    }
    call.expect_correct();
  };
  std::array<std::jthread, 4> callers;
  for (size_t number = 0; number < callers.size(); ++number) {
    callers[number] = std::jthread(caller, number);
  }
}

}  // namespace
}  // namespace attentile::test
