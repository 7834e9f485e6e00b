// Each row of a plan as a *pair*: the number of its cell in the table, and that of its dense row.
// Sums in either direction and dot products need nothing else, however the segments were given.
#pragma once

#include <cstring>
#include <numeric>

#include "kernels/cpu/rows.h"

namespace jaxgather::cpu::JG_LEVEL {

// An array's offset for any row. Nearly always its loops merge, and that is one multiplication.
class RowOffsets {
 public:
  RowOffsets(const Plan& plan, const Strides& strides)
      : plan_(plan), strides_(strides), step_(strides.of[plan.rank - 1]) {
    for (int loop = 0; loop + 1 < plan.rank; ++loop) {
      merges_ &= strides.of[loop] / plan.extent[loop + 1] == strides.of[loop + 1] &&
                 strides.of[loop] % plan.extent[loop + 1] == 0;
    }
  }

  JG_INLINE int64_t operator()(int64_t row) const { return merges_ ? row * step_ : walk(row); }

  void map(const int32_t* rows, int count, int64_t* offsets) const {
    if (merges_) {
      std::transform(rows, rows + count, offsets,
                     [step = step_](int32_t row) { return row * step; });
    } else {
      std::transform(rows, rows + count, offsets, [&](int32_t row) { return walk(row); });
    }
  }

  // The array's values for consecutive rows.
  template <class T>
  void read(const void* array, int64_t row, int count, T* values) const {
    const T* typed = static_cast<const T*>(array);
    if (merges_ && step_ == 1) return void(std::memcpy(values, typed + row, count * sizeof(T)));
    for (int t = 0; t < count; ++t) std::memcpy(values + t, typed + (*this)(row + t), sizeof(T));
  }

 private:
  int64_t walk(int64_t row) const { return Position(plan_, row, plan_.rank).offset(strides_); }

  const Plan& plan_;
  const Strides& strides_;
  int64_t step_;
  bool merges_ = true;
};

// Either number is negative if that side drops the row.
struct PairBlock {
  int64_t first;
  int count;
  int32_t cells[kBlockRows], dense[kBlockRows];
};

class Pairs {
 public:
  Pairs(const Call& call, const Config& config)
      : in_cells_(in_cells(call)), rows_(in_cells_, config) {}

  // Calls `f(block)` over rows [first, last).
  template <class F>
  void for_each_block(int64_t first, int64_t last, F f) const {
    PairBlock pairs;
    rows_.for_each_block(first, last, [&](const RowBlock& block) {
      pairs.first = block.first, pairs.count = block.count;
      std::copy_n(block.offsets, block.count, pairs.cells);
      find_dense(block.first, block.count, pairs.dense);
      f(pairs);
    });
  }

  // The dense rows alone, which spares reading the indices.
  void find_dense(int64_t row, int count, int32_t* dense) const {
    if (!plan_.segments && plan_.bag == 1) return std::iota(dense, dense + count, int32_t(row));
    int64_t bag = row / plan_.bag, place = row % plan_.bag;
    const int64_t line = plan_.extent[plan_.rank - 1];  // ids have one stride for this many rows
    const bool spans_lines = line % plan_.bag;
    for (int n; count; row += n, dense += n, count -= n) {
      n = lesser<int64_t>(count, plan_.bag - place);
      if (!plan_.segments) {
        std::fill_n(dense, n, bag);
      } else if (plan_.has_offsets) {
        from_offsets(in_cells_.segments + segment_at_(row - place), place, n, bag, dense);
      } else {
        if (spans_lines) n = lesser<int64_t>(n, line - row % line);
        from_ids(in_cells_.segments + segment_at_(row), n, bag, dense);
      }
      if ((place += n) == plan_.bag) ++bag, place = 0;
    }
  }

 private:
  // The same call on a table whose cells are single elements, so that offsets count cells.
  static Call in_cells(Call call) {
    Plan& plan = call.plan;
    for (int loop = 0; loop < plan.rank; ++loop) plan.table.of[loop] /= plan.run;
    for (int c = 0; c < plan.component_count; ++c) {
      plan.components[c].stride = greater<int64_t>(plan.components[c].stride / plan.run, 1);
    }
    plan.table_size /= plan.run, plan.run = 1;
    plan.has_weights = false, plan.weight = {}, call.weights = nullptr;
    return call;
  }

  void from_ids(const int32_t* ids, int count, int64_t bag, int32_t* __restrict dense) const {
    const uint32_t segments = plan_.segments, first = bag * segments;
    const auto dense_row = [=](uint32_t id) { return id < segments ? first + id : ~0u; };
    const int64_t step = plan_.segment.of[plan_.rank - 1];
    if (step == 1) {
      for (int t = 0; t < count; ++t) dense[t] = dense_row(ids[t]);
    } else {
      for (int t = 0; t < count; ++t) dense[t] = dense_row(ids[t * step]);
    }
  }

  // It stays within the offsets and makes progress even if they are not in order.
  void from_offsets(const int32_t* offsets, int64_t place, int count, int64_t bag,
                    int32_t* dense) const {
    const int64_t segments = plan_.segments;
    int64_t next = 0;  // the first offset beyond `place`
    for (int t = 0, n; t < count; t += n, place += n) {
      if (t) ++next;
      if (next <= segments && offsets[next] <= place) next = first_beyond(offsets, next, place);
      n = next > segments ? count - t : std::clamp<int64_t>(offsets[next] - place, 1, count - t);
      std::fill_n(dense + t, n, next && next <= segments ? bag * segments + next - 1 : -1);
    }
  }

  // Doubles its step and then halves it, so that a few empty segments and a million are both quick.
  int64_t first_beyond(const int32_t* offsets, int64_t from, int64_t place) const {
    const auto is_before = [&](int64_t s) { return s <= plan_.segments && offsets[s] <= place; };
    int64_t step = 1;
    for (; is_before(from + step); step *= 2) from += step;
    while (step /= 2) from += is_before(from + step) ? step : 0;
    return from + 1;
  }

  const Call in_cells_;
  const Plan& plan_ = in_cells_.plan;
  const Rows rows_;
  const RowOffsets segment_at_{plan_, plan_.segment};
};

}  // namespace jaxgather::cpu::JG_LEVEL
