// The CUDA handlers as targets for the CPU platform, behind a C interface for ctypes.
#include <algorithm>
#include <cstring>

#include "ffi/handler.h"
#include "kernels/cuda/backend.h"
#include "tests/attribute_text.h"
#include "tests/emulator/emulator.h"

void launch_planted(const uint32_t* in, uint32_t* out, int fault);

namespace {

using namespace jaxgather;

struct Emulated {
  template <size_t kIndex>
  static ffi::Error run(ffi::ThreadPool, ffi::RemainingArgs args, ffi::RemainingRets results,
                        XlaAttributes attributes) {
    return handle(kTargets[kIndex], args, results, attributes,
                  [](const Decoded& decoded, const Buffers& buffers) {
                    const Call& call = decoded.call;
                    // An element that no thread writes must not pass for a zero.
                    for (const Buffer& result : buffers.results) {
                      if (!call.plan.has_base || result.data != call.table)
                        std::memset(result.data, 0x7b, result.bytes);
                    }
                    emulator::run_checked(buffers, [&] {
                      cuda::run(kTargets[kIndex].op, call, decoded.request, nullptr);
                    });
                  });
  }

  template <size_t kIndex>
  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static auto* handler = bind_with<ffi::ThreadPool>().To(run<kIndex>).release();
    return handler->Call(frame);
  }
};

const auto handlers = handlers_of<Emulated>();
thread_local std::string text;
emulator::Traffic traffic;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* target_name(size_t i) { return i < handlers.size() ? handlers[i].first : nullptr; }
XLA_FFI_Handler* target_handler(size_t i) { return handlers[i].second; }

// As JSON.
const char* candidates(const char* target, const char* attribute_text) {
  const Op op = target_named(target).op;
  const OwnedAttributes attributes = AttributeMaps(attribute_text).owned();
  const Decoded decoded = decode_plan(op, attributes.all());
  std::ostringstream json;
  const char* separator = "";
  for (const Candidate& one : cuda::candidates(op, decoded.call.plan, decoded.request.config)) {
    json << std::exchange(separator, ",") << R"({"kernel":")" << one.kernel
         << R"(","slower_than_xla":")" << one.slower_than_xla << R"(","workspace_bytes":)"
         << one.workspace_bytes << R"(,"sort_keys":)" << one.sort_keys << R"(,"sort_phases":)"
         << one.sort_phases << R"(,"config":{)";
    for (const Setting& setting : one.config) {
      json << (&setting == one.config.data() ? "\"" : ",\"") << setting.name
           << "\":" << setting.value;
    }
    json << "}}";
  }
  return (text = "[" + json.str() + "]").c_str();
}

void set_shared_bytes(int bytes) { emulator::set_shared_bytes(bytes); }

void start_watching() { emulator::watch(&(traffic = {})); }

void stop_watching(double* efficiencies) {
  emulator::watch(nullptr);
  for (const bool writes : {false, true}) efficiencies[writes] = traffic.efficiency(writes);
}

const char* run_planted(uint32_t* in, uint32_t* out, int fault) {
  try {
    emulator::run_checked({{{in, 256}}, {{out, 256}}}, [&] { launch_planted(in, out, fault); });
    return "";
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}
}
#pragma GCC visibility pop
