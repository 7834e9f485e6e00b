// The dot product of each row of the table with its segment's dense row, part by part.
#include "kernels/cpu/level.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/segments/pairs.h"
#include "kernels/cpu/vectors.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <int kWidth, class Sum>
JG_INLINE Sum sum_of_lanes(Vector<Sum, kWidth> values) {
  if constexpr (kWidth == 1) {
    return values[0];
  } else {
    using Half = Vector<Sum, kWidth / 2>;
    const char* bytes = reinterpret_cast<const char*>(&values);
    return sum_of_lanes<kWidth / 2, Sum>(load<Half>(bytes) + load<Half>(bytes + sizeof(Half)));
  }
}

template <class Table, class Sum>
JG_INLINE Sum dot(Table row, const Sum* dense, int64_t count) {
  constexpr int kWidth = kLanes<Sum>;
  const auto product = [&](int64_t at, auto width) JG_INLINED {
    return load_sums<width>(row, at) * load<Vector<Sum, width>>(dense + at);
  };
  Sum total = 0;
  int64_t at = 0;
  if (count >= kWidth) {
    Vector<Sum> sums{};
    for (; at + kWidth <= count; at += kWidth)
      sums += product(at, std::integral_constant<int, kWidth>());
    total = sum_of_lanes<kWidth, Sum>(sums);
  }
  if (at == count) return total;
  const auto add = [&](int64_t from, auto width)
                       JG_INLINED { total += sum_of_lanes<width, Sum>(product(from, width)); };
  for_each_vector<kWidth / 2, false>(count, add, at);
  return total;
}

// `widened` has room for one dense row.
template <class Table, class Sum>
void dot_block(const Call& call, Table table, const PairBlock& pairs, Sum* widened) {
  const Plan& plan = call.plan;
  const int64_t run = plan.run, parts = plan.parts, width = run / parts;
  const int64_t dense_bytes = run * size_of(plan.dense_type), row_bytes = run * plan.item_bytes;
  const bool is_wide = size_of(plan.dense_type) == sizeof(Sum);
  const auto dense_row = [&](int t) {
    return static_cast<char*>(call.dense) + greater(pairs.dense[t], 0) * dense_bytes;
  };
  const auto fetch = [&](int t) JG_INLINED {
    prefetch_row(table.address(greater(pairs.cells[t], 0) * run), row_bytes);
    prefetch_row(dense_row(t), dense_bytes);
  };
  const int count = pairs.count, ahead = lesser(rows_ahead(kReadLinesAhead, row_bytes), count);
  for (int t = 0; t < ahead; ++t) fetch(t);
  Sum* products = static_cast<Sum*>(call.products) + pairs.first * parts;
  for (int t = 0, held = -1; t < count; ++t, products += parts) {
    fetch(lesser(t + ahead, count - 1));
    if ((pairs.cells[t] | pairs.dense[t]) < 0) {
      std::fill_n(products, parts, Sum{0});
      continue;
    }
    if (!is_wide && held != pairs.dense[t]) widen(plan.dense_type, dense_row(t), 0, widened, run);
    held = pairs.dense[t];
    const Sum* dense = is_wide ? reinterpret_cast<const Sum*>(dense_row(t)) : widened;
    const Table row = table.from(pairs.cells[t] * run);
    if (width == 1) {
      for_each_vector<kLanes<Sum>>(run, [&](int64_t at, auto n) JG_INLINED {
        // As in any sum that starts from zero, -0.0 becomes 0.0.
        store(products + at, load_sums<n>(row, at) * load<Vector<Sum, n>>(dense + at) + Sum{0});
      });
    } else {
      for (int64_t p = 0; p < parts; ++p)
        products[p] = dot(row.from(p * width), dense + p * width, width);
    }
  }
}

}  // namespace

void dot_segments(const Call& call, const Context& context) {
  const Plan& plan = call.plan;
  const Pairs pairs(call, context.config);
  const int64_t rows = segment_rows_per_task(plan, context.config);
  const int64_t tasks = ceil_div(plan.rows, rows);
  advise_huge_pages(call.products, plan.rows * plan.parts * size_of(plan.sum_type));
  with_table_numbers(plan.sum_type, plan.table_type, call.table, [&](auto table) {
    using Sum = typename decltype(table)::Sum;
    std::vector<Sum*> widened(worker_count(context.pool, tasks));
    for (Sum*& own : widened) own = context.workspace.take<Sum>(plan.run);
    parallel_for(context.pool, tasks, [&](int64_t task, int worker) {
      pairs.for_each_block(
          task * rows, lesser((task + 1) * rows, plan.rows),
          [&](const PairBlock& block) { dot_block(call, table, block, widened[worker]); });
    });
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
