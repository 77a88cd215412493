// Lets the Python package run calls on PyTorch's threads, with no Python callback in between.
#include <cstdint>

#include "attentile/attentile.h"

// An attentile_parallel_for whose `pool` is the address of libtorch's torch_parallel_for. It serves
// the package alone, so the public header does not declare it.
extern "C" ATTENTILE_API void attentile_torch_parallel_for(int64_t count, attentile_task task,
                                                           void* task_data, void* pool) {
  using TorchParallelFor =
      int32_t (*)(int64_t begin, int64_t end, int64_t grain, attentile_task, void* task_data);
  if (reinterpret_cast<TorchParallelFor>(pool)(0, count, 1, task, task_data) == 0) return;
  // PyTorch could not run its workers. All draw on one list of work, so one finishes what is left.
  task(0, 1, task_data);
}
