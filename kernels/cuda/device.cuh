// Launching, and the small pieces that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels/cuda/backend.h"
#include "kernels/numbers.h"

extern __shared__ uint4 jaxgather_shared[];

namespace jaxgather::cuda {

// Threads in a block. Some kernels' launch bounds also ask for a number of resident blocks: the
// largest for which the compiler spills no register.
constexpr int kThreads = 256;
constexpr unsigned kAllLanes = 0xffffffff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int shared_bytes = 0;
  // The same for every launch of a kernel, so that concurrent calls cannot lower it for another.
  int shared_limit = 0;
};

template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, Stream stream, const Params& params) {
  static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("the plan is too large for one grid");
  if (grid.shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_limit));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, params));
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(jaxgather_shared);
}

JG_INLINE std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// Calls `f` with a value of the unsigned type that is `bytes` wide.
template <class F>
void with_unit(int bytes, F f) {
  // clang-format off
  switch (bytes) {
    case 1: return f(uint8_t{});
    case 2: return f(uint16_t{});
    case 4: return f(uint32_t{});
    default: return f(uint64_t{});
  }
  // clang-format on
}

// The bytes of `fill` that belong at byte `at` of a result.
template <class Unit>
__device__ __forceinline__ Unit fill_at(const FillValue& fill, uint32_t at) {
  if constexpr (sizeof(Unit) == 16) {
    return bit_cast<Unit>(fill);
  } else {
    return static_cast<Unit>((at & 8 ? fill.halves[1] : fill.halves[0]) >> at % 8 * 8);
  }
}

// Division by a constant as a multiplication and a shift (Granlund and Montgomery). Exact while
// the top bit of the dividend is clear.
template <class Offset>
struct Divider {
  Offset magic;
  int shift;

  Divider() = default;
  explicit Divider(int64_t divisor) : shift(0) {
    using Wide = unsigned __int128;
    while ((Wide{1} << shift) < static_cast<Wide>(divisor)) ++shift;
    magic =
        static_cast<Offset>((((Wide{1} << shift) - divisor) << 8 * sizeof(Offset)) / divisor + 1);
  }

  __device__ __forceinline__ Offset operator()(Offset n) const {
    if constexpr (sizeof(Offset) == 4) {
      return (__umulhi(n, magic) + n) >> shift;
    } else {
      return (__umul64hi(n, magic) + n) >> shift;
    }
  }
};

// `kCount` values that move in one access, or in several of 16 bytes.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

}  // namespace jaxgather::cuda
