// Runs work items on the caller's threads, or on the library's own.
#pragma once

#include <cstdint>

namespace attentile::cpu {

using Task = void (*)(int64_t begin, int64_t end, void* task_data);
using ParallelFor = void (*)(int64_t count, Task task, void* task_data, void* pool);

struct Threads {
  ParallelFor parallel_for = nullptr;  // null: the library's own pool
  void* pool = nullptr;
};

// Calls task(i, i + 1, task_data) for each i in [0, count) and waits for all. The caller takes
// part, so the call finishes even if the pool is busy or no thread can be started.
void run_on_own_pool(int64_t count, Task task, void* task_data);

using ItemFunction = void (*)(const void* context, int64_t worker, int64_t item) noexcept;

// Calls `function` once for each item, lowest first, on at most min(workers, items) workers, which
// are numbered from 0. It runs in a FloatMode that keeps denormals.
void run_items(const Threads& threads, int64_t workers, int64_t items, ItemFunction function,
               const void* context);

// The same for a callable body(worker, item), which must not throw.
template <typename Body>
void for_each_item(const Threads& threads, int64_t workers, int64_t items, const Body& body) {
  const ItemFunction call = [](const void* context, int64_t worker, int64_t item) noexcept {
    (*static_cast<const Body*>(context))(worker, item);
  };
  run_items(threads, workers, items, call, &body);
}

}  // namespace attentile::cpu
