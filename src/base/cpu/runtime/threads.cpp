#include "base/cpu/runtime/threads.hpp"

#include <algorithm>
#include <atomic>

#include "base/cpu/runtime/float_mode.hpp"

namespace attentile::cpu {
namespace {

struct ItemQueue {
  int64_t items;
  ItemFunction function;
  const void* context;
  std::atomic<int64_t> next{0};
};

// The first worker of a range empties the queue, which leaves nothing for the others in it.
void drain(int64_t begin, int64_t end, void* task_data) noexcept {
  if (begin >= end) return;
  auto& queue = *static_cast<ItemQueue*>(task_data);
  const FloatMode mode(Denormals::kept);
  for (int64_t item = queue.next++; item < queue.items; item = queue.next++) {
    queue.function(queue.context, begin, item);
  }
}

}  // namespace

void run_items(const Threads& threads, int64_t workers, int64_t items, ItemFunction function,
               const void* context) {
  ItemQueue queue{items, function, context};
  const int64_t count = std::min(workers, items);
  if (count <= 1) {
    drain(0, count, &queue);
  } else if (threads.parallel_for != nullptr) {
    threads.parallel_for(count, drain, &queue, threads.pool);
  } else {
    run_on_own_pool(count, drain, &queue);
  }
}

}  // namespace attentile::cpu
