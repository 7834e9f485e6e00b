// jaxgather._cpu: the CPU handlers.
#include "ffi/module.h"
// ffi/module.h includes Python.h, which must come before any standard header.
#include <atomic>

#include "ffi/indices.h"
#include "ffi/loops.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/tuning.h"

namespace jaxgather {
namespace {

// If not 0, kernels divide their work for this many threads, however many XLA's pool has.
std::atomic<int> forced_threads{0};

cpu::Pool pool_of(ffi::ThreadPool& threads) {
  const int forced = forced_threads.load(std::memory_order_relaxed);
  return {forced ? forced : static_cast<int>(threads.num_threads()),
          [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
}

struct Cpu {
  template <size_t kIndex>
  static ffi::Error run(ffi::ThreadPool threads, ffi::RemainingArgs args,
                        ffi::RemainingRets results, XlaAttributes attributes) {
    return handle(kTargets[kIndex], args, results, attributes,
                  [&](const Decoded& decoded, const Buffers&) {
                    cpu::run(kTargets[kIndex].op, decoded.call, decoded.request, pool_of(threads));
                  });
  }

  template <size_t kIndex>
  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static auto* handler = bind_with<ffi::ThreadPool>().To(run<kIndex>).release();
    return handler->Call(frame);
  }
};

}  // namespace
}  // namespace jaxgather

NB_MODULE(_cpu, module) {
  using namespace jaxgather;
  define_module(module, handlers_of<Cpu>(), cpu::candidates);
  module.attr("short_row_length") = cpu::kShortRowLength;
  module.def("loop_handlers", loop_handlers<pool_of>);
  module.def("index_handlers", index_handlers<pool_of>);
  module.def("levels", cpu::levels);
  module.def("level", cpu::level);
  module.def("set_level", cpu::set_level);
  module.def("set_huge_pages", cpu::set_huge_pages);
  module.def("set_threads", [](int count) { forced_threads = count; });
}
