// The library's own threads, for callers that bring none.
#pragma once

#include <cstdint>

#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

// Calls task(i, i + 1, task_data) for each i in [0, count) and waits for all. The caller takes
// part, so the call finishes even if the pool is busy or no thread can be started.
void run_on_own_pool(int64_t count, Task task, void* task_data);

}  // namespace attentile::cpu
