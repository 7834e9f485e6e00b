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
    int count = 0;
    for (int t = 0; t < block.count; ++t) {
      before[t] = count;
      offsets[count] = block.offsets[t];
      weights[count] = all ? all[block.weight_offsets[t]] : Sum{1};
      count += block.offsets[t] >= 0;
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
  static constexpr int kWidest = Table::kTyped ? 8 : 1;  // vectors of sums in registers

 public:
  BagSums(const Call& call, Table table) : call_(call), plan_(call.plan), table_(table) {
    // A narrow row is read in one pass, so look some rows ahead. A wide row's passes are far
    // enough apart to fetch for the same pass of the next bag.
    const int64_t lines = ceil_div(plan_.run * plan_.item_bytes, kCacheLine);
    ahead_ = lesser<int64_t>(lines > 4 ? plan_.bag : Terms<Sum>::kMostAhead / lines, Terms<Sum>::kMostAhead);
  }

  void run(const Pool& pool) const {
    const Rows rows(call_);
    const bool in_place = size_of(plan_.dense_type) == sizeof(Sum);
    for_each_task<Sum>(plan_, pool, [&](int64_t first, int64_t last, Sum* scratch) {
      rows.for_each_block(first, last, [&](const Block& block) {
        const Terms<Sum> terms(call_, block);
        for_each_bag(plan_, block, [&](int64_t bag, int begin, int end, bool begins, bool ends) {
          Sum* sums = in_place ? static_cast<Sum*>(call_.dense) + bag * plan_.run : scratch;
          add_columns<kWidest>(terms, terms.before[begin], terms.before[end], 0, begins, sums);
          if (ends && !in_place) narrow(sums, plan_.dense_type, call_.dense, bag * plan_.run, plan_.run);
        });
      });
    });
  }

 private:
  template <int kVectors>
  JG_INLINE void add_columns(const Terms<Sum>& terms, int begin, int end, int64_t column, bool fresh, Sum* sums) const {
    const Table table = table_;
    const int64_t* ahead = terms.offsets + ahead_;
    if constexpr (kVectors == 0) {
      for (; column < plan_.run; ++column) {
        Sum total = fresh ? Sum{0} : sums[column];
        for (int t = begin; t < end; ++t) {
          __builtin_prefetch(table.address(ahead[t] + column));
          total += table[terms.offsets[t] + column] * terms.weights[t];
        }
        sums[column] = total;
      }
    } else {
      constexpr int kWidth = kVectors * kLanes<Sum>;
      constexpr int kPerLine = kCacheLine / sizeof(typename Table::Stored);
      for (; column + kWidth <= plan_.run; column += kWidth) {
        Vector<Sum> totals[kVectors];
        for (int v = 0; v < kVectors; ++v) {
          totals[v] = fresh ? Vector<Sum>{} : load<Vector<Sum>>(sums + column + v * kLanes<Sum>);
        }
        for (int t = begin; t < end; ++t) {
          for (int i = 0; i < kWidth; i += kPerLine) __builtin_prefetch(table.address(ahead[t] + column + i));
          const int64_t at = terms.offsets[t] + column;
          for (int v = 0; v < kVectors; ++v) totals[v] += load_sums(table, at + v * kLanes<Sum>) * terms.weights[t];
        }
        for (int v = 0; v < kVectors; ++v) store(sums + column + v * kLanes<Sum>, totals[v]);
      }
      add_columns<kVectors / 2>(terms, begin, end, column, fresh, sums);
    }
  }

  const Call& call_;
  const Plan& plan_;
  const Table table_;
  int ahead_;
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
          const int64_t upcoming = greater<int64_t>(block.offsets[lesser(t + lead, block.count - 1)], 0);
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
