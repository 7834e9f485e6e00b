// The dot product of each gathered row with its bag's dense row: a sum's gradient by its weights.
#include "kernels/cpu/reduce/bags.h"
#include "kernels/cpu/vectors.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// Prefetches the row at `upcoming` as it goes.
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
void dot_all(const Call& call, const Context& context, Table table) {
  const Plan& plan = call.plan;
  const Rows rows(call, context.config);
  const int lead = rows_ahead(kReadLinesAhead, plan.run * plan.item_bytes);
  for_each_task<Sum>(plan, context, plan.run, [&](int64_t first, int64_t last, Sum* dense) {
    rows.for_each_block(first, last, [&](const RowBlock& block) {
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

void dot_rows(const Call& call, const Context& context) {
  with_table_numbers(call.plan.sum_type, call.plan.table_type, call.table,
                     [&](auto table) { dot_all(call, context, table); });
}

}  // namespace jaxgather::cpu::JG_LEVEL
