#include "kernels/cpu/parallel.h"

#include <atomic>
#include <cfenv>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxgather::cpu {
namespace {

// Each worker starts on a range of its own, so that no two fault in the same huge page, and then
// helps with the others.
struct alignas(64) Range {
  std::atomic<int64_t> next;
  int64_t end;
};

// Helpers that start late find no task, but still read this: they share its ownership.
struct Job {
  Job(int workers, int64_t tasks, const TaskBody& body)
      : ranges(workers), unfinished(tasks), body(&body) {
    for (int w = 0; w < workers; ++w) {
      ranges[w].next = tasks * w / workers;
      ranges[w].end = tasks * (w + 1) / workers;
    }
    std::fegetenv(&float_mode);
  }

  void work(int worker) {
    int64_t finished = 0;
    for (size_t i = 0; i < ranges.size(); ++i) {
      Range& range = ranges[(worker + i) % ranges.size()];
      for (int64_t task; (task = range.next.fetch_add(1)) < range.end; ++finished) {
        try {
          (*body)(task, worker);
        } catch (...) {
          const std::lock_guard<std::mutex> lock(error_mutex);
          error = std::current_exception();
        }
      }
    }
    unfinished -= finished;
  }

  // A sum must not depend on whether its thread flushes denormals.
  void help(int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&float_mode);
    work(worker);
    std::fesetenv(&own);
  }

  std::vector<Range> ranges;
  std::atomic<int64_t> unfinished;
  const TaskBody* body;
  std::fenv_t float_mode;
  std::mutex error_mutex;
  std::exception_ptr error;
};

}  // namespace

void parallel_for(const Pool& pool, int64_t tasks, const TaskBody& body) {
  const int workers = worker_count(pool, tasks);
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto job = std::make_shared<Job>(workers, tasks, body);
  try {
    for (int w = 1; w < workers; ++w) pool.schedule([job, w] { job->help(w); });
  } catch (const std::bad_alloc&) {
    // Helpers may be using `body` already, so carry on with fewer.
  }
  job->work(0);
  while (job->unfinished.load()) std::this_thread::yield();
  if (job->error) std::rethrow_exception(job->error);
}

}  // namespace jaxgather::cpu
