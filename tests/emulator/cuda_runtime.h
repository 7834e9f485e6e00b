// Stands in for CUDA's header, so that the kernels and their launch logic compile unchanged for the
// host. emulator.cc runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

struct CUstream_st;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  CUstream_st* stream;
};

namespace emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const void* params,
                   size_t params_bytes, void (*thread)(const void* kernel, const void* params));
cudaError_t allow_shared(const void* kernel, int bytes);
// Waits for the warp, and returns what each of its lanes passed.
const uint64_t* exchange(uint64_t value);
// Checks one access by the running thread. The compiler inserts most of these calls.
void check_access(const void* address, size_t bytes, bool writes, const void* instruction);

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch configuration"; }
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, CUstream_st*);
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   CUstream_st*) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), &params, sizeof(params),
                          [](const void* code, const void* given) {
                            reinterpret_cast<void (*)(Params)>(const_cast<void*>(code))(
                                *static_cast<const Params*>(given));
                          });
}

void __syncthreads();
void __syncwarp();
unsigned atomicAdd(unsigned* address, unsigned value);
float atomicAdd(float* address, float value);
double atomicAdd(double* address, double value);
unsigned __match_any_sync(unsigned, int64_t value);
unsigned __ballot_sync(unsigned, bool vote);
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, emulator::exchange(bits) + lane, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask);
}

// This is one access, which the host compiler would be free to split.
template <class T>
__attribute__((no_sanitize("thread"), noinline)) T __ldg(const T* address) {
  emulator::check_access(address, sizeof(T), false, __builtin_return_address(0));
  return *address;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
