// Runs a grid's threads in turn, and tells them when they may go on.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "base/failure.hpp"
#include "emulator/machine.hpp"
#include "fiber.hpp"
#include "shared_memory.hpp"

namespace attentile::emulator {

Position position;

namespace {

struct WorkQueue {
  std::vector<Deferred> work;
  std::vector<size_t> group_ends;
};

enum class State { ready, waiting, in_warp_step, ended };

struct Thread {
  Fiber fiber;
  State state = State::ended;
  const std::function<bool()>* may_go_on = nullptr;
  const char* waits_for = nullptr;
  unsigned mask = 0;
  WarpStep step = nullptr;
  void* operands = nullptr;
  std::array<WorkQueue, 3> queues;
};

struct NamedBarrier {
  int expected = kAllThreads;
  int arrived = 0;
  int votes = 0;
  int last_votes = 0;
  int round = 0;
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::span<Thread> threads;
  int alive = 0;
  std::array<NamedBarrier, 16> barriers;
  std::vector<Deferred> engine_work;
};

struct KernelFault {
  std::string message;
};

constexpr unsigned kMostThreads = 1024;

std::mutex machine_lock;
std::array<Thread, kMostThreads> all_threads;
Block block;
Thread* running = nullptr;
std::string thread_fault;
// Successive grids take their blocks and warps in opposite orders, since a card promises neither.
bool backwards = false;

WorkQueue& own(Queue queue) { return running->queues.at(static_cast<size_t>(queue)); }

void suspend(State state) {
  running->state = state;
  running->fiber.suspend();
}

void open_if_complete(NamedBarrier& barrier) {
  const int expected = barrier.expected == kAllThreads ? block.alive : barrier.expected;
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  barrier = {.last_votes = barrier.votes, .round = barrier.round + 1};
}

void run_thread() {
  (*block.kernel)();
  close_group(Queue::bulk_stores);
  finish_groups(Queue::bulk_stores, 0);
  --block.alive;
  open_if_complete(block.barriers[0]);
  suspend(State::ended);
}

bool run_warp_step(std::span<Thread> lanes, const Thread& leader) {
  std::array<void*, kLanes> operands{};
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    const Thread& thread = lanes[lane];
    if ((leader.mask >> lane & 1) == 0 || thread.state == State::ended) continue;
    if (thread.state != State::in_warp_step || thread.mask != leader.mask ||
        thread.step != leader.step) {
      return false;
    }
    operands[lane] = thread.operands;
  }
  leader.step(operands.data());
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    if (operands[lane] != nullptr) lanes[lane].state = State::ready;
  }
  return true;
}

// Gives each lane one turn. Returns whether any of them moved.
bool advance_warp(std::span<Thread> lanes) {
  bool moved = false;
  for (Thread& thread : lanes) {
    if (thread.state == State::waiting ? !(*thread.may_go_on)() : thread.state != State::ready) {
      continue;
    }
    position.thread.x = static_cast<unsigned>(&thread - block.threads.data());
    running = &thread;
    thread.fiber.resume();
    running = nullptr;
    if (!thread_fault.empty()) throw KernelFault{std::exchange(thread_fault, {})};
    moved = true;
  }
  for (const Thread& thread : lanes) {
    if (thread.state == State::in_warp_step) moved |= run_warp_step(lanes, thread);
  }
  return moved;
}

[[noreturn]] void report_deadlock() {
  std::string text = "a deadlock:";
  const char* previous = nullptr;
  for (size_t index = 0; index < block.threads.size(); ++index) {
    const Thread& thread = block.threads[index];
    const char* const reason = thread.state == State::ended     ? "nothing"
                               : thread.state == State::waiting ? thread.waits_for
                                                                : "the rest of the warp";
    if (reason != previous) text += concatenate(" threads from ", index, " wait for ", reason, ";");
    previous = reason;
  }
  throw KernelFault{text};
}

void run_block(unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  block = {.kernel = &kernel,
           .threads = std::span(all_threads).first(threads),
           .alive = static_cast<int>(threads),
           .barriers = {},
           .engine_work = {}};
  hand_out_shared_memory(shared_bytes);
  for (Thread& thread : block.threads) {
    thread.fiber.restart(run_thread);
    thread.state = State::ready;
    thread.queues = {};
  }
  const unsigned warps = (threads + kLanes - 1) / kLanes;
  while (block.alive > 0) {
    bool moved = false;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = (backwards ? warps - 1 - turn : turn) * kLanes;
      const auto lanes = block.threads.subspan(first, std::min<unsigned>(kLanes, threads - first));
      while (advance_warp(lanes)) moved = true;
    }
    if (moved) continue;
    if (block.engine_work.empty()) report_deadlock();
    const Deferred work = std::move(block.engine_work.front());
    block.engine_work.erase(block.engine_work.begin());
    work();
  }
  if (wrote_past_shared_memory()) throw KernelFault{"a write past the end of shared memory"};
}

}  // namespace

std::string run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
                     const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > kMostThreads ||
      shared_bytes > kMostSharedBytes) {
    return concatenate("no card launches ", blocks, " blocks of ", threads, " threads and ",
                       shared_bytes, " bytes");
  }
  const std::lock_guard lock(machine_lock);
  backwards = !backwards;
  position = {.thread = {}, .block = {}, .threads = {threads, 1, 1}, .blocks = {blocks, 1, 1}};
  try {
    for (unsigned turn = 0; turn < blocks; ++turn) {
      position.block.x = backwards ? blocks - 1 - turn : turn;
      run_block(threads, shared_bytes, kernel);
    }
  } catch (const KernelFault& kernel_fault) {
    return concatenate(kernel_fault.message, " (block ", position.block.x, ", near thread ",
                       position.thread.x, " of ", threads, ")");
  }
  return {};
}

void fault(const std::string& message) {
  if (running == nullptr) throw KernelFault{message};
  // An exception cannot leave a fiber, so the scheduler throws it.
  thread_fault = message;
  suspend(State::ended);
  std::abort();
}

void wait_until(const std::function<bool()>& ready, const char* what) {
  if (ready()) return;
  running->may_go_on = &ready;
  running->waits_for = what;
  suspend(State::waiting);
}

void run_in_warp(unsigned mask, WarpStep step, void* operands) {
  if ((mask >> position.thread.x % kLanes & 1) == 0) fault("a lane is missing from its own mask");
  running->mask = mask;
  running->step = step;
  running->operands = operands;
  suspend(State::in_warp_step);
}

int arrive_at_barrier(int id, int threads, bool waits, bool vote) {
  if (id < 0 || id >= std::ssize(block.barriers) || threads % kLanes != 0) {
    fault(concatenate("there is no barrier ", id, " for ", threads, " threads"));
  }
  NamedBarrier& barrier = block.barriers[id];
  if (barrier.arrived > 0 && barrier.expected != threads) {
    fault(concatenate("threads disagree on the size of barrier ", id));
  }
  const int round = barrier.round;
  barrier.expected = threads;
  ++barrier.arrived;
  barrier.votes += vote ? 1 : 0;
  open_if_complete(barrier);
  if (!waits) return 0;
  // The last to come stops too, so that lanes stay in step.
  const std::function<bool()> opened = [&] { return barrier.round != round; };
  running->may_go_on = &opened;
  running->waits_for = id == 0 ? "__syncthreads" : "a named barrier";
  suspend(State::waiting);
  return barrier.last_votes;
}

void enqueue(Queue queue, Deferred work) { own(queue).work.push_back(std::move(work)); }

void close_group(Queue queue) { own(queue).group_ends.push_back(own(queue).work.size()); }

void finish_groups(Queue queue, int still_running) {
  auto& [work, group_ends] = own(queue);
  const ptrdiff_t groups = std::ssize(group_ends) - still_running;
  if (groups <= 0) return;
  const size_t count = group_ends[groups - 1];
  for (size_t index = 0; index < count; ++index) work[index]();
  work.erase(work.begin(), work.begin() + static_cast<ptrdiff_t>(count));
  group_ends.erase(group_ends.begin(), group_ends.begin() + groups);
  for (size_t& end : group_ends) end -= count;
}

void give_to_copy_engine(Deferred work) { block.engine_work.push_back(std::move(work)); }

}  // namespace attentile::emulator
