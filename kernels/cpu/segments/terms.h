// The terms of a sum by segment, in the order of their destinations. Rows that are already in that
// order are read in place. Others are sorted, stably, so that the plan alone fixes the order.
#pragma once

#include <atomic>
#include <unordered_map>
#include <utility>

#include "kernels/cpu/counting_sort.h"
#include "kernels/cpu/segments/pairs.h"
#include "kernels/cpu/segments/tuning.h"

namespace jaxgather::cpu::JG_LEVEL {

// As `Term`, with an array for each field.
struct TermBlock {
  int count;
  int32_t destinations[kBlockRows], sources[kBlockRows], rows[kBlockRows];
};

inline bool any_decrease(const int32_t* values, int count) {
  int decreases = 0;
  for (int t = 1; t < count; ++t) decreases |= values[t] < values[t - 1];
  return decreases;
}

class OrderedTerms {
 public:
  OrderedTerms(const Call& call, const Context& context)
      : plan_(call.plan), context_(context), pairs_(call, context.config), weights_(call.weights) {}

  // The number of the plan's rows, or after a sort the number of terms that were not dropped.
  int64_t size() const { return size_; }

  // The plan's rows in their original order, or null once the terms have been sorted.
  const Pairs* in_place() const { return sorted_ ? nullptr : &pairs_; }

  // Whether `Term::row` holds the bits of the term's weight instead of a row number. Sorted rows
  // would otherwise have to fetch their weights from all over the array.
  bool carry_weights() const { return carry_weights_; }

  // Whether the destinations never decrease. It stops at the first decrease.
  bool are_in_order(int64_t task_rows) const {
    const int64_t tasks = ceil_div(plan_.rows, task_rows);
    std::vector<std::pair<int32_t, int32_t>> ranges(tasks);
    std::atomic<bool> decreases{false};
    const auto check = [&](int64_t task, int) {
      uint32_t least = INT32_MAX;
      int32_t greatest = -1, destinations[kBlockRows];
      const int64_t last = lesser((task + 1) * task_rows, plan_.rows);
      for (int64_t row = task * task_rows; row < last && !decreases; row += kBlockRows) {
        const int count = lesser<int64_t>(kBlockRows, last - row);
        find_destinations(row, count, destinations);
        for (int t = 0; t < count; ++t) least = lesser<uint32_t>(least, destinations[t]);
        if (!ascends_from(greatest, destinations, count)) decreases = true;
      }
      ranges[task] = {least, greatest};
    };
    check(0, 0);  // unsorted input usually shows here, before another thread could wake
    if (!decreases)
      parallel_for(context_.pool, tasks - 1, [&](int64_t t, int) { check(t + 1, 0); });
    int32_t greatest = -1;
    for (const auto& [low, high] : ranges) {
      if (low < greatest) return false;
      greatest = greater(greatest, high);
    }
    return !decreases;
  }

  // For a sorted scatter: split points at segment boundaries about `task_rows` apart, and one at
  // each end.
  std::vector<SplitPoint> split_points(int64_t task_rows) const {
    constexpr int kStep = 32;
    std::vector<SplitPoint> found{{0, 0}};
    int32_t before = -1, destinations[kStep];
    for (int64_t row = task_rows; row < plan_.rows;) {
      const int count = lesser<int64_t>(kStep, plan_.rows - row);
      find_destinations(row, count, destinations);
      int t = 0;
      for (; t < count && (before < 0 || destinations[t] <= before); ++t)
        before = greater(before, destinations[t]);
      row += t;
      if (t == count) continue;
      found.push_back({row, destinations[t] * plan_.run});
      row += task_rows, before = -1;
    }
    found.push_back({plan_.rows, plan_.table_size});
    return found;
  }

  // Whether one destination has more than about `most` rows, by an evenly spaced sample.
  bool has_hot_row(int64_t most) const {
    if (plan_.rows <= most) return false;
    constexpr int64_t kHits = 16;
    const int64_t step = most / kHits | 1;  // odd, since data often repeats at a power of two
    std::unordered_map<int32_t, int> hits;
    for (int64_t row = 0; row < plan_.rows; row += step) {
      int32_t destination;
      find_destinations(row, 1, &destination);
      if (destination >= 0 && ++hits[destination] > kHits) return true;
    }
    return false;
  }

  // A radix sort, least digit first.
  void sort() {
    const Digits digits = digits_for(result_rows(context_.op, plan_), context_.config);
    const int values = 1 << digits.bits;
    CountingSort<int32_t> sort(context_.pool, context_.workspace, parts_, values);
    Term* buffers[2] = {};
    for (int pass = 0; pass < digits.passes; ++pass)
      sort_by_digit(sort, pass * digits.bits, values - 1, buffers[pass % 2]);
  }

  // After `sort`: lists the distinct destinations, and replaces each term's destination by its
  // position in that list. Terms beyond the list's capacity are dropped.
  void number_distinct(int32_t* distinct) {
    const int64_t capacity = plan_.capacity;
    int64_t place = -1, t = 0;
    for (int32_t before = -1; t < size_; ++t) {
      const int32_t destination = sorted_[t].destination;
      place += destination != std::exchange(before, destination);
      if (place == capacity) break;
      distinct[place] = destination, sorted_[t].destination = place;
    }
    size_ = t;
    std::fill(distinct + lesser(place + 1, capacity), distinct + capacity,
              result_rows(context_.op, plan_));
  }

  CountingSort<int32_t> sort_by_tile(const SegmentTiles& tiles) {
    CountingSort<int32_t> sort(context_.pool, context_.workspace, parts_, tiles.count);
    Term* buffer = nullptr;
    sort_by_digit(sort, tiles.shift, -1, buffer);
    return sort;
  }

  // Calls `f(block)` over [first, last), without the rows that are dropped.
  template <class F>
  void for_each_block(int64_t first, int64_t last, F f) const {
    TermBlock terms;
    const auto put = [&](int t, Term term) JG_INLINED {
      terms.destinations[t] = term.destination, terms.sources[t] = term.source;
      terms.rows[t] = term.row;
    };
    if (sorted_) {
      for (; first < last; first += terms.count) {
        const int count = terms.count = lesser(context_.config.block_rows, last - first);
        for (int t = 0; t < count; ++t) put(t, sorted_[first + t]);
        f(terms);
      }
      return;
    }
    pairs_.for_each_block(first, last, [&](const PairBlock& pairs) {
      const bool reduces = context_.op == Op::kReduce;
      const int32_t *to = reduces ? pairs.dense : pairs.cells, row = pairs.first;
      const int32_t* from = reduces ? pairs.cells : pairs.dense;
      int count = pairs.count, signs = 0;
      for (int t = 0; t < count; ++t) put(t, {to[t], from[t], row + t}), signs |= to[t] | from[t];
      if (signs < 0) {
        count = 0;
        for (int t = 0; t < pairs.count; ++t) {
          put(count, {to[t], from[t], row + t});
          count += (to[t] | from[t]) >= 0;
        }
      }
      if ((terms.count = count)) f(terms);
    });
  }

 private:
  // One pass of the radix sort. Each thread gets equally many terms, whatever their destinations.
  void sort_by_digit(CountingSort<int32_t>& sort, int shift, int mask, Term*& to) {
    carry_weights_ = plan_.has_weights && plan_.parts == 1 && plan_.reduction == Reduction::kSum &&
                     size_of(plan_.sum_type) == sizeof(Term::row);
    const int64_t part_size = ceil_div(size_, parts_);
    sort.run(to, [&](int64_t part, auto is_placing, auto f) {
      for_each_term<is_placing>(part * part_size, lesser((part + 1) * part_size, size_),
                                [=](Term term)
                                    JG_INLINED { f(term.destination >> shift & mask, term); });
    });
    sorted_ = to, size_ = sort.size();
  }

  // `Term::row` is valid only with `kWithRow`.
  template <bool kWithRow, class F>
  JG_INLINE void for_each_term(int64_t first, int64_t last, F f) const {
    if (const Term* sorted = sorted_) {
      for (int64_t t = first; t < last; ++t) f(sorted[t]);
      return;
    }
    pairs_.for_each_block(first, last, [&, f](const PairBlock& pairs) {
      const bool reduces = context_.op == Op::kReduce;
      const int32_t *to = reduces ? pairs.dense : pairs.cells,
                    *from = reduces ? pairs.cells : pairs.dense;
      const int count = pairs.count;
      int32_t rows[kBlockRows];
      if (kWithRow && carry_weights_) {
        weight_at_.read(weights_, pairs.first, count, rows);
      } else if (kWithRow) {
        std::iota(rows, rows + count, int32_t(pairs.first));
      }
      for (int t = 0; t < count; ++t) {
        if ((to[t] | from[t]) >= 0) f(Term{to[t], from[t], kWithRow ? rows[t] : 0});
      }
    });
  }

  void find_destinations(int64_t row, int count, int32_t* destinations) const {
    if (context_.op == Op::kReduce) return pairs_.find_dense(row, count, destinations);
    pairs_.for_each_cell_block(row, row + count, [&](const CellBlock& block) {
      std::copy_n(block.cells, block.count, destinations + (block.first - row));
    });
  }

  // Whether the values ascend from `greatest`, ignoring negative ones. Updates `greatest`.
  static bool ascends_from(int32_t& greatest, const int32_t* values, int count) {
    const bool decreases = values[0] < greater(greatest, 0) || any_decrease(values, count);
    if (!decreases) return greatest = values[count - 1], true;
    for (int t = 0; t < count; ++t) {
      if (values[t] >= 0 && values[t] < greatest) return false;
      greatest = greater(greatest, values[t]);
    }
    return true;
  }

  const Plan& plan_;
  const Context& context_;
  const Pairs pairs_;
  const void* const weights_;
  const RowOffsets weight_at_{plan_, plan_.weight};
  const int64_t parts_ =
      worker_count(context_.pool, most_sort_parts(plan_.rows * sizeof(Term), context_.config));
  int64_t size_ = plan_.rows;
  bool carry_weights_ = false;
  Term* sorted_ = nullptr;
};

}  // namespace jaxgather::cpu::JG_LEVEL
