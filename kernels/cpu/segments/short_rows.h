// Sums of rows of up to four numbers, read in their original order, with no sort.
//
// So little is added for each row that any bookkeeping would dominate. One loop with no branch
// writes a block's products side by side, and so keeps many cache misses in flight. A second one
// sums each segment of them in whole vectors.
#pragma once

#include "kernels/cpu/level.h"
#include "kernels/cpu/segments/pairs.h"
#include "kernels/cpu/segments/tuning.h"
#include "kernels/cpu/vectors.h"
#include "kernels/extremes.h"

// Four doubles are wider than the baseline's vectors, but every function that passes them is
// inlined, so the ABI does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace jaxgather::cpu::JG_LEVEL {

// The sums of a block's segments, in order. A dropped one has a negative destination.
template <class Sum>
struct SummedBlock {
  Runs runs;
  Sum sums[kBlockRows * kShortRowLength];
};

// How terms combine, as scalars or as vectors. A minimum is the maximum of the terms' ranks.
struct Adding {
  static constexpr double kIdentity = 0;
  template <class T>
  JG_INLINE static T of(T a, T b) {
    return a + b;
  }
};
struct Multiplying {
  static constexpr double kIdentity = 1;
  template <class T>
  JG_INLINE static T of(T a, T b) {
    return a * b;
  }
};
struct Maximising {
  static constexpr double kIdentity = -std::numeric_limits<double>::infinity();
  template <class T>
  JG_INLINE static T of(T a, T b) {
    return beats(b, a) ? b : a;
  }
};

template <class Sum, int kRun, class Fold = Adding>
class ShortRows {
  static constexpr int kPitch = kRun == 3 ? 4 : kRun, kWidth = greater(kLanes<Sum>, kPitch);
  using Row = Lanes<Sum, kPitch>;
  using Products = Sum[kBlockRows * kPitch + kWidth];

 public:
  ShortRows(const Call& call, Op op, const Pairs& pairs)
      : call_(call), plan_(call.plan), reduces_(op == Op::kReduce), pairs_(pairs) {}

  // Calls `f(summed block)` over rows [first, last).
  template <class F>
  void sum_runs(int64_t first, int64_t last, F f) const {
    alignas(kCacheLine) Products products;
    SummedBlock<Sum> summed;
    Runs& runs = summed.runs;
    pairs_.for_each_cell_block(first, last, [&](const CellBlock& block) {
      multiply(block, products);
      if constexpr (std::is_same_v<Fold, Maximising>)
        std::transform(products, products + block.count, products, Ranking<Sum>(plan_));
      store(products + block.count * kPitch, Vector<Sum, kWidth>{});
      reduces_ ? pairs_.find_runs(block.first, block.count, runs)
               : runs.find(block.cells, block.count);
      for (int s = 0; s < runs.count; ++s)
        put(summed.sums + s * kRun, sum_of(products, runs.starts[s], runs.starts[s + 1]));
      f(summed);
    });
  }

  // Adds each of the rows [first, last) to its own row of `sums`, in any order of destinations.
  void add_each(int64_t first, int64_t last, Sum* sums) const {
    alignas(kCacheLine) Products products;
    int32_t dense[kBlockRows];
    pairs_.for_each_cell_block(first, last, [&](const CellBlock& block) {
      multiply(block, products);
      if (reduces_) pairs_.find_dense(block.first, block.count, dense);
      const int32_t* to = reduces_ ? dense : block.cells;
      const auto add = [&](int t) JG_INLINED {
        Sum* row = sums + int64_t{to[t]} * kRun;
        put(row, get(row) + load<Row>(products + t * kPitch));
      };
      const int count = block.count;
      if (all_within(to, count, INT32_MAX)) {
        for (int t = 0; t < count; ++t) add(t);
      } else {
        int32_t kept[kBlockRows];
        for (int i = 0, n = find_within(to, count, 0, INT32_MAX, kept); i < n; ++i) add(kept[i]);
      }
    });
  }

 private:
  JG_INLINE static Row get(const Sum* row) {
    if constexpr (kRun == 3) {
      return Row{row[0], row[1], row[2], 0};
    } else {
      return load<Row>(row);
    }
  }

  JG_INLINE static void put(Sum* row, Row values) {
    if constexpr (kRun == 3) {
      row[0] = values[0], row[1] = values[1], row[2] = values[2];
    } else {
      store(row, values);
    }
  }

  // A row whose source is dropped gives zeros, whatever its weight.
  void multiply(const CellBlock& block, Sum* __restrict products) const {
    const Sum* source = static_cast<const Sum*>(reduces_ ? call_.table : call_.dense);
    const int count = block.count;
    Sum room[kBlockRows];
    const Sum* weights =
        plan_.has_weights ? weight_at_.view(call_.weights, block.first, count, room) : nullptr;
    const auto each = [&](auto place) JG_INLINED {
      const auto row = [&](int t) JG_INLINED { return get(source + int64_t{place(t)} * kRun); };
      const auto fetching_next = [&](auto product) JG_INLINED {
        constexpr int kStep = kCacheLine / sizeof(Sum);
        int t = 0;
        for (; t + kStep <= count; t += kStep) {
          // The hardware does not follow these streams while it waits for so many random rows.
          prefetch_beyond(block.cells + t, count * sizeof(int32_t));
          if (weights) prefetch_beyond(weights + t, count * sizeof(Sum));
#pragma GCC unroll 4
          for (int k = t; k < t + kStep; ++k) store(products + k * kPitch, product(k));
        }
        for (; t < count; ++t) store(products + t * kPitch, product(t));
      };
      if (!weights) return fetching_next(row);
      fetching_next([&](int t) JG_INLINED { return row(t) * weights[t]; });
    };
    if (!reduces_ && !plan_.segments && plan_.bag == 1)
      return each([first = block.first](int t) { return first + t; });
    int32_t dense[kBlockRows];
    if (!reduces_) pairs_.find_dense(block.first, count, dense);
    const int32_t* from = reduces_ ? block.cells : dense;
    if (reduces_ ? block.clean : all_within(dense, count, INT32_MAX))
      return each([=](int t) { return from[t]; });
    each([=](int t) { return greater(from[t], 0); });
    for (int t = 0; t < count; ++t) {
      for (int c = t * kPitch; c < (t + 1) * kPitch; ++c)
        products[c] = from[t] < 0 ? 0 : products[c];
    }
  }

  // The last vector is masked, so that segments of up to one vector take no branch.
  JG_INLINE static Row sum_of(const Sum* products, int begin, int end) {
    using Values = Vector<Sum, kWidth>;
    using Bits = PositionAs<Sum>;
    static constexpr auto kMasks = [] {
      std::array<Bits, 2 * kWidth> masks{};
      for (int lane = 0; lane < kWidth; ++lane) masks[lane] = -1;
      return masks;
    }();
    const Values identity = Values{} + Sum(Fold::kIdentity);
    Values sums = identity;
    int at = begin * kPitch;
    for (; at + kWidth < end * kPitch; at += kWidth)
      sums = Fold::of(sums, load<Values>(products + at));
    const auto mask = load<Vector<Bits, kWidth>>(kMasks.data() + kWidth - (end * kPitch - at));
    return folded<kWidth>(Fold::of(sums, mask < 0 ? load<Values>(products + at) : identity));
  }

  template <int kCount>
  JG_INLINE static Row folded(Lanes<Sum, kCount> sums) {
    if constexpr (kCount == kPitch) {
      return sums;
    } else {
      return folded<kCount / 2>(
          Fold::of(half<0>(sums, std::make_index_sequence<kCount / 2>()),
                   half<kCount / 2>(sums, std::make_index_sequence<kCount / 2>())));
    }
  }

  template <int kFirst, class Values, size_t... kLane>
  JG_INLINE static auto half(Values values, std::index_sequence<kLane...>) {
    return Lanes<Sum, sizeof...(kLane)>{values[kFirst + kLane]...};
  }

  const Call& call_;
  const Plan& plan_;
  const bool reduces_;
  const Pairs& pairs_;
  const RowOffsets weight_at_{plan_, plan_.weight};
};

// Calls `f(short rows)`, for a plan that `has_short_rows`.
template <class Sum, class F>
void with_short_rows(const Call& call, Op op, const Pairs& pairs, F f) {
  static_assert(kShortRowLength == 4);
  if (call.plan.run == 1) return f(ShortRows<Sum, 1>(call, op, pairs));
  if (call.plan.run == 2) return f(ShortRows<Sum, 2>(call, op, pairs));
  if (call.plan.run == 3) return f(ShortRows<Sum, 3>(call, op, pairs));
  f(ShortRows<Sum, 4>(call, op, pairs));
}

}  // namespace jaxgather::cpu::JG_LEVEL
