// Scatter-add by atomic additions, which needs no sort and is not repeatable. Lanes of a warp that
// add to one element merge first, so a popular short row costs one atomic for each warp.
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/locator.cuh"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 4;

template <class Sum, class Offset>
struct AtomicParams {
  Sum* table;
  const Sum *dense, *weights;
  Offset elements, run;
  Divider<Offset> row_of, bag_of;
  OffsetMap<Offset> weight_map;
  Locator<Offset> locator;
};

// Sums `value` over the lanes with the same `target`, as a tree. Returns true in the one lane that
// then has the total.
template <class Int, class Sum>
__device__ __forceinline__ bool merge_in_warp(Int target, Sum& value) {
  const unsigned lane = threadIdx.x % kWarp, peers = __match_any_sync(kAllLanes, target);
  const unsigned earlier = peers & ((1u << lane) - 1);
  unsigned rank = __popc(earlier), later = peers & (~1u << lane);
  while (__any_sync(kAllLanes, later)) {
    const Sum next = __shfl_sync(kAllLanes, value, later ? __ffs(later) - 1 : lane);
    if (later) value += next;
    later &= __ballot_sync(kAllLanes, rank % 2 == 0);  // a lane of odd rank has now been added
    rank /= 2;
  }
  return !earlier;
}

template <class Sum, class Offset>
__global__ void __launch_bounds__(kThreads, sizeof(Offset) == 4 ? 4 : 2)
    atomic_kernel(const __grid_constant__ AtomicParams<Sum, Offset> p) {
  using Int = std::make_signed_t<Offset>;
  const Offset first = Offset{blockIdx.x} * (kThreads * kInFlight) + threadIdx.x;
  Offset rows[kInFlight], columns[kInFlight], at[kInFlight];
  Sum values[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    const Offset element = lesser<Offset>(first + u * kThreads, p.elements - 1);
    rows[u] = p.row_of(element);
    columns[u] = element - rows[u] * p.run;
    values[u] = __ldg(p.dense + (p.bag_of(rows[u]) * p.run + columns[u]));
  }
  if (p.weights) {
    p.locator.loops.map(p.weight_map, rows, at);
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) values[u] *= __ldg(p.weights + at[u]);
  }
  Int offsets[kInFlight];
  p.locator.locate(rows, offsets);
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    const bool lands = offsets[u] >= 0 && first + u * kThreads < p.elements;
    const Int target = lands ? offsets[u] + static_cast<Int>(columns[u]) : kOutside;
    const bool adds =
        p.run >= kWarp || merge_in_warp(target, values[u]);  // a long row fills a warp
    if (lands && adds) atomicAdd(p.table + target, values[u]);
  }
}

template <class Sum>
void launch_atomic(const Call& call, const Config& config, Stream stream) {
  const Plan& plan = call.plan;
  const int64_t elements = plan.rows * plan.run;
  with_offset_type(plan, config, elements, [&](auto offset) {
    using Offset = decltype(offset);
    const AtomicParams<Sum, Offset> params{static_cast<Sum*>(call.table),
                                           static_cast<const Sum*>(call.dense),
                                           static_cast<const Sum*>(call.weights),
                                           static_cast<Offset>(elements),
                                           static_cast<Offset>(plan.run),
                                           Divider<Offset>(plan.run),
                                           Divider<Offset>(plan.bag),
                                           OffsetMap<Offset>(plan, plan.rank, plan.weight),
                                           Locator<Offset>(call)};
    launch(atomic_kernel<Sum, Offset>, {ceil_div(elements, kThreads * kInFlight)}, stream, params);
  });
}

}  // namespace

void scatter_atomically(const Call& call, const Config& config, Stream stream) {
  const Plan& plan = call.plan;
  if (!plan.has_base)
    check(cudaMemsetAsync(call.table, 0, plan.table_size * plan.item_bytes, stream));
  if (plan.sum_type == Type::kF32) return launch_atomic<float>(call, config, stream);
  if (plan.sum_type == Type::kF64) return launch_atomic<double>(call, config, stream);
  launch_atomic<uint32_t>(call, config, stream);
}

}  // namespace jaxgather::cuda
