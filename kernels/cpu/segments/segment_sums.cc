// Sums, products and extremes by segment, from the table to the dense array or the other way.
//
// Each row of the plan is one `Term`. The terms are ordered by destination and divided into tasks
// of equal length, regardless of segment boundaries. A task finishes the segments that lie inside
// it. Its first and last segments may continue in other tasks, so it keeps their running results,
// and these are merged in order at the end. A long segment is thus summed in blocks, and no bit
// depends on the thread count.
//
// Terms that are out of order are sorted, unless the kernel names another way to add them. For a
// compact table they are always sorted, which finds its rows.
#include "kernels/cpu/memory.h"
#include "kernels/cpu/scatter/tiles.h"
#include "kernels/cpu/scatter/updates.h"
#include "kernels/cpu/segments/combine.h"
#include "kernels/cpu/segments/short_rows.h"
#include "kernels/cpu/segments/terms.h"
#include "kernels/cpu/segments/tuning.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <class Sum>
class SegmentSums {
 public:
  using Combine = void(const Operands<Sum>&, SegmentGroup<Sum>);
  using AddEach = void(const Operands<Sum>&, int, int, const int32_t*, int32_t, Sum*);

  SegmentSums(const Call& call, const Context& context, Combine* combine, AddEach* add_each)
      : call_(call), plan_(call.plan), context_(context), combine_(combine), add_each_(add_each) {}

  void run() const {
    OrderedTerms terms(call_, context_);
    if (plan_.capacity) {
      terms.sort();
      terms.number_distinct(call_.distinct);
      return add_in_order(terms);
    }
    if (is_short_ && !reduces_ && has_own_rows(plan_)) return add_to_own_rows(*terms.in_place());
    if (is_always_in_order(context_.op, plan_)) {
      const bool decreases = plan_.has_offsets && terms.in_place()->offsets_decrease();
      return decreases ? clear_in_parallel(0, result_rows_) : add_in_order(terms);
    }
    if (!terms.are_in_order(task_size_)) return add_out_of_order(terms, context_.kernel);
    if (splitting_pays(plan_) && !terms.has_hot_row(config_.hub_rows))
      return sum_presorted(call_, context_, terms.split_points(task_size_));
    add_in_order(terms);
  }

 private:
  struct Running {
    int64_t destination;  // -1 before it has a term
    Sum* values;
  };

  // The running results of a task's first segment and of the last one that it has reached.
  struct Edges {
    Running first, last;
  };

  void add_to_own_rows(const Pairs& pairs) const {
    if (!has_base_) clear_in_parallel(0, result_rows_);
    parallel_for(context_.pool, ceil_div(plan_.rows, task_size_), [&](int64_t task, int) {
      with_short_rows<Sum>(call_, context_.op, pairs, [&](const auto& rows) {
        rows.add_each(task * task_size_, lesser((task + 1) * task_size_, plan_.rows),
                      reinterpret_cast<Sum*>(result_));
      });
    });
  }

  void add_out_of_order(OrderedTerms& terms, Kernel kernel) const {
    if (kernel == Kernel::kSegmentSums) return terms.sort(), add_in_order(terms);
    if (kernel == Kernel::kSegmentsElseTiles) return add_by_tile(terms);
    if (terms.has_hot_row(most_serial_terms(kernel, plan_, config_)))
      return add_out_of_order(terms, fastest_for_long_sums(context_.op, plan_, config_));
    (kernel == Kernel::kSegmentsElseSections ? sum_sections : sum_buckets)(call_, context_);
  }

  void add_in_order(const OrderedTerms& terms) const {
    if (!has_base_) advise_huge_pages(result_, result_rows_ * row_bytes_);
    if (!has_base_ && !clears_gaps_) clear_in_parallel(0, result_rows_);

    const int64_t tasks = ceil_div(terms.size(), task_size_), size = running_size(plan_);
    Sum* running = context_.workspace.take<Sum>(2 * tasks * size);
    std::vector<Edges> edges(tasks);
    parallel_for(context_.pool, tasks, [&](int64_t task, int) {
      Edges own{{-1, running + 2 * task * size}, {-1, running + (2 * task + 1) * size}};
      const int64_t first = task * task_size_, last = lesser(first + task_size_, terms.size());
      if (is_short_ && terms.in_place()) {
        with_short_rows<Sum>(call_, context_.op, *terms.in_place(),
                             [&](const auto& rows) { add_runs(rows, first, last, own); });
      } else if (has_stored_scalars(plan_) && terms.in_place()) {
        if constexpr (std::is_floating_point_v<Sum>) {
          const Pairs& pairs = *terms.in_place();
          is_product_ ? add_runs(ShortRows<Sum, 1, Multiplying>(call_, context_.op, pairs), first,
                                 last, own)
                      : add_runs(ShortRows<Sum, 1, Maximising>(call_, context_.op, pairs), first,
                                 last, own);
        }
      } else {
        Operands<Sum> operands;
        terms.for_each_block(first, last, [&](const TermBlock& block) {
          prepare(block, terms.carry_weights(), operands);
          add_block(block, operands, own);
        });
      }
      edges[task] = own;
    });
    merge_edges(edges);
  }

  void prepare(const TermBlock& block, bool carries_weights, Operands<Sum>& operands) const {
    static constexpr Sum kOne = 1;
    const Type type = reduces_ ? plan_.table_type : plan_.dense_type;
    const int64_t run = plan_.run, item = size_of(type);
    const int count = block.count, ahead = summed_rows_ahead(run * item);
    operands.source = reduces_ ? call_.table : call_.dense, operands.source_type = type;
    operands.source_keys = static_cast<const Sum*>(reduces_ ? call_.table_keys : call_.dense_keys);
    operands.result_keys = static_cast<const Sum*>(reduces_ ? call_.dense_keys : call_.table_keys);
    operands.run = run, operands.parts = plan_.has_weights ? plan_.parts : 1;
    operands.ranking = ranking_, operands.rows = block.rows, operands.ahead = ahead;
    const int64_t part_bytes = run / operands.parts * item;
    operands.straddles = reinterpret_cast<std::uintptr_t>(operands.source) % kCacheLine ||
                         (part_bytes % kCacheLine && kCacheLine % part_bytes);
    for (int t = 0; t < count; ++t) operands.offsets[t] = block.sources[t] * run;
    std::fill_n(operands.offsets + count, ahead, operands.offsets[count - 1]);
    for (int t = 0; t < ahead; ++t)
      prefetch_row(static_cast<char*>(operands.source) + operands.offsets[t] * item, run * item);

    operands.weights = plan_.has_weights ? static_cast<const Sum*>(call_.weights) : &kOne;
    if (!plan_.has_weights) return void(std::fill_n(operands.weight_offsets, count, 0));
    if (carries_weights) {
      operands.weights = reinterpret_cast<const Sum*>(block.rows);
      return std::iota(operands.weight_offsets, operands.weight_offsets + count, 0);
    }
    weight_at_.map(block.rows, count, operands.weight_offsets);
    // The hardware prefetches these.
    if (block.rows[count - 1] - block.rows[0] == count - 1) return;
    for (int t = 0; t < count; ++t)
      __builtin_prefetch(operands.weights + operands.weight_offsets[t]);
  }

  void add_block(const TermBlock& block, Operands<Sum>& operands, Edges& edges) const {
    Runs runs;
    runs.find(block.destinations, block.count);
    const int segments = runs.count, *starts = runs.starts;
    const auto destination = [&](int s) -> int64_t { return runs.destinations[s]; };
    const bool are_short = may_add_each_ && block.count < kShortSegment * segments &&
                           destination(segments - 1) - destination(0) < 2 * block.count;
    Running* open = edges.last.destination < 0 ? &edges.first : &edges.last;
    for (int s = 0; s < segments; ++s) {
      const bool continues = destination(s) == open->destination;
      if (!continues && open->destination >= 0) {
        if (open == &edges.last) finish(*open);
        clear_gap(open->destination, destination(s));
        open = &edges.last;
        // All but the block's last segment are whole, and need no running result.
        if (are_short && s + 1 < segments) {
          add_short_segments(block, operands, starts[s], starts[segments - 1]);
          s = segments - 1;
        }
        for (int n; is_direct_ && s + 1 < segments; s += n) {
          n = lesser(segments - 1 - s, kGroupedSegments);
          for (int k = s; k < s + n; ++k) clear_gap(destination(k), destination(k + 1));
          combine_(operands, {n, starts + s, block.destinations, reinterpret_cast<Sum*>(result_),
                              plan_.run, has_base_});
        }
      }
      open->destination = destination(s);
      combine_(operands, {1, starts + s, block.destinations, open->values, 0, continues});
    }
  }

  template <int kRun, class Fold>
  void add_runs(const ShortRows<Sum, kRun, Fold>& rows, int64_t first, int64_t last,
                Edges& edges) const {
    rows.sum_runs(first, last,
                  [&](const SummedBlock<Sum>& block) { place_sums<kRun, Fold>(block, edges); });
  }

  template <int kRun, class Fold>
  void place_sums(const SummedBlock<Sum>& block, Edges& edges) const {
    Running* open = edges.last.destination < 0 ? &edges.first : &edges.last;
    int64_t destination = open->destination;
    Sum total[kRun], *const result = reinterpret_cast<Sum*>(result_);
    std::fill_n(total, kRun, Sum(Fold::kIdentity));
    if (destination >= 0) std::copy_n(open->values, kRun, total);
    for (int s = 0, count = block.runs.count; s < count; ++s) {
      const int64_t next = block.runs.destinations[s];
      if (next < 0) continue;
      if (next != destination && destination >= 0) {
        const bool is_first = open == &edges.first;
        Sum* row = is_first ? open->values : result + destination * kRun;
        for (int c = 0; c < kRun; ++c)
          row[c] = has_base_ && !is_first ? row[c] + total[c] : total[c];
        if (std::is_same_v<Fold, Maximising> && !is_first) *row = ranking_(*row);
        if (is_first) open->destination = destination, open = &edges.last;
        clear_gap(destination, next);
        std::fill_n(total, kRun, Sum(Fold::kIdentity));
      }
      destination = next;
      for (int c = 0; c < kRun; ++c) total[c] = Fold::of(total[c], block.sums[s * kRun + c]);
    }
    open->destination = destination;
    std::copy_n(total, kRun, open->values);
  }

  // Sums the whole segments of terms [begin, end), and zeroes the empty rows after each. It adds
  // each term in memory, which needs no branch at a segment's end, and rounds many rows at once.
  void add_short_segments(const TermBlock& block, const Operands<Sum>& operands, int begin,
                          int end) const {
    alignas(kCacheLine) Sum collected[kCollectedSums];
    const int32_t* to = block.destinations;
    const int64_t run = plan_.run, step = kCollectedSums / run;
    for (int64_t row = to[begin]; row < to[end]; row += step) {
      const int64_t rows = lesser(step, to[end] - row);
      const int next = std::lower_bound(to + begin, to + end, row + rows) - to;
      Sum* sums = is_direct_ ? static_cast<Sum*>(row_at(row)) : collected;
      std::fill_n(sums, rows * run, Sum{0});
      add_each_(operands, std::exchange(begin, next), next, to, row, sums);
      if (!is_direct_) round_into(sums, result_type_, result_, row * run, rows * run);
    }
  }

  void add_by_tile(OrderedTerms& terms) const {
    const bool is_one =
        one_tile_pays(context_.op, plan_, config_) && !terms.has_hot_row(config_.hub_rows);
    const auto tiles =
        (is_one ? SegmentTiles::one : SegmentTiles::cached)(context_.op, plan_, config_);
    const auto sort = tiles.count > 1 ? std::optional(terms.sort_by_tile(tiles)) : std::nullopt;
    const int64_t size = result_rows_ * plan_.run;
    const auto tile = [&](int64_t t) {
      const int64_t first = sort ? sort->begin(t) : 0, last = sort ? sort->end(t) : plan_.rows;
      const int64_t begin = t * tiles.size;
      const int64_t partials = greater<int64_t>((last - first) / tiles.terms_per_partial, 1);
      return Tile{begin, lesser(tiles.size, size - begin), first, last, partials};
    };
    const auto add = [&](const Tile& tile, Sum* sums) {
      if (is_short_ && terms.in_place()) {
        return with_short_rows<Sum>(call_, context_.op, *terms.in_place(), [&](const auto& rows) {
          rows.add_each(tile.first, tile.last, sums);
        });
      }
      const int32_t first_row = tile.begin / plan_.run;
      Operands<Sum> operands;
      terms.for_each_block(tile.first, tile.last, [&](const TermBlock& block) {
        prepare(block, terms.carry_weights(), operands);
        add_each_(operands, 0, block.count, block.destinations, first_row, sums);
      });
    };
    Call into = call_;  // with the result as its table
    into.table = result_, into.plan.table_type = result_type_, into.plan.table_size = size;
    into.plan.item_bytes = size_of(result_type_), into.plan.has_base = has_base_;
    if (!has_base_) advise_huge_pages(result_, result_rows_ * row_bytes_);
    const int64_t cost = plan_.rows * greater<int64_t>(row_bytes_, kLeastSummedRowCost);
    TileSums<Sum>(into, context_, {tiles.count, tiles.size, false, cost, tile, add}).run();
  }

  void merge_edges(const std::vector<Edges>& edges) const {
    Running open{-1, nullptr};
    for (const auto& [first, last] : edges) {
      if (first.destination < 0) continue;
      if (first.destination == open.destination) {
        (is_sum_       ? merge<SumAccumulator, Sum>
         : is_product_ ? merge<ProductAccumulator, Sum>
                       : merge<ExtremeAccumulator, Sum>)(open.values, first.values, plan_.run);
      } else {
        if (open.values) finish(open);
        if (clears_gaps_) clear_in_parallel(open.destination + 1, first.destination);
        open = first;
      }
      if (last.destination >= 0) finish(open), open = last;
    }
    if (open.values) finish(open);
    if (clears_gaps_) clear_in_parallel(open.destination + 1, result_rows_);
  }

  void finish(const Running& running) const {
    Sum* values = running.values;
    void* row = row_at(running.destination);
    const int64_t run = plan_.run;
    if (gives_positions(plan_)) {
      const int32_t first = running.destination / plan_.segments * plan_.bag;
      for (int64_t i = 0; i < run; ++i)
        static_cast<int32_t*>(row)[i] = load<PositionAs<Sum>>(values + run + i) - first;
      return;
    }
    if (!is_sum_ && !is_product_) std::transform(values, values + run, values, ranking_);
    with_numbers_as<Sum>(result_type_, row, [&](auto result) {
      if (has_base_) add_run(values, result, 0, run, Sum{1});
      round_into(values, result, 0, run);
    });
  }

  void* row_at(int64_t destination) const { return result_ + destination * row_bytes_; }

  // Writes the result of an empty segment to rows [first, last).
  void clear(int64_t first, int64_t last) const {
    if (is_product_) {
      for (int64_t row = first; row < last; ++row)
        round_into(ones_.data(), result_type_, result_, row * plan_.run, plan_.run);
      return;
    }
    std::memset(row_at(first), gives_positions(plan_) ? 0xff : 0, (last - first) * row_bytes_);
  }

  void clear_gap(int64_t before, int64_t after) const {
    if (clears_gaps_ && after > before + 1) clear(before + 1, after);
  }

  void clear_in_parallel(int64_t first, int64_t last) const {
    const int64_t rows = ceil_div(4 * config_.task_bytes, row_bytes_);
    if (last - first <= rows) return clear(first, last);
    parallel_for(context_.pool, ceil_div(last - first, rows), [&](int64_t task, int) {
      clear(first + task * rows, lesser(first + (task + 1) * rows, last));
    });
  }

  const Call& call_;
  const Plan& plan_;
  const Context& context_;
  Combine* const combine_;
  AddEach* const add_each_;
  const Config& config_ = context_.config;
  const int64_t task_size_ = segment_rows_per_task(plan_, config_);
  const bool reduces_ = context_.op == Op::kReduce, is_sum_ = plan_.reduction == Reduction::kSum;
  const bool is_product_ = plan_.reduction == Reduction::kProduct;
  const std::vector<Sum> ones_ = std::vector<Sum>(is_product_ ? plan_.run : 0, 1);
  const bool has_base_ = !reduces_ && plan_.has_base;
  const Type result_type_ = reduces_ ? plan_.dense_type : plan_.table_type;
  char* const result_ = static_cast<char*>(reduces_ ? call_.dense : call_.table);
  const int64_t result_rows_ = plan_.capacity ? plan_.capacity : result_rows(context_.op, plan_);
  const int64_t row_bytes_ = plan_.run * size_of(result_type_);
  const bool clears_gaps_ = plan_.capacity || (!has_base_ && !clears_first(plan_, result_rows_));
  // Whether the accumulators can be stored to the result with no conversion.
  const bool is_direct_ = is_sum_ && size_of(result_type_) == sizeof(Sum);
  const bool may_add_each_ = add_each_ && is_sum_ && !has_base_ &&
                             plan_.run <= (is_direct_ ? 2 : 8) * kCacheLine / int{sizeof(Sum)};
  const bool is_short_ = has_short_rows(plan_);
  const Ranking<Sum> ranking_{plan_};
  const RowOffsets weight_at_{plan_, plan_.weight};
};

template <class Sum>
void sum_matching(const Call& call, const Context& context) {
  const Match match = call.plan.match;
  const auto chosen = match == Match::kCount    ? combine_matching<Sum, Match::kCount>
                      : match == Match::kSelect ? combine_matching<Sum, Match::kSelect>
                                                : combine_matching<Sum, Match::kMultiply>;
  SegmentSums<Sum>(call, context, chosen, nullptr).run();
}

}  // namespace

void sum_segments(const Call& call, const Context& context) {
  const Plan& plan = call.plan;
  if (plan.match != Match::kNone)
    return (plan.sum_type == Type::kF32 ? sum_matching<float> : sum_matching<double>)(call,
                                                                                      context);
  const Type type = context.op == Op::kReduce ? plan.table_type : plan.dense_type;
  with_table_numbers(plan.sum_type, type, nullptr, [&](auto source) {
    using Source = decltype(source);
    const bool has_weight_per_column = plan.has_weights && plan.parts > 1 && plan.parts == plan.run;
    const auto chosen =
        plan.reduction == Reduction::kProduct ? combine<Source, ProductAccumulator, false>
        : plan.reduction != Reduction::kSum   ? combine<Source, ExtremeAccumulator, false>
        : has_weight_per_column               ? combine<Source, SumAccumulator, true>
                                              : combine<Source, SumAccumulator, false>;
    SegmentSums<typename Source::Sum>(
        call, context, chosen,
        has_weight_per_column ? add_each<Source, true> : add_each<Source, false>)
        .run();
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
