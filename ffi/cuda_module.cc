// jaxgather._cuda: the CUDA handlers. Loading it needs no driver.
#include "ffi/module.h"
// ffi/module.h includes Python.h, which must come before any standard header.
#include <cuda_runtime_api.h>

#include "kernels/cuda/backend.h"

namespace jaxgather {
namespace {

struct Cuda {
  template <size_t kIndex>
  static ffi::Error run(cuda::Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                        XlaAttributes attributes) {
    return handle(kTargets[kIndex], args, results, attributes,
                  [&](const Decoded& decoded, const Buffers&) {
                    cuda::run(kTargets[kIndex].op, decoded.call, decoded.request, stream);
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
  define_module(module, handlers_of<Cuda>(), cuda::candidates);
  module.attr("architectures") = JG_CUDA_ARCHITECTURES;
  module.attr("compiler_version") = CUDART_VERSION;
}
