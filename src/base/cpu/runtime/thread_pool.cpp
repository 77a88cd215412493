// The library's own threads, for callers that bring none.
#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {
namespace {

class ThreadPool {
 public:
  void run(int64_t count, Task task, void* task_data) {
    Job job{count, task, task_data};
    std::unique_lock lock(mutex_);
    grow_to(count - 1);
    open_jobs_.push_back(&job);
    for (int64_t woken = 1; woken < count; ++woken) job_opened_.notify_one();
    while (job.started < count) run_next(job, lock);
    job_finished_.wait(lock, [&] { return job.finished == count; });
  }

 private:
  struct Job {
    int64_t count;
    Task task;
    void* task_data;
    int64_t started = 0;
    int64_t finished = 0;
  };

  void grow_to(int64_t threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      return;  // the threads that exist share the work
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      run_next(*open_jobs_.front(), lock);
    }
  }

  void run_next(Job& job, std::unique_lock<std::mutex>& lock) {
    const int64_t worker = job.started++;
    if (job.started == job.count) std::erase(open_jobs_, &job);
    lock.unlock();
    job.task(worker, worker + 1, job.task_data);
    lock.lock();
    if (++job.finished == job.count) job_finished_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable job_finished_;
  std::vector<Job*> open_jobs_;  // those with workers yet to start
  int64_t threads_ = 0;
};

// Never destroyed, as its threads sleep in it until the process ends.
std::atomic<ThreadPool*> process_pool{nullptr};

// A forked child has none of the threads, and perhaps a locked mutex, so it starts a new pool.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { process_pool = nullptr; });

ThreadPool& own_pool() {
  ThreadPool* pool = process_pool;
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<ThreadPool>();
  return process_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

void run_on_own_pool(int64_t count, Task task, void* task_data) {
  if (count > 0) own_pool().run(count, task, task_data);
}

}  // namespace attentile::cpu
