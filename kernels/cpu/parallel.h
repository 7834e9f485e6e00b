// A parallel loop on somebody else's thread pool.
#pragma once

#include <functional>

#include "kernels/plan.h"

namespace jaxgather::cpu {

struct Pool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

// The threads that `tasks` will be spread over, the caller's included.
inline int worker_count(const Pool& pool, int64_t tasks) {
  return static_cast<int>(greater<int64_t>(lesser<int64_t>(pool.threads, tasks), 1));
}

using TaskBody = std::function<void(int64_t task, int worker)>;

// Runs every task once. The caller works too and waits only for tasks that have begun, so a busy
// pool, or a call from one of its own threads, cannot deadlock it.
void parallel_for(const Pool& pool, int64_t tasks, const TaskBody& body);

}  // namespace jaxgather::cpu
