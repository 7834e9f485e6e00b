// Counts the work of the busiest thread in recorded calls, for any number of threads and on one
// core.
//
// It is linked with the kernels as they are compiled for ThreadSanitizer, in place of its runtime.
// So every memory access calls a function here, and *work* is their number. The stack does not
// count, since a real build keeps most of it in registers. The parallel loop gives each task to the
// imagined thread that is free first.
//
//   busiest CALLS THREADS...      prints a line for each call, with the work for each count
#include <algorithm>
#include <cstdio>
#include <utility>

#include "kernels/cpu/backend.h"
#include "tests/sanitized/records.h"

namespace {

int64_t work = 0;  // done so far by the thread whose turn it is, or waited for

const void* stack_top;

void count(const void* address, size_t bytes) {
  const bool is_on_stack = address >= __builtin_frame_address(0) && address < stack_top;
  if (!is_on_stack) work += (bytes + 31) / 32;  // a vector at a time
}

}  // namespace

#define JG_COUNT(name) \
  void __tsan_##name(void* at) { count(at, 1); }
#define JG_COUNT_SIZE(bytes) \
  JG_COUNT(read##bytes)      \
  JG_COUNT(write##bytes) JG_COUNT(unaligned_read##bytes) JG_COUNT(unaligned_write##bytes)
#define JG_IGNORE(name) \
  void __tsan_##name() {}
#define JG_ATOMICS(bits, Int)                                                    \
  Int __tsan_atomic##bits##_load(Int* at) { return *at; }                        \
  void __tsan_atomic##bits##_store(Int* at, Int value) { *at = value; }          \
  Int __tsan_atomic##bits##_fetch_add(Int* at, Int n) { return (*at += n) - n; } \
  Int __tsan_atomic##bits##_fetch_or(Int* at, Int n) { return std::exchange(*at, *at | n); }
#define JG_WRAP(name, Second)                                \
  void* __real_##name(void*, Second, size_t);                \
  void* __wrap_##name(void* to, Second from, size_t bytes) { \
    return count(to, bytes), __real_##name(to, from, bytes); \
  }

// clang-format off
extern "C" {
JG_COUNT_SIZE(1) JG_COUNT_SIZE(2) JG_COUNT_SIZE(4) JG_COUNT_SIZE(8) JG_COUNT_SIZE(16)
JG_IGNORE(init) JG_IGNORE(func_entry) JG_IGNORE(func_exit) JG_IGNORE(vptr_update) JG_IGNORE(vptr_read)
JG_ATOMICS(8, uint8_t) JG_ATOMICS(32, uint32_t) JG_ATOMICS(64, uint64_t)
JG_WRAP(memset, int) JG_WRAP(memcpy, const void*) JG_WRAP(memmove, const void*)
void __tsan_read_range(void* at, size_t bytes) { count(at, bytes); }
void __tsan_write_range(void* at, size_t bytes) { count(at, bytes); }
}
// clang-format on

void jaxgather::cpu::parallel_for(const Pool& pool, int64_t tasks, const TaskBody& body) {
  std::vector<int64_t> free_at(worker_count(pool, tasks), work);
  for (int64_t task = 0; task < tasks; ++task) {
    const auto worker = std::min_element(free_at.begin(), free_at.end());
    work = *worker;
    body(task, worker - free_at.begin());
    *worker = work;
  }
  work = *std::max_element(free_at.begin(), free_at.end());
}

int main(int word_count, char** words) {
  stack_top = __builtin_frame_address(0);
  using namespace jaxgather;
  std::ifstream in(words[1], std::ios::binary);
  while (in.peek() != EOF) {
    Record record = read_record(in);
    const OwnedAttributes attributes = record.attributes.owned();
    const Buffers buffers = buffers_of(record);
    const auto [call, request] = decode_call(record.op, attributes.all(), buffers);
    Bytes first;
    for (int w = 2; w < word_count; ++w) {
      work = 0;
      cpu::run(record.op, call, request, {std::atoi(words[w]), {}});
      std::printf("%ld%c", work, w + 1 < word_count ? ' ' : '\n');
      if (first.empty()) first = record.results[0];
      if (first != record.results[0]) return std::fputs("the bits differ\n", stderr), 1;
    }
  }
}
