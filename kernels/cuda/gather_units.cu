// The general gather: any plan at any alignment. Each thread locates and moves a few units, a unit
// being the widest access that the runs and the pointers allow.
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/locator.cuh"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 4;

template <class Word>
struct UnitsParams {
  const char* table;
  void* dense;
  Word units, units_per_row;
  Divider<Word> row_of;
  int item_bytes;
  Pattern outside, masked;
  Locator<Word> locator;
};

template <class Unit, class Word>
__global__ void __launch_bounds__(kThreads, sizeof(Word) == 4 ? 5 : 2)
    units_kernel(const __grid_constant__ UnitsParams<Word> p) {
  const Word first = Word{blockIdx.x} * (kThreads * kInFlight) + threadIdx.x;
  Word rows[kInFlight], columns[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    const Word unit = lesser<Word>(first + u * kThreads, p.units - 1);
    rows[u] = p.row_of(unit);
    columns[u] = unit - rows[u] * p.units_per_row;
  }
  std::make_signed_t<Word> offsets[kInFlight];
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
void launch_units(const Call& call, Stream stream) {
  const Plan& plan = call.plan;
  const int64_t per_row = plan.run * plan.item_bytes / sizeof(Unit), units = plan.rows * per_row;
  with_word(plan, units, [&](auto word) {
    using Word = decltype(word);
    const UnitsParams<Word> params{static_cast<const char*>(call.table),
                                   call.dense,
                                   static_cast<Word>(units),
                                   static_cast<Word>(per_row),
                                   Divider<Word>(per_row),
                                   plan.item_bytes,
                                   plan.outside_fill,
                                   plan.masked_fill,
                                   Locator<Word>(call)};
    launch(units_kernel<Unit, Word>, {ceil_div(units, kThreads * kInFlight)}, stream, params);
  });
}

}  // namespace

void gather_units(const Call& call, Stream stream) {
  const int width = run_alignment(call.plan, address_of(call.table) | address_of(call.dense));
  if (width == 16) return launch_units<uint4>(call, stream);
  with_unit(width, [&](auto unit) { launch_units<decltype(unit)>(call, stream); });
}

}  // namespace jaxgather::cuda
