#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <limits>
#include <thread>
#include <vector>

#include "base/cpu/runtime/cpu_query.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {
namespace {

// Whether each item ran once, and each worker number on one thread at a time.
bool shares_out(int64_t workers, int64_t items, const Threads& threads = {}) {
  std::vector<std::atomic<int>> runs(items);
  std::vector<std::atomic<bool>> busy(std::min(workers, items));
  std::atomic<bool> clashed = false;
  for_each_item(threads, workers, items, [&](int64_t worker, int64_t item) {
    if (busy.at(worker).exchange(true)) clashed = true;
    ++runs.at(item);
    busy[worker] = false;
  });
  return !clashed && std::ranges::all_of(runs, [](const auto& count) { return count == 1; });
}

// Whether that many workers are inside their items at the same moment.
bool run_together(int64_t workers) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  std::atomic<int64_t> arrived = 0;
  std::atomic<int64_t> met = 0;
  for_each_item({}, workers, workers, [&](int64_t /*worker*/, int64_t /*item*/) {
    ++arrived;
    while (arrived < workers && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
    if (arrived == workers) ++met;
  });
  return met == workers;
}

TEST(CpuThreads, RunEachItemOnce) {
  for (const int64_t workers : {1, 2, 7}) {
    for (const int64_t items : {0, 1, 3, 1000}) EXPECT_TRUE(shares_out(workers, items));
  }
}

TEST(CpuThreads, RunAtTheSameTime) { EXPECT_TRUE(run_together(4)); }

TEST(CpuThreads, MayAllBeGivenToOneOfTheCallersThreads) {
  int64_t asked_for = 0;
  const ParallelFor serial = [](int64_t count, Task task, void* data, void* pool) {
    *static_cast<int64_t*>(pool) = count;
    task(count, count, data);  // an empty range names no worker
    task(0, count, data);
  };
  EXPECT_TRUE(shares_out(5, 100, {serial, &asked_for}));
  EXPECT_EQ(asked_for, 5);
}

TEST(CpuThreads, ServeSeveralCallersAtOnce) {
  std::atomic<int> successes = 0;
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 100; ++call) successes += shares_out(3, 20) ? 1 : 0;
    });
  }
  callers.clear();
  EXPECT_EQ(successes, 400);
}

TEST(CpuThreads, StartAfreshInAForkedChild) {
#if defined(__aarch64__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "qemu-user and ThreadSanitizer cannot start threads after such a fork";
#endif
  ASSERT_TRUE(run_together(3));
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) _exit(run_together(3) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(CpuThreads, UseTheirOwnFloatModeAndRestoreTheCallers) {
  volatile float tiny = std::numeric_limits<float>::min();
  volatile float one = 1;
  volatile float halved = 1;
  volatile float rounded = 0;
  std::fesetround(FE_UPWARD);
  for_each_item({}, 1, 1, [&](int64_t /*worker*/, int64_t /*item*/) {
    halved = tiny / 2;
    rounded = one + tiny;
  });
  const volatile float rounded_after = one + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(halved * 2, tiny);
  EXPECT_EQ(rounded, 1);
  EXPECT_GT(rounded_after, 1);
}

TEST(CpuQuery, CountsOnlyTheCoresThatTheThreadMayUse) {
  int64_t threads = 0;
  std::thread([&] {
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    if (sched_setaffinity(0, sizeof one_core, &one_core) == 0) threads = default_threads();
  }).join();
  EXPECT_EQ(threads, 1);
}

}  // namespace
}  // namespace attentile::cpu
