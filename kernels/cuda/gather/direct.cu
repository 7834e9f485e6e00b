// The general gather: any plan at any alignment. Each thread locates and moves a few units, a unit
// being the widest access that the runs and the pointers allow.
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/locator.cuh"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 4;

template <class Offset>
struct DirectParams {
  const char* table;
  void* dense;
  Offset units, units_per_row;
  Divider<Offset> row_of;
  int item_bytes;
  FillValue outside, masked;
  Locator<Offset> locator;
};

template <class Unit, class Offset>
__global__ void __launch_bounds__(kThreads, sizeof(Offset) == 4 ? 5 : 2)
    direct_kernel(const __grid_constant__ DirectParams<Offset> p) {
  const Offset first = Offset{blockIdx.x} * (kThreads * kInFlight) + threadIdx.x;
  Offset rows[kInFlight], columns[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    const Offset unit = lesser<Offset>(first + u * kThreads, p.units - 1);
    rows[u] = p.row_of(unit);
    columns[u] = unit - rows[u] * p.units_per_row;
  }
  std::make_signed_t<Offset> offsets[kInFlight];
  p.locator.locate(rows, offsets);

  // A thread's units are a multiple of 16 bytes apart, so they share their part of a fill value.
  const Unit outside = fill_at<Unit>(p.outside, threadIdx.x * sizeof(Unit));
  const Unit masked = fill_at<Unit>(p.masked, threadIdx.x * sizeof(Unit));
  Unit values[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    values[u] = offsets[u] == kMasked ? masked : outside;
    if (offsets[u] < 0) continue;
    values[u] = __ldg(reinterpret_cast<const Unit*>(p.table + int64_t{offsets[u]} * p.item_bytes) +
                      columns[u]);
  }
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    if (first + u * kThreads < p.units)
      (static_cast<Unit*>(p.dense) + first)[u * kThreads] = values[u];
  }
}

template <class Unit>
void launch_direct(const Call& call, const Config& config, Stream stream) {
  const Plan& plan = call.plan;
  const int64_t per_row = plan.run * plan.item_bytes / sizeof(Unit), units = plan.rows * per_row;
  with_offset_type(plan, config, units, [&](auto offset) {
    using Offset = decltype(offset);
    const DirectParams<Offset> params{static_cast<const char*>(call.table),
                                      call.dense,
                                      static_cast<Offset>(units),
                                      static_cast<Offset>(per_row),
                                      Divider<Offset>(per_row),
                                      plan.item_bytes,
                                      plan.outside_fill,
                                      plan.masked_fill,
                                      Locator<Offset>(call)};
    launch(direct_kernel<Unit, Offset>, {ceil_div(units, kThreads * kInFlight)}, stream, params);
  });
}

}  // namespace

void gather_direct(const Call& call, const Config& config, Stream stream) {
  const int width = run_alignment(call.plan, address_of(call.table) | address_of(call.dense));
  if (width == 16) return launch_direct<uint4>(call, config, stream);
  with_unit(width, [&](auto unit) { launch_direct<decltype(unit)>(call, config, stream); });
}

}  // namespace jaxgather::cuda
