// The indices and mask of an AlongAxis plan, for the kernels that hold the axis in shared memory.
#pragma once

#include "kernels/cuda/locator.cuh"

namespace jaxgather::cuda {

// A position in the picks, from some origin: along `outer`, the picks and `inner`.
struct Pick {
  uint32_t outer, pick, inner;
};

struct PickSteps {
  uint32_t outer, pick, inner;

  explicit PickSteps(AlongAxis::Steps steps)
      : outer(steps.outer), pick(steps.pick), inner(steps.inner) {}

  __device__ __forceinline__ uint64_t operator()(Pick at) const {
    return uint64_t{at.outer} * outer + uint64_t{at.pick} * pick + uint64_t{at.inner} * inner;
  }
};

struct Picker {
  const void* indices;
  const uint8_t* mask;
  Type type;
  DeviceBounds<int32_t> axis;
  PickSteps index_steps, mask_steps;

  Picker(const Call& call, const AlongAxis& along)
      : indices(call.plan.components[0].data),
        mask(call.mask),
        type(call.plan.components[0].type),
        axis(call.plan, call.plan.components[0]),
        index_steps(along.index),
        mask_steps(along.mask) {}

  // Each pick's place on the axis, kOutside or kMasked.
  template <int kCount>
  __device__ __forceinline__ void place(const Pick (&picks)[kCount],
                                        int32_t (&places)[kCount]) const {
    uint64_t at[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = index_steps(picks[i]);
    load_starts(indices, type, axis, at, places);
    axis.with_constant_rule([&](const DeviceBounds<int32_t>& ruled) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) places[i] = ruled.place(places[i]);
    });
    if (!mask) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!__ldg(mask + mask_steps(picks[i]))) places[i] = kMasked;
    }
  }
};

}  // namespace jaxgather::cuda
