// Every operation under many threads, after a fork, and with too little memory.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "call.hpp"

namespace {

// While this is not negative it counts down, and at zero all allocations fail.
std::atomic<int64_t> allocations_left = -1;

bool may_allocate() {
  int64_t left = allocations_left;
  while (left > 0 && !allocations_left.compare_exchange_weak(left, left - 1)) {
  }
  return left != 0;
}

}  // namespace

// The linker sends the program's calls of malloc and operator new here.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
void* __real_malloc(size_t bytes);
void* __real__Znwm(size_t bytes);
void* __wrap_malloc(size_t bytes) { return may_allocate() ? __real_malloc(bytes) : nullptr; }
void* __wrap__Znwm(size_t bytes) {
  return may_allocate() ? __real__Znwm(bytes) : throw std::bad_alloc();
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace attentile::fuzz {
namespace {

using Memory = std::vector<std::vector<std::byte>>;

constexpr int kSeeds = 4;
constexpr attentile_context kThreeThreads = {
    sizeof(attentile_context), {}, {}, {}, {}, {}, 3, {}, {}};

std::vector<uint8_t> bytes_of(int seed) {
  std::vector<uint8_t> bytes(seed == 0 ? 0 : 256);
  std::ranges::generate(bytes, std::minstd_rand(seed));
  return bytes;
}

// Empty if a pass fails.
Memory results_of(int64_t operation, int seed) {
  const std::vector<uint8_t> bytes = bytes_of(seed);
  const Call call(operation, Call::Kind::runnable, bytes);
  for (const EntryPoints& pass : call.passes()) {
    if (pass.run(&kThreeThreads) != ATTENTILE_OK) return {};
  }
  return call.memory();
}

class EveryOperation : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    for (int seed = 0; seed < kSeeds; ++seed) {
      expected.push_back(results_of(GetParam(), seed));
      ASSERT_FALSE(expected.back().empty()) << attentile_last_error();
    }
  }

  bool repeats(int seed) const { return results_of(GetParam(), seed) == expected[seed]; }

  std::vector<Memory> expected;
};

TEST_P(EveryOperation, ServesEightThreadsAtOnce) {
  constexpr int kCallers = 8;
  std::latch start(kCallers);
  std::vector<std::jthread> callers(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    callers[caller] = std::jthread([&, caller] {
      start.arrive_and_wait();
      for (int round = 0; round < 2; ++round) EXPECT_TRUE(repeats((caller + round) % kSeeds));
    });
  }
}

TEST_P(EveryOperation, WorksInAChildForkedDuringACall) {
#if defined(__aarch64__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "qemu-user and ThreadSanitizer cannot start threads after such a fork";
#endif
  std::latch started(1);
  const std::jthread busy([&](const std::stop_token& stop) {
    started.count_down();
    while (!stop.stop_requested()) EXPECT_TRUE(repeats(0));
  });
  started.wait();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // ends a deadlock
    _exit(repeats(0) && repeats(1) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

// Memory runs out at each allocation in turn, until the pass needs no more.
void expect_to_recover(const std::function<attentile_status()>& attempt, const char* name) {
  for (int64_t allowed = 0;; ++allowed) {
    allocations_left = allowed;
    const attentile_status status = attempt();
    allocations_left = -1;
    if (status == ATTENTILE_OK) return;
    ASSERT_EQ(status, ATTENTILE_OUT_OF_MEMORY) << name << ": " << attentile_last_error();
  }
}

TEST_P(EveryOperation, ReportsAFailedAllocationAndThenWorks) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const std::vector<uint8_t> bytes = bytes_of(seed);
    const Call call(GetParam(), Call::Kind::runnable, bytes);
    for (const EntryPoints& pass : call.passes()) {
      expect_to_recover([&] { return pass.run(&kThreeThreads); }, pass.name);
      const char* text = "";
      ASSERT_EQ(pass.explain(&kThreeThreads, &text), ATTENTILE_OK);
      const std::string whole = text;
      if (seed > 0) continue;
      expect_to_recover([&] { return pass.explain(&kThreeThreads, &text); }, pass.name);
      EXPECT_EQ(text, whole);
    }
    EXPECT_TRUE(call.memory() == expected[seed]) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Robustness, EveryOperation,
                         testing::Range<int64_t>(0, Call::operations()));

TEST(FailingAllocations, ReachTheLibrary) {
  const Call call(0, Call::Kind::runnable, {});
  allocations_left = 0;
  const attentile_status status = call.passes().front().run(nullptr);
  allocations_left = -1;
  EXPECT_EQ(status, ATTENTILE_OUT_OF_MEMORY);
}

}  // namespace
}  // namespace attentile::fuzz
