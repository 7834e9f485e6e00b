// jaxgather._cpu: the CPU handlers.
#include <atomic>

#include "ffi/module.h"
#include "kernels/cpu/backend.h"

namespace jaxgather {
namespace {

std::atomic<int> forced_threads{0};

struct Cpu {
  template <size_t kIndex>
  static ffi::Error run(ffi::ThreadPool threads, ffi::RemainingArgs args,
                        ffi::RemainingRets results, PlanWords words) {
    return handle(kTargets[kIndex], args, results, words, [&](const Call& call, const auto&) {
      const int forced = forced_threads.load(std::memory_order_relaxed);
      const cpu::Pool pool{forced ? forced : static_cast<int>(threads.num_threads()),
                           [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
      cpu::run(kTargets[kIndex].op, call, pool);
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
  // The first four targets: the CPU does not sort.
  define_module(module, handlers_of<Cpu>(std::make_index_sequence<4>()), cpu::describe);
  module.def("levels", cpu::levels);
  module.def("level", cpu::level);
  module.def("set_level", cpu::set_level);
  module.def("set_huge_pages", cpu::set_huge_pages);
  module.def("set_threads", [](int count) { forced_threads = count; });
}
