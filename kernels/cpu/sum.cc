// Sums of gathered rows, and their gradient by the weights. Rows go from the table to registers.
#include "kernels/cpu/level.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/strategy.h"
#include "kernels/cpu/vectors.h"

JG_DECLARE_LEVEL(JG_LEVEL)

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// Whole bags, as `f(first row, last row, room for one run of sums)`.
template <class Sum, class F>
void for_each_task(const Plan& plan, const Pool& pool, F f) {
  const int64_t cost = plan.bag * greater<int64_t>(plan.run * plan.item_bytes, 16);
  const int64_t rows = ceil_div(4 * thresholds_of(plan).task_bytes, cost) * plan.bag;
  const int64_t tasks = ceil_div(plan.rows, rows);
  std::vector<Scratch> scratch(worker_count(pool, tasks));
  for (Scratch& own : scratch) own = Scratch(plan.run * sizeof(Sum));
  parallel_for(pool, tasks, [&](int64_t task, int worker) {
    f(task * rows, lesser((task + 1) * rows, plan.rows), scratch[worker].template as<Sum>());
  });
}

// The rows of a block that are read, without gaps, so that the loops over them have no branch.
template <class Sum>
struct Terms {
  static constexpr int kMostAhead = 32;
  int64_t offsets[kBlockRows + kMostAhead];
  Sum weights[kBlockRows];
  int before[kBlockRows + 1];  // how many terms come before each row of the block

  Terms(const Call& call, const Block& block) {
    const Sum* all = static_cast<const Sum*>(call.weights);
    const int n = block.count;
    int count = 0;
    // Weights step by at most one, so these two offsets tell whether they are contiguous.
    if (block.clean && (!all || block.weight_offsets[n - 1] - block.weight_offsets[0] == n - 1)) {
      std::copy_n(block.offsets, count = n, offsets);
      all ? std::copy_n(all + block.weight_offsets[0], n, weights)
          : std::fill_n(weights, n, Sum{1});
      for (int t = 0; t < n; ++t) before[t] = t;
    } else {
      for (int t = 0; t < n; ++t) {
        before[t] = count;
        offsets[count] = block.offsets[t];
        weights[count] = all ? all[block.weight_offsets[t]] : Sum{1};
        count += block.offsets[t] >= 0;
      }
    }
    before[block.count] = count;
    std::fill_n(offsets + count, kMostAhead, count ? offsets[count - 1] : 0);
  }
};

// Calls `f(bag, first, last, begins the bag, ends the bag)` for the part of each bag in a block.
template <class F>
JG_INLINE void for_each_bag(const Plan& plan, const Block& block, F f) {
  int64_t bag = block.first / plan.bag, done = block.first % plan.bag;
  for (int t = 0; t < block.count; ++bag, done = 0) {
    const int count = lesser<int64_t>(plan.bag - done, block.count - t);
    f(bag, t, t + count, done == 0, done + count == plan.bag);
    t += count;
  }
}

template <class Table>
class BagSums {
  using Sum = typename Table::Sum;
  static constexpr int kWidest = Table::kTyped ? 4 : 1;  // pairs of vectors in registers

 public:
  BagSums(const Call& call, Table table) : call_(call), plan_(call.plan), table_(table) {}

  void run(const Pool& pool) const {
    const Rows rows(call_);
    const bool in_place = dense_bytes_ == sizeof(Sum);
    for_each_task<Sum>(plan_, pool, [&](int64_t first, int64_t last, Sum* scratch) {
      rows.for_each_block(first, last, [&](const Block& block) {
        const Terms<Sum> terms(call_, block);
        prefetch(reinterpret_cast<const void*>(block.upcoming), block.upcoming_bytes);
        for_each_bag(plan_, block, [&](int64_t bag, int begin, int end, bool begins, bool ends) {
          Sum* sums = in_place ? static_cast<Sum*>(call_.dense) + bag * plan_.run : scratch;
          const char* next =
              static_cast<const char*>(call_.dense) + (bag + 1) * plan_.run * dense_bytes_;
          add_columns<kWidest>(terms, terms.before[begin], terms.before[end], 0, begins, sums,
                               next);
          if (ends && !in_place)
            narrow(sums, plan_.dense_type, call_.dense, bag * plan_.run, plan_.run);
        });
      });
    });
  }

 private:
  template <int kPairs>
  JG_INLINE void add_columns(const Terms<Sum>& terms, int begin, int end, int64_t column,
                             bool fresh, Sum* sums, const char* next_result) const {
    const Table table = table_;
    const int64_t* ahead = terms.offsets + ahead_;
    if constexpr (kPairs == 0) {
      for (; column + 4 <= plan_.run; column += 4)
        add_few<4>(terms, begin, end, column, fresh, sums);
      if (column + 2 <= plan_.run) add_few<2>(terms, begin, end, column, fresh, sums), column += 2;
      if (column < plan_.run) add_few<1>(terms, begin, end, column, fresh, sums);
    } else {
      constexpr int kPair = SumPair<Table>::kCount, kWidth = kPairs * kPair;
      constexpr int kPerLine = kCacheLine / sizeof(typename Table::Stored);
      for (; column + kWidth <= plan_.run; column += kWidth) {
        SumPair<Table> totals[kPairs];
        for (int64_t t = begin; t < end; ++t) {
          for (int i = 0; i < kWidth; i += kPerLine)
            __builtin_prefetch(table.address(ahead[t] + column + i));
          const int64_t at = terms.offsets[t] + column;
#pragma GCC unroll 4
          for (int p = 0; p < kPairs; ++p) totals[p].add(table, at + p * kPair, terms.weights[t]);
        }
#pragma GCC unroll 4
        for (int p = 0; p < kPairs; ++p) totals[p].write(sums + column + p * kPair, fresh);
        prefetch(next_result + column * dense_bytes_, kWidth * dense_bytes_);
      }
      add_columns<kPairs / 2>(terms, begin, end, column, fresh, sums, next_result);
    }
  }

  template <int kColumns>
  JG_INLINE void add_few(const Terms<Sum>& terms, int begin, int end, int64_t column, bool fresh,
                         Sum* sums) const {
    Sum totals[kColumns] = {};
    for (int t = begin; t < end; ++t) {
      __builtin_prefetch(table_.address(terms.offsets[t + ahead_] + column));
      for (int i = 0; i < kColumns; ++i)
        totals[i] += table_[terms.offsets[t] + column + i] * terms.weights[t];
    }
    for (int i = 0; i < kColumns; ++i)
      sums[column + i] = fresh ? totals[i] : sums[column + i] + totals[i];
  }

  const Call& call_;
  const Plan& plan_;
  const Table table_;
  const int dense_bytes_ = size_of(plan_.dense_type);
  const int ahead_ = std::clamp<int64_t>(4096 / (plan_.run * plan_.item_bytes), 8,
                                         Terms<Sum>::kMostAhead);  // rows
};

template <class Table, class Sum = typename Table::Sum>
JG_INLINE Sum dot_row(Table table, int64_t at, int64_t upcoming, const Sum* dense, int64_t count) {
  constexpr int kStep = 2 * kLanes<Sum>;
  Vector<Sum> even{}, odd{};
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    __builtin_prefetch(table.address(upcoming + i));
    even += load_sums(table, at + i) * load<Vector<Sum>>(dense + i);
    odd += load_sums(table, at + i + kLanes<Sum>) * load<Vector<Sum>>(dense + i + kLanes<Sum>);
  }
  __builtin_prefetch(table.address(upcoming + count - 1));
  Sum total = 0;
  even += odd;
  for (int lane = 0; i && lane < kLanes<Sum>; ++lane) total += even[lane];
  for (; i < count; ++i) total += table[at + i] * dense[i];
  return total;
}

template <class Table, class Sum = typename Table::Sum>
void dot_rows(const Call& call, const Pool& pool, Table table) {
  const Plan& plan = call.plan;
  const Rows rows(call);
  const int lead = greater<int64_t>(32 / ceil_div(plan.run * plan.item_bytes, kCacheLine), 2);
  for_each_task<Sum>(plan, pool, [&](int64_t first, int64_t last, Sum* dense) {
    rows.for_each_block(first, last, [&](const Block& block) {
      Sum* products = static_cast<Sum*>(call.products) + block.first;
      for_each_bag(plan, block, [&](int64_t bag, int begin, int end, bool begins, bool) {
        if (begins) widen(plan.dense_type, call.dense, bag * plan.run, dense, plan.run);
        for (int t = begin; t < end; ++t) {
          const int64_t at = block.offsets[t];
          const int64_t upcoming =
              greater<int64_t>(block.offsets[lesser(t + lead, block.count - 1)], 0);
          products[t] = at < 0 ? Sum{0} : dot_row(table, at, upcoming, dense, plan.run);
        }
      });
    });
  });
}

}  // namespace

void sum(const Call& call, const Pool& pool) {
  const Plan& plan = call.plan;
  advise_huge_pages(call.dense, plan.rows / plan.bag * plan.run * size_of(plan.dense_type));
  with_numbers(plan.sum_type, plan.table_type, call.table,
               [&](auto table) { BagSums<decltype(table)>(call, table).run(pool); });
}

void dot(const Call& call, const Pool& pool) {
  with_numbers(call.plan.sum_type, call.plan.table_type, call.table,
               [&](auto table) { dot_rows(call, pool, table); });
}

}  // namespace jaxgather::cpu::JG_LEVEL
