// Sums of gathered rows, and their gradient by the weights. Rows go from the table to registers.
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/locator.cuh"
#include "kernels/cuda/packs.cuh"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 4;

template <class Table, int kCount, class Offset>
struct SumParams {
  Table table;
  Partner<Table, kCount> dense;
  const typename Table::Sum* weights;
  typename Table::Sum* products;
  // Of ragged dot products, where a bag is the parts of one row and `bags` counts the segments.
  const int32_t* segment_ids;
  Offset bag, bags, packs;  // packs in a row
  Divider<Offset> by_bag, by_packs;
  int team;  // lanes that share a dot product
  OffsetMap<Offset> weight_map;
  Locator<Offset> locator;
};

// A thread sums `kCount` columns of one bag. It does not locate the next rows while these load:
// that takes more registers, so that fewer threads are resident, and it measured slower.
template <class Table, int kCount, class Offset>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ SumParams<Table, kCount, Offset> p) {
  using Sum = typename Table::Sum;
  const Offset thread = Offset{blockIdx.x} * kThreads + threadIdx.x, bag = p.by_packs(thread);
  if (bag >= p.bags) return;
  const Offset column = (thread - bag * p.packs) * kCount, end = (bag + 1) * p.bag;
  Pack<Sum, kCount> total{};
  for (Offset first = bag * p.bag; first < end; first += kInFlight) {
    Offset rows[kInFlight], at[kInFlight];
    Sum weights[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) rows[u] = lesser<Offset>(first + u, end - 1);
    if (p.weights) p.locator.loops.map(p.weight_map, rows, at);
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) weights[u] = p.weights ? __ldg(p.weights + at[u]) : Sum{1};
    std::make_signed_t<Offset> offsets[kInFlight];
    p.locator.locate(rows, offsets);

    Loaded<Table, kCount> values[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const bool adds = offsets[u] >= 0 && first + u < end;
      if (adds) values[u].load(p.table, offsets[u] + column);
      weights[u] = adds ? weights[u] : Sum{0};
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) total.at[e] += values[u][e] * weights[u];
    }
  }
  p.dense.store(int64_t(thread) * kCount, total);
}

// A team of lanes takes `kInFlight` rows, and each lane every team-th pack of them.
template <class Table, int kCount, class Offset, bool kRagged>
__global__ void __launch_bounds__(kThreads, kRagged ? 2 : 3)
    dot_kernel(const __grid_constant__ SumParams<Table, kCount, Offset> p) {
  using Sum = typename Table::Sum;
  const Offset first =
      (Offset{blockIdx.x} * (kThreads / p.team) + threadIdx.x / p.team) * kInFlight;
  const int lane = threadIdx.x % p.team;
  Offset rows[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) rows[u] = lesser<Offset>(first + u, p.locator.last_row);
  std::make_signed_t<Offset> offsets[kInFlight];
  p.locator.locate(rows, offsets);
  Offset segment_rows[kInFlight];
#pragma unroll
  for (int u = 0; kRagged && u < kInFlight; ++u) {
    const Offset bag = p.by_bag(rows[u]);
    const uint32_t segment = __ldg(p.segment_ids + bag);
    if (segment >= p.bags) offsets[u] = kOutside;
    segment_rows[u] = segment >= p.bags ? 0 : (segment - bag) * p.bag + rows[u];
  }
  const auto dense_row = [&](int u) { return kRagged ? segment_rows[u] : p.by_bag(rows[u]); };

  Sum totals[kInFlight] = {};
  for (Offset pack = lane; pack < p.packs; pack += p.team) {
    Loaded<Table, kCount> values[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (offsets[u] >= 0) values[u].load(p.table, offsets[u] + pack * kCount);
    }
    Pack<Sum, kCount> dense{};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (u == 0 || dense_row(u) != dense_row(u ? u - 1 : 0))
        dense = p.dense.load(int64_t(dense_row(u) * p.packs + pack) * kCount);
#pragma unroll
      for (int e = 0; e < kCount; ++e) totals[u] += values[u][e] * dense.at[e];
    }
  }
#pragma unroll
  for (int u = 0; u < kInFlight; ++u) {
    for (int step = p.team / 2; step; step /= 2)
      totals[u] += __shfl_xor_sync(kAllLanes, totals[u], step);
    if (lane == 0 && first + u <= p.locator.last_row)
      p.products[first + u] = offsets[u] < 0 ? Sum{0} : totals[u];
  }
}

template <int kCount, class Offset, class Table>
void launch_as(Op op, const Call& call, Table table, Stream stream) {
  using Sum = typename Table::Sum;
  const Plan& plan = call.plan;
  const int64_t packs = plan.run / kCount,
                bags = plan.segments ? plan.segments : plan.rows / plan.bag;
  int team = 1;
  while (team < kWarp && 2 * team < packs) team *= 2;
  const SumParams<Table, kCount, Offset> params{table,
                                                {call.dense, plan.dense_type, plan.table_type},
                                                static_cast<const Sum*>(call.weights),
                                                static_cast<Sum*>(call.products),
                                                call.segments,
                                                static_cast<Offset>(plan.bag),
                                                static_cast<Offset>(bags),
                                                static_cast<Offset>(packs),
                                                Divider<Offset>(plan.bag),
                                                Divider<Offset>(packs),
                                                team,
                                                OffsetMap<Offset>(plan, plan.rank, plan.weight),
                                                Locator<Offset>(call)};
  if (op == Op::kReduce)
    return launch(sum_kernel<Table, kCount, Offset>, {ceil_div(bags * packs, kThreads)}, stream,
                  params);
  const Grid grid{ceil_div(plan.rows, kThreads / team * kInFlight)};
  if constexpr (kCount <= 8) {
    if (plan.segments) return launch(dot_kernel<Table, kCount, Offset, true>, grid, stream, params);
    if constexpr (std::is_floating_point_v<Sum>)
      launch(dot_kernel<Table, kCount, Offset, false>, grid, stream, params);
  }
}

void launch_for(Op op, const Call& call, const Config& config, Stream stream) {
  const Plan& plan = call.plan;
  const bool aligned = run_alignment(plan, address_of(call.table) | address_of(call.dense)) == 16;
  const int64_t dense_size =
      plan.run * (plan.segments ? plan.segments * plan.bag : dense_rows(plan));
  with_table_numbers(plan.sum_type, plan.table_type, call.table, [&](auto table) {
    constexpr int kCount = kPackSize<decltype(table)>;
    if constexpr (kCount > 1) {
      // Sixteen dense values beside four packs of bytes would not fit a dot product's registers.
      if (aligned && config.pack_bytes == 16 && (op == Op::kReduce || kCount <= 8)) {
        return with_offset_type(plan, config, dense_size, [&](auto offset) {
          launch_as<kCount, decltype(offset)>(op, call, table, stream);
        });
      }
    }
    launch_as<1, uint64_t>(op, call, table, stream);
  });
}

}  // namespace

void sum_bags(const Call& call, const Config& config, Stream stream) {
  launch_for(Op::kReduce, call, config, stream);
}
void dot_rows(const Call& call, const Config& config, Stream stream) {
  if (!call.plan.segments) return launch_for(Op::kDot, call, config, stream);
  // Each part becomes a row of its own, along a second loop.
  Call by_part = call;
  Plan& plan = by_part.plan;
  plan.rank = 2, plan.bag = plan.extent[1] = plan.parts;
  plan.rows *= plan.parts, plan.table.of[1] = plan.run /= plan.parts;
  launch_for(Op::kDot, by_part, config, stream);
}

}  // namespace jaxgather::cuda
