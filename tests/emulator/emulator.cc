// Runs CUDA kernels on the host, one block at a time, with a fiber for each thread.
//
// The kernels are compiled with -fsanitize=thread but linked with the hooks below in place of the
// sanitizer's, so every load and store is checked for bounds, alignment and races. Shared memory
// is also checked for reads of what nothing wrote.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "tests/emulator/emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda_runtime.h"

constexpr size_t kSharedBytes = 227 << 10;  // an H100's, and no GPU gives a block more
uint4 jaxgather_shared[kSharedBytes / sizeof(uint4)];
dim3 threadIdx, blockIdx, blockDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 32 << 10, kWarp = 32, kMostThreads = 1024;

enum class State { kReady, kAtBlockBarrier, kAtWarpBarrier, kDone };

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  State state;
};

// The last write or read of a byte. Two touches are ordered if a barrier lies between them.
struct Touch {
  uint32_t block = 0, block_barriers = 0,
           warp_barriers = 0;  // blocks count from 1, over all launches
  uint32_t thread = 0;
};

struct Region {
  const char* begin;
  size_t bytes;
  bool writable;
  std::vector<Touch> writes, reads;
};

struct Machine {
  std::vector<Fiber> fibers{kMostThreads};
  jmp_buf scheduler;
  void (*thread)(const void* kernel, const void* params) = nullptr;
  const void* kernel = nullptr;
  bool in_kernel = false;
  const char *params = nullptr, *params_end = nullptr;

  std::vector<Region> global;
  Region shared{reinterpret_cast<const char*>(jaxgather_shared), 0, true,
                std::vector<Touch>(kSharedBytes), std::vector<Touch>(kSharedBytes)};
  std::map<const void*, size_t> shared_allowed;
  uint32_t block = 0, first_block = 0, block_barriers = 0;
  uint32_t warp_barriers[kMostThreads / kWarp] = {};
  uint64_t lanes[kMostThreads / kWarp][2][kWarp] = {};
  std::string fault;
  Traffic* traffic = nullptr;
  int block_shared_bytes = kSharedBytes;
} machine;

__attribute__((noinline)) void yield(State state) {
  Fiber& fiber = machine.fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.context)) _longjmp(machine.scheduler, 1);
}

void fail(const char* what) {
  machine.in_kernel = false;
  machine.fault = std::string(what) + " in block " + std::to_string(blockIdx.x) + ", thread " +
                  std::to_string(threadIdx.x);
  _longjmp(machine.scheduler, 1);
}

void fiber_main() {
  while (true) {
    machine.thread(machine.kernel, machine.params);
    yield(State::kDone);
  }
}

__attribute__((noinline)) void resume(unsigned thread) {
  Fiber& fiber = machine.fibers[thread];
  threadIdx.x = thread;
  if (_setjmp(machine.scheduler)) return;
  if (fiber.stack) _longjmp(fiber.context, 1);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Runs a warp until it waits for the block or is done.
void run_warp(unsigned first) {
  const auto lanes = machine.fibers.begin() + first;
  while (true) {
    for (unsigned lane = 0; lane < kWarp && machine.fault.empty(); ++lane) {
      if (lanes[lane].state == State::kReady) resume(first + lane);
    }
    const size_t waiting = std::count_if(lanes, lanes + kWarp,
                                         [](auto& f) { return f.state == State::kAtWarpBarrier; });
    if (!waiting || !machine.fault.empty()) return;
    if (waiting < kWarp)
      return void(machine.fault = "a warp operation that some lanes never reach");
    ++machine.warp_barriers[first / kWarp];
    std::for_each(lanes, lanes + kWarp, [](Fiber& f) { f.state = State::kReady; });
  }
}

void run_block() {
  ++machine.block;
  const auto begin = machine.fibers.begin(), end = begin + blockDim.x;
  while (true) {
    std::for_each(begin, end, [](Fiber& f) { f.state = State::kReady; });
    for (unsigned first = 0; first < blockDim.x; first += kWarp) run_warp(first);
    const size_t done = std::count_if(begin, end, [](Fiber& f) { return f.state == State::kDone; });
    if (done == blockDim.x || !machine.fault.empty()) return;
    if (done) return void(machine.fault = "a barrier that some threads never reach");
    ++machine.block_barriers;
  }
}

bool races(const Touch& earlier, const Touch& now, bool is_shared) {
  if (earlier.block < (is_shared ? now.block : machine.first_block)) return false;
  if (earlier.block != now.block) return true;
  if (earlier.thread == now.thread || earlier.block_barriers != now.block_barriers) return false;
  return earlier.thread / kWarp != now.thread / kWarp || earlier.warp_barriers == now.warp_barriers;
}

bool within(const char* address, size_t bytes, const void* begin, const void* end) {
  return address >= begin && address + bytes <= end;
}

Region* region_of(const char* address, size_t bytes) {
  if (within(address, bytes, machine.shared.begin, machine.shared.begin + machine.shared.bytes))
    return &machine.shared;
  // From the last, so that a result which aliases an argument is found as the result.
  for (auto region = machine.global.rbegin(); region != machine.global.rend(); ++region) {
    if (within(address, bytes, region->begin, region->begin + region->bytes)) return &*region;
  }
  return nullptr;
}

// This library, with its constants and the machine.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;

void check(const void* pointer, size_t bytes, size_t alignment, bool writes,
           const void* instruction) {
  if (!machine.in_kernel) return;
  const char *address = static_cast<const char*>(pointer),
             *stack = machine.fibers[threadIdx.x].stack.get();
  if (within(address, bytes, stack, stack + kStackBytes)) return;
  Region* region = region_of(address, bytes);
  if (!region) {
    const bool is_own = within(address, bytes, machine.params, machine.params_end) ||
                        (within(address, bytes, &__ehdr_start, &_end) &&
                         !within(address, 0, jaxgather_shared, std::end(jaxgather_shared)));
    if (writes || !is_own) fail(writes ? "an out-of-bounds write" : "an out-of-bounds read");
    return;
  }
  if (reinterpret_cast<uintptr_t>(address) % alignment) fail("a misaligned access");
  if (machine.traffic && region != &machine.shared) {
    machine.traffic->note(machine.block, threadIdx.x, instruction, address, bytes, writes);
  }
  if (!region->writable) return writes ? fail("a write to an argument") : void();

  const bool is_shared = region == &machine.shared;
  const Touch now{machine.block, machine.block_barriers, machine.warp_barriers[threadIdx.x / kWarp],
                  threadIdx.x};
  for (size_t at = address - region->begin, end = at + bytes; at < end; ++at) {
    Touch &written = region->writes[at], &read = region->reads[at];
    if (races(written, now, is_shared) || (writes && races(read, now, is_shared))) fail("a race");
    if (is_shared && !writes && written.block != now.block)
      fail("a read of unwritten shared memory");
    (writes ? written : read) = now;
  }
}

}  // namespace

void check_access(const void* address, size_t bytes, bool writes, const void* instruction) {
  check(address, bytes, bytes, writes, instruction);
}

// A block copy stands for accesses of its type's alignment, which is a power of two up to 16.
void check_range(const void* address, size_t bytes, bool writes, const void* instruction) {
  check(address, bytes, (bytes | 16) & -(bytes | 16), writes, instruction);
}

const uint64_t* exchange(uint64_t value) {
  const unsigned warp = threadIdx.x / kWarp;
  uint64_t* lanes = machine.lanes[warp][machine.warp_barriers[warp] % 2];
  lanes[threadIdx.x % kWarp] = value;
  yield(State::kAtWarpBarrier);
  return lanes;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  machine.shared_allowed[kernel] = bytes;
  return bytes <= machine.block_shared_bytes ? cudaSuccess : cudaErrorInvalidConfiguration;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const void* params,
                   size_t params_bytes, void (*thread)(const void*, const void*)) {
  const size_t allowed = std::max<size_t>(48 << 10, machine.shared_allowed[kernel]),
               threads = config.blockDim.x;
  if (!config.gridDim.x || !threads || threads % kWarp || threads > kMostThreads ||
      config.dynamicSmemBytes > allowed || params_bytes > 4096) {
    return cudaErrorInvalidConfiguration;
  }
  blockDim = config.blockDim;
  machine.shared.bytes = config.dynamicSmemBytes;
  machine.params = static_cast<const char*>(params),
  machine.params_end = machine.params + params_bytes;
  machine.thread = thread, machine.kernel = kernel;
  machine.first_block = machine.block + 1;
  machine.in_kernel = true;
  for (blockIdx.x = 0; blockIdx.x < config.gridDim.x && machine.fault.empty(); ++blockIdx.x)
    run_block();
  machine.in_kernel = false;
  if (machine.fault.empty()) return cudaSuccess;
  for (Fiber& fiber : machine.fibers) fiber.stack.reset();
  throw std::runtime_error("emulator: " + machine.fault);
}

void set_shared_bytes(int bytes) { machine.block_shared_bytes = bytes; }

void watch(Traffic* traffic) { machine.traffic = traffic; }

void run_checked(const jaxgather::Buffers& buffers, const std::function<void()>& launches) {
  static std::mutex one_gpu;
  const std::lock_guard<std::mutex> lock(one_gpu);
  machine.fault.clear();
  machine.global.clear();
  for (const bool writable : {false, true}) {
    for (const jaxgather::Buffer& buffer : writable ? buffers.results : buffers.arguments) {
      const size_t bytes = buffer.bytes;
      const std::vector<Touch> touches(writable ? bytes : 0);
      machine.global.push_back(
          {static_cast<const char*>(buffer.data), bytes, writable, touches, touches});
    }
  }
  launches();
}

}  // namespace emulator

using emulator::State;

#define CALLER __builtin_return_address(0)

void __syncthreads() { emulator::yield(State::kAtBlockBarrier); }
void __syncwarp() { emulator::exchange(0); }

// It counts as a read, so that it races with plain writes but not with other atomics.
template <class T>
static T add_atomically(T* address, T value, const void* instruction) {
  emulator::check_access(address, sizeof(T), false, instruction);
  const T before = *address;
  *address += value;
  return before;
}

unsigned atomicAdd(unsigned* address, unsigned value) {
  return add_atomically(address, value, CALLER);
}
float atomicAdd(float* address, float value) { return add_atomically(address, value, CALLER); }
double atomicAdd(double* address, double value) { return add_atomically(address, value, CALLER); }

unsigned __match_any_sync(unsigned, int64_t value) {
  const uint64_t* values = emulator::exchange(value);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < emulator::kWarp; ++lane)
    bits |= unsigned{values[lane] == uint64_t(value)} << lane;
  return bits;
}

unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < emulator::kWarp; ++lane) bits |= votes[lane] << lane;
  return bits;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const int shared = emulator::machine.block_shared_bytes;
  *value = which == cudaDevAttrMultiProcessorCount            ? 132
           : which == cudaDevAttrMaxSharedMemoryPerBlockOptin ? shared
                                                              : shared + 1024;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, CUstream_st*) {
  const emulator::Region* region = emulator::region_of(static_cast<char*>(data), bytes);
  if (!region || !region->writable) throw std::runtime_error("emulator: an out-of-bounds memset");
  std::memset(data, value, bytes);
  return cudaSuccess;
}

#define HOOKS(bytes)                                                                      \
  void __tsan_read##bytes(void* at) { emulator::check_access(at, bytes, false, CALLER); } \
  void __tsan_write##bytes(void* at) { emulator::check_access(at, bytes, true, CALLER); } \
  void __tsan_unaligned_read##bytes(void* at) {                                           \
    emulator::check_access(at, bytes, false, CALLER);                                     \
  }                                                                                       \
  void __tsan_unaligned_write##bytes(void* at) { emulator::check_access(at, bytes, true, CALLER); }

// clang-format off
extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { emulator::check_range(at, bytes, false, CALLER); }
void __tsan_write_range(void* at, size_t bytes) { emulator::check_range(at, bytes, true, CALLER); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void**) {}
void __tsan_vptr_update(void**, void*) {}
void* __tsan_memset(void* to, int value, size_t bytes) {
  emulator::check_range(to, bytes, true, CALLER);
  return std::memset(to, value, bytes);
}
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  emulator::check_range(from, bytes, false, CALLER);
  emulator::check_range(to, bytes, true, CALLER);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
}
// clang-format on
