// The threads that run the kernels.
//
// A decode step makes hundreds of calls, some only microseconds long. XLA's own pool parks its
// threads between calls, so these spin for a moment instead, and sleep once the model is idle.
#pragma once

#include <cstdint>

namespace jaxinfer {

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context);

// Calls `task(i)` for each i below `count` on up to `threads` threads, the caller among them.
// A thread takes consecutive tasks, so what one task prefetches serves the next.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  run_tasks(
      count, threads, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
}

}  // namespace jaxinfer
