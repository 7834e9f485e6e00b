// jaxgather._cuda: the CUDA handlers. Loading it needs no driver.
#include <cuda_runtime_api.h>
#include <nanobind/stl/optional.h>

#include "ffi/module.h"
#include "kernels/cuda/backend.h"

namespace jaxgather {
namespace {

struct Cuda {
  template <size_t kIndex>
  static ffi::Error run(cuda::Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                        PlanWords words) {
    return handle(kTargets[kIndex], args, results, words, [&](const Call& call, const auto&) {
      cuda::run(kTargets[kIndex].op, call, stream);
    });
  }

  // The kernels neither allocate nor synchronise, so XLA may record them in a CUDA graph.
  template <size_t kIndex>
  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static auto* handler = bind_with<ffi::PlatformStream<cuda::Stream>>()
                               .To(run<kIndex>, {ffi::Traits::kCmdBufferCompatible})
                               .release();
    return handler->Call(frame);
  }
};

}  // namespace
}  // namespace jaxgather

NB_MODULE(_cuda, module) {
  using namespace jaxgather;
  define_module(module, handlers_of<Cuda>(std::make_index_sequence<std::size(kTargets)>()),
                cuda::describe);
  module.def("sorted_sizes", [](const std::vector<int64_t>& words) {
    return cuda::sorted_sizes(decode_plan(Op::kScatterAdd, words.data(), words.size()));
  });
  module.attr("architectures") = JG_CUDA_ARCHITECTURES;
  module.attr("compiler_version") = CUDART_VERSION;
  // Zero if there is no driver. Asking makes no context, which would take memory on a GPU.
  module.def("driver_version", [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
  });
}
