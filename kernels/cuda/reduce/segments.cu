// Sums, maxima and minima by segment, over rows whose destinations, the keys, are in order.
//
// A *team* of threads, one for each pack of a row, takes a chunk of entries, whatever segments they
// belong to. So a very long segment is spread over the GPU, and an empty segment costs only its
// zeros. A block loads each key and index once, into shared memory, for all the threads that need
// it.
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/reduce/segment_layout.h"
#include "kernels/extremes.h"

namespace jaxgather::cuda {
namespace {

constexpr int kInFlight = 4;
constexpr int kMostTeams = 64;          // their staged entries take 25 KiB
constexpr int kPitch = kWarp + 1;       // spreads the teams' entries over the banks
constexpr uint32_t kNone = 0xffffffff;  // as a key, a source or a position

// After the first pass, an entry is its own source and has no weight.
struct SegmentPass {
  const uint32_t *keys, *order, *sources, *positions;
  const void* weights;
  uint32_t count, chunk, source_rows;
  uint32_t *next_keys, *next_positions;
  void* next_sums;
};

template <class Source, int kCount>
struct SegmentParams {
  Source source;
  OtherArray<Source, kCount> result;
  SegmentPass pass;
  Ranking<typename Source::Sum> ranking;
  bool has_base, gives_positions;
  uint32_t result_rows, run, parts, part_width;
  uint32_t lanes, teams;  // threads in a team, and teams in a block
  uint32_t strips;        // blocks side by side, for a row of more packs than a block has threads
};

// The running result of one thread's columns.
template <class Sum, int kCount, bool kExtreme>
struct Running {
  Pack<Sum, kCount> values;
  Pack<uint32_t, kExtreme ? kCount : 1> positions;

  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int e = 0; e < kCount; ++e) values.at[e] = 0, positions.at[kExtreme ? e : 0] = kNone;
  }

  __device__ __forceinline__ void take(int e, Sum value, uint32_t position, Ranking<Sum> rank) {
    if constexpr (!kExtreme) {
      values.at[e] += value;
    } else if (position != kNone &&
               (positions.at[e] == kNone || beats(rank(value), rank(values.at[e])))) {
      values.at[e] = value, positions.at[e] = position;
    }
  }
};

template <class Source, int kCount, bool kExtreme>
__global__ void __launch_bounds__(kThreads, 2)
    segments_kernel(const __grid_constant__ SegmentParams<Source, kCount> p) {
  using Sum = typename Source::Sum;
  using Sums = Pack<Sum, kCount>;
  using Positions = Pack<uint32_t, kCount>;
  const SegmentPass& pass = p.pass;
  uint32_t* const keys = shared_memory<uint32_t>();
  uint32_t *const sources = keys + p.teams * kPitch, *const rows = sources + p.teams * kPitch;

  const uint32_t team = threadIdx.x / p.lanes, first_chunk = blockIdx.x / p.strips * p.teams;
  const uint32_t column = (blockIdx.x % p.strips * p.lanes + threadIdx.x % p.lanes) * kCount;
  const uint32_t chunk = first_chunk + team, begin = chunk * pass.chunk;
  const bool works = team < p.teams && column < p.run && begin < pass.count;
  const uint32_t end = lesser(begin + pass.chunk, pass.count);
  uint32_t current = works ? __ldg(pass.keys + begin) : kNone;
  bool began_earlier = works && begin > 0 && __ldg(pass.keys + begin - 1) == current;
  if (works && column == 0 && pass.next_keys)
    pass.next_keys[2 * chunk] = began_earlier ? current : kNone;

  Running<Sum, kCount, kExtreme> running;
  running.reset();
  const auto carry = [&](uint32_t entry) {
    const uint64_t pack = (uint64_t{entry} * p.run + column) / kCount;
    static_cast<Sums*>(pass.next_sums)[pack] = running.values;
    if constexpr (kExtreme)
      reinterpret_cast<Positions*>(pass.next_positions)[pack] = running.positions;
  };
  const auto finish = [&] {
    const int64_t at = int64_t{current} * p.run + column;
    if (current >= p.result_rows) return;
    if (began_earlier) return carry(2 * chunk);
    if constexpr (kExtreme) {
      if (p.gives_positions)
        return void(static_cast<Positions*>(p.result.data)[at / kCount] = running.positions);
    } else if (p.has_base) {
      const Sums base = p.result.load(at);
#pragma unroll
      for (int e = 0; e < kCount; ++e) running.values.at[e] += base.at[e];
    }
    p.result.store(at, running.values);
  };
  const Sum* const weights = static_cast<const Sum*>(pass.weights);
  const uint32_t part = column / p.part_width;

#pragma unroll 1
  for (uint32_t step = 0; step < pass.chunk; step += kWarp) {
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < p.teams * kWarp; i += blockDim.x) {
      const uint32_t wanted = (first_chunk + i / kWarp) * pass.chunk + step + i % kWarp;
      const uint32_t entry = lesser(wanted, pass.count - 1), key = __ldg(pass.keys + entry);
      const uint32_t row = pass.order ? lesser(__ldg(pass.order + entry), pass.count - 1) : entry;
      const uint32_t source = pass.sources ? __ldg(pass.sources + row) : row;
      const bool counts = wanted == entry && key < p.result_rows && source < pass.source_rows;
      const uint32_t at = i / kWarp * kPitch + i % kWarp;
      keys[at] = key, rows[at] = row, sources[at] = counts ? source : kNone;
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t at = team * kPitch; works && at < team * kPitch + kWarp; at += kInFlight) {
      Loaded<Source, kCount> values[kInFlight] = {};
      Sum factors[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const uint32_t source = sources[at + u];
        if (source != kNone) values[u].load(p.source, int64_t{source} * p.run + column);
        factors[u] = weights ? __ldg(weights + uint64_t{rows[at + u]} * p.parts + part) : Sum{1};
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (keys[at + u] != current) {
          finish();
          running.reset(), current = keys[at + u], began_earlier = false;
        }
        if (sources[at + u] == kNone) continue;
        const uint32_t row = rows[at + u];
#pragma unroll
        for (int e = 0; e < kCount; ++e) {
          const bool is_carried = kExtreme && pass.positions;
          const uint32_t position =
              is_carried ? __ldg(pass.positions + uint64_t{row} * p.run + column + e) : row;
          running.take(e, values[u][e] * factors[u], position, p.ranking);
        }
      }
    }
  }

  if (!works) return;
  const bool continues_in_next = end < pass.count && __ldg(pass.keys + end) == current;
  if (column == 0 && pass.next_keys)
    pass.next_keys[2 * chunk + 1] = continues_in_next ? current : kNone;
  if (!continues_in_next || began_earlier) finish();
  if (began_earlier) running.reset();
  if (continues_in_next && current < p.result_rows) carry(2 * chunk + 1);
}

template <class Source>
void run_pass(Op op, const Call& call, const Config& config, Source source, int64_t result_rows,
              const SegmentPass& pass, Stream stream) {
  using Sum = typename Source::Sum;
  const Plan& plan = call.plan;
  void* result = op == Op::kReduce ? call.dense : call.table;
  const Type result_type = op == Op::kReduce ? plan.dense_type : plan.table_type;
  const int64_t part_width = pass.weights ? plan.run / plan.parts : plan.run;
  const auto launch_with = [&](auto count, auto is_extreme) {
    constexpr int kCount = decltype(count)::value;
    const int64_t packs = plan.run / kCount, strips = ceil_div(packs, kThreads);
    const int64_t lanes = ceil_div(packs, strips),
                  teams = lesser<int64_t>(kThreads / lanes, kMostTeams);
    const SegmentParams<Source, kCount> params{source,
                                               {result, result_type, source.type},
                                               pass,
                                               Ranking<Sum>(plan),
                                               op == Op::kScatterAdd && plan.has_base,
                                               gives_positions(plan),
                                               static_cast<uint32_t>(result_rows),
                                               static_cast<uint32_t>(plan.run),
                                               static_cast<uint32_t>(plan.parts),
                                               static_cast<uint32_t>(part_width),
                                               static_cast<uint32_t>(lanes),
                                               static_cast<uint32_t>(teams),
                                               static_cast<uint32_t>(strips)};
    const Grid grid{ceil_div(ceil_div(pass.count, pass.chunk), teams) * strips,
                    static_cast<int>(ceil_div(teams * lanes, kWarp) * kWarp),
                    static_cast<int>(3 * teams * kPitch * sizeof(uint32_t))};
    launch(segments_kernel<Source, kCount, decltype(is_extreme)::value>, grid, stream, params);
  };
  constexpr int kPack = kPackSize<Source>;
  constexpr std::integral_constant<int, 1> kOne;
  const auto addresses = address_of(source.data) | address_of(result) | address_of(call.workspace);
  const bool packs = addresses % 16 == 0 && part_width % kPack == 0 && config.pack_bytes == 16;
  if (plan.reduction == Reduction::kSum) {
    if (packs) return launch_with(std::integral_constant<int, kPack>(), std::false_type());
    return launch_with(kOne, std::false_type());
  }
  // Sixteen one-byte elements, each with an extreme and a position, would not fit the registers.
  constexpr int kExtremePack = kPack <= 8 ? kPack : 1;
  if (packs) return launch_with(std::integral_constant<int, kExtremePack>(), std::true_type());
  launch_with(kOne, std::true_type());
}

}  // namespace

void sum_segments(Op op, const Call& call, const Config& config, Stream stream) {
  const Plan& plan = call.plan;
  const SegmentLayout layout(op, plan, config);
  if (call.workspace_bytes < layout.workspace_bytes)
    throw std::invalid_argument("the workspace is too small for the sums by segment");
  if (plan.reduction == Reduction::kProduct)
    throw std::invalid_argument("only the CPU has a kernel for products");
  const bool reduces = op == Op::kReduce, is_sum = plan.reduction == Reduction::kSum;
  if (reduces || !plan.has_base) {
    const int item_bytes = reduces ? size_of(plan.dense_type) : plan.item_bytes;
    check(cudaMemsetAsync(reduces ? call.dense : call.table, gives_positions(plan) ? 0xff : 0,
                          layout.result_rows * plan.run * item_bytes, stream));
  }

  const Type type = reduces ? plan.table_type : plan.dense_type;
  with_table_numbers(plan.sum_type, type, reduces ? call.table : call.dense, [&](auto source) {
    using Sum = typename decltype(source)::Sum;
    SegmentPass pass{call.keys, call.order};
    pass.sources = static_cast<const uint32_t*>(reduces ? plan.components[0].data : call.segments);
    pass.source_rows = reduces ? plan.table_size / plan.run : plan.segments;
    pass.weights = call.weights, pass.count = plan.rows, pass.chunk = layout.chunk;
    Sum* sums = static_cast<Sum*>(call.workspace);
    uint32_t* positions = reinterpret_cast<uint32_t*>(sums + layout.carried * plan.run);
    uint32_t* keys = positions + (is_sum ? 0 : layout.carried * plan.run);
    for (Sum* carried = nullptr;;) {
      const uint32_t next = SegmentLayout::next_pass_entries(pass.count, pass.chunk);
      pass.next_keys = next ? keys : nullptr;
      pass.next_sums = sums, pass.next_positions = positions;
      if (carried) {
        const Numbers<Sum, Sum> partial{carried, plan.sum_type};
        run_pass(op, call, config, partial, layout.result_rows, pass, stream);
      } else {
        run_pass(op, call, config, source, layout.result_rows, pass, stream);
      }
      if (!next) return;
      pass = {keys, nullptr, nullptr, positions, nullptr, next, kWarp, next};
      carried = sums, sums += next * plan.run, keys += next;
      if (!is_sum) positions += next * plan.run;
    }
  });
}

}  // namespace jaxgather::cuda
