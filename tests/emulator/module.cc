// The CUDA handlers as targets for the CPU platform, behind a C interface for ctypes.
#include <algorithm>
#include <cstring>

#include "ffi/handler.h"
#include "kernels/cuda/backend.h"
#include "tests/emulator/emulator.h"

void launch_planted(const uint32_t* in, uint32_t* out, int fault);

namespace {

using namespace jaxgather;

struct Emulated {
  template <size_t kIndex>
  static ffi::Error run(ffi::ThreadPool, ffi::RemainingArgs args, ffi::RemainingRets results,
                        PlanWords words) {
    constexpr Op op = kTargets[kIndex].op;
    return handle(
        kTargets[kIndex], args, results, words, [](const Call& call, const auto& buffers) {
          // An element that no thread writes must not pass for a zero.
          for (size_t b = buffers.size() - result_count(op); b < buffers.size(); ++b) {
            if (!call.plan.has_base || buffers[b].data != call.table)
              std::memset(buffers[b].data, 0x7b, buffers[b].bytes);
          }
          emulator::run_checked(buffers, result_count(op), [&] { cuda::run(op, call, nullptr); });
        });
  }

  template <size_t kIndex>
  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static auto* handler = bind_with<ffi::ThreadPool>().To(run<kIndex>).release();
    return handler->Call(frame);
  }
};

const auto handlers = handlers_of<Emulated>(std::make_index_sequence<std::size(kTargets)>());
thread_local std::string text;
emulator::Traffic traffic;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* target_name(size_t i) { return i < handlers.size() ? handlers[i].first : nullptr; }
XLA_FFI_Handler* target_handler(size_t i) { return handlers[i].second; }

const char* describe(const char* target, const int64_t* words, size_t count) {
  text = cuda::describe(op_of(target), decode_plan(op_of(target), words, count));
  return text.c_str();
}

int sorted_sizes(const int64_t* words, size_t count, int64_t* sizes) {
  const auto found = cuda::sorted_sizes(decode_plan(Op::kScatterAdd, words, count));
  return found ? std::copy(found->begin(), found->end(), sizes) - sizes : -1;
}

void set_shared_bytes(int bytes) { emulator::set_shared_bytes(bytes); }

void start_watching() { emulator::watch(&(traffic = {})); }

void stop_watching(double* efficiencies) {
  emulator::watch(nullptr);
  for (const bool writes : {false, true}) efficiencies[writes] = traffic.efficiency(writes);
}

const char* run_planted(uint32_t* in, uint32_t* out, int fault) {
  try {
    emulator::run_checked({{in, 256}, {out, 256}}, 1, [&] { launch_planted(in, out, fault); });
    return "";
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}
}
#pragma GCC visibility pop
