// Scatter-add along an axis that fits in shared memory, with no sort and no atomics. One warp owns
// each line and takes its picks 32 at a time; lanes that picked the same place add up in lane
// order.
#include "kernels/cuda/along_axis.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/packs.cuh"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 8;

template <class Updates>
struct LinesParams {
  Updates updates;
  Partner<Updates, 1> table;
  bool has_base;
  uint32_t outer, axis, inner, picks, group, pitch, strips;
  int place_bits;
  Divider<uint32_t> by_picks;
  Picker picker;
};

// The lanes whose `key` equals this lane's, among `candidates`.
__device__ __forceinline__ uint32_t peers_of(uint32_t key, int bits, uint32_t candidates) {
#pragma unroll 2
  for (int bit = 0; bit < bits; ++bit) {
    const bool set = key >> bit & 1;
    const uint32_t lanes = __ballot_sync(kAllLanes, set);
    candidates &= set ? lanes : ~lanes;
  }
  return candidates;
}

template <class Sum>
__device__ __forceinline__ void add_in_order(Sum* sums, int32_t place, Sum value, int bits) {
  const uint32_t self = 1u << threadIdx.x % kWarp;
  const uint32_t peers = peers_of(place, bits, __ballot_sync(kAllLanes, place >= 0));
  const bool leads = place >= 0 && (peers & (self - 1)) == 0;
  Sum total = leads ? sums[place] + value : Sum{0};
  for (uint32_t left = leads ? peers & ~self : 0; __any_sync(kAllLanes, left); left &= left - 1) {
    const Sum more = __shfl_sync(kAllLanes, value, left ? __ffs(left) - 1 : 0);
    if (left) total += more;
  }
  if (leads) sums[place] = total;
  __syncwarp();
}

template <class Updates>
__global__ void __launch_bounds__(kThreads)
    lines_kernel(const __grid_constant__ LinesParams<Updates> p) {
  using Sum = typename Updates::Sum;
  const uint32_t warps = blockDim.x / kWarp;
  // A block's lines are groups of `outer` along the last axis, and neighbouring columns otherwise.
  const auto origin_of = [&](uint32_t line) {
    if (p.inner == 1) return Pick{(blockIdx.x * warps + line) * p.group, 0, 0};
    return Pick{blockIdx.x / p.strips, 0, blockIdx.x % p.strips * warps + line};
  };
  const auto groups_of = [&](Pick origin) {
    return origin.outer < p.outer && origin.inner < p.inner
               ? lesser(p.group, p.outer - origin.outer)
               : 0;
  };
  // Neighbouring threads take neighbouring elements of the table.
  const auto for_each_sum = [&](auto f) {
    const uint32_t line = p.inner == 1 ? threadIdx.x / kWarp : threadIdx.x % warps;
    const Pick origin = origin_of(line);
    const int64_t first = int64_t{origin.outer} * p.axis * p.inner + origin.inner;
    const uint32_t count = groups_of(origin) * p.axis;
#pragma unroll 4
    for (uint32_t at = p.inner == 1 ? threadIdx.x % kWarp : threadIdx.x / warps; at < count;
         at += kWarp) {
      f(shared_memory<Sum>()[line * p.pitch + at], first + int64_t{at} * p.inner);
    }
  };

  if (p.has_base) {
    for_each_sum([&](Sum& sum, int64_t at) { sum = p.table.load(at).at[0]; });
  } else {
    for_each_sum([](Sum& sum, int64_t) { sum = 0; });
  }
  __syncthreads();

  const Pick origin = origin_of(threadIdx.x / kWarp);
  const uint32_t count = groups_of(origin) * p.picks;
  const int64_t updates = int64_t{origin.outer} * p.picks * p.inner + origin.inner;
  Sum* sums = shared_memory<Sum>() + threadIdx.x / kWarp * p.pitch;
  for (uint32_t first = 0; first < count; first += kInFlight * kWarp) {
    Pick picks[kInFlight];
    Loaded<Updates, 1> values[kInFlight];
    int32_t places[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const uint32_t at = lesser(first + u * kWarp + threadIdx.x % kWarp, count - 1),
                     outer = p.by_picks(at);
      picks[u] = {origin.outer + outer, at - outer * p.picks, origin.inner};
      values[u].load(p.updates, updates + int64_t{at} * p.inner);
    }
    p.picker.place(picks, places);
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (first + u * kWarp >= count) break;
      const bool adds = places[u] >= 0 && first + u * kWarp + threadIdx.x % kWarp < count;
      const int32_t place =
          adds ? places[u] + int32_t((picks[u].outer - origin.outer) * p.axis) : kOutside;
      add_in_order(sums, place, values[u][0], p.place_bits);
    }
  }
  __syncthreads();

  for_each_sum([&](Sum& sum, int64_t at) { p.table.store(at, {sum}); });
}

}  // namespace

void scatter_lines(const Call& call, const LineTile& tile, Stream stream) {
  const Plan& plan = call.plan;
  const AlongAxis& along = tile.along;
  const int64_t strips = ceil_div(along.inner, tile.warps);
  const int64_t blocks =
      along.inner == 1 ? ceil_div(along.outer, tile.group * tile.warps) : along.outer * strips;
  const Grid grid{blocks, tile.warps * kWarp, tile.warps * tile.pitch * size_of(plan.sum_type),
                  kPortableSharedBytes};
  int bits = 0;
  while (tile.group * along.axis > 1 << bits) ++bits;
  const auto word = [](int64_t value) { return static_cast<uint32_t>(value); };
  with_numbers(plan.sum_type, plan.dense_type, call.dense, [&](auto updates) {
    using Updates = decltype(updates);
    launch(lines_kernel<Updates>, grid, stream,
           LinesParams<Updates>{updates,
                                {call.table, plan.table_type, plan.dense_type},
                                plan.has_base,
                                word(along.outer),
                                word(along.axis),
                                word(along.inner),
                                word(along.picks),
                                word(tile.group),
                                word(tile.pitch),
                                word(strips),
                                bits,
                                Divider<uint32_t>(along.picks),
                                Picker(call, along)});
  });
}

}  // namespace jaxgather::cuda
