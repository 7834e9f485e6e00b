// A kernel that reverses 64 words through shared memory, with a choice of faults to prove that the
// emulator sees them.
#include "kernels/cuda/device.cuh"

namespace {

enum Fault {
  kNone,
  kReadPastEnd,
  kWritePastEnd,
  kMisaligned,
  kNoBarrier,
  kBlocksCollide,
  kSharedPastEnd,
  kNoSecondBarrier
};

struct Params {
  const uint32_t* in;
  uint32_t* out;
  int fault;
};

__global__ void reverse_kernel(const Params p) {
  uint32_t* shared = jaxgather::cuda::shared_memory<uint32_t>();
  const unsigned t = threadIdx.x;
  shared[t + (p.fault == kSharedPastEnd)] = p.in[t + (p.fault == kReadPastEnd)];
  if (p.fault == kMisaligned && t == 0)
    shared[0] = __ldg(reinterpret_cast<const uint4*>(p.in + 1)).x;
  if (p.fault != kNoBarrier) __syncthreads();
  p.out[t + (p.fault == kWritePastEnd)] = shared[63 - t];
  if (p.fault != kNoSecondBarrier) __syncthreads();
  shared[t] = 0;
}

}  // namespace

void launch_planted(const uint32_t* in, uint32_t* out, int fault) {
  jaxgather::cuda::launch(reverse_kernel, {fault == kBlocksCollide ? 2 : 1, 64, 256}, nullptr,
                          Params{in, out, fault});
}
