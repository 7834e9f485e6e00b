// Sums, maxima and minima by segment, from the table to the dense array or the other way.
//
// The terms are put in order and cut into tasks of equal length, whatever the segments are. A task
// finishes the segments that lie inside it. Its first and last may go on in other tasks, so it
// keeps their running results, and these are merged in order at the end. A long segment is thus
// summed in blocks, and no bit depends on the thread count.
#include "kernels/cpu/memory.h"
#include "kernels/cpu/scatter/updates.h"
#include "kernels/cpu/segments/combine.h"
#include "kernels/cpu/segments/terms.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <class Sum>
class SegmentSums {
 public:
  using Combine = void(const Operands<Sum>&, int, int, Sum*, bool);

  SegmentSums(const Call& call, const Context& context, Combine* combine)
      : call_(call), plan_(call.plan), context_(context), combine_(combine) {}

  void run() const {
    OrderedTerms terms(call_, context_);
    const int64_t task_size = segment_rows_per_task(plan_, context_.config);
    const bool is_fixed = reduces_ && !plan_.segments;
    if (!is_fixed && !terms.are_in_order(task_size)) {
      if (!plan_.segments && !terms.has_hub(most_rows_unsorted(plan_, context_.config))) {
        const bool by_section = sections_beat_buckets(plan_, context_.config);
        return (by_section ? sum_sections : sum_buckets)(call_, context_);
      }
      if (reduces_ && plan_.has_offsets) return clear_together(0, result_rows_);  // they fall
      terms.sort();
    }
    if (!has_base_) advise_huge_pages(result_, result_rows_ * row_bytes_);
    if (!has_base_ && !clears_gaps_) clear_together(0, result_rows_);

    const int64_t tasks = ceil_div(terms.size(), task_size), size = running_size(plan_);
    Sum* running = context_.workspace.take<Sum>(2 * tasks * size);
    std::vector<Edges> edges(tasks);
    parallel_for(context_.pool, tasks, [&](int64_t task, int) {
      Edges own{{-1, running + 2 * task * size}, {-1, running + (2 * task + 1) * size}};
      Operands<Sum> operands;
      terms.for_each_block(task * task_size, lesser((task + 1) * task_size, terms.size()),
                           [&](const TermBlock& block) { add_block(block, operands, own); });
      edges[task] = own;
    });
    merge_edges(edges);
  }

 private:
  struct Running {
    int64_t destination;  // -1 before it has a term
    Sum* values;
  };

  // A task's first segment, and the latest after it.
  struct Edges {
    Running first, last;
  };

  void prepare(const TermBlock& block, Operands<Sum>& operands) const {
    static constexpr Sum kOne = 1;
    const Type type = reduces_ ? plan_.table_type : plan_.dense_type;
    const int64_t run = plan_.run, item = size_of(type);
    const int count = block.count, ahead = summed_rows_ahead(run * item);
    operands.source = reduces_ ? call_.table : call_.dense, operands.source_type = type;
    operands.run = run, operands.parts = plan_.has_weights ? plan_.parts : 1;
    operands.ranking = ranking_, operands.rows = block.rows, operands.ahead = ahead;
    for (int t = 0; t < count; ++t) operands.offsets[t] = block.sources[t] * run;
    std::fill_n(operands.offsets + count, ahead, operands.offsets[count - 1]);
    for (int t = 0; t < ahead; ++t)
      prefetch_row(static_cast<char*>(operands.source) + operands.offsets[t] * item, run * item);

    operands.weights = plan_.has_weights ? static_cast<const Sum*>(call_.weights) : &kOne;
    if (!plan_.has_weights) return void(std::fill_n(operands.weight_offsets, count, 0));
    weight_at_.map(block.rows, count, operands.weight_offsets);
    if (block.rows[count - 1] - block.rows[0] == count - 1) return;  // the hardware follows these
    for (int t = 0; t < count; ++t)
      __builtin_prefetch(operands.weights + operands.weight_offsets[t]);
  }

  void add_block(const TermBlock& block, Operands<Sum>& operands, Edges& edges) const {
    prepare(block, operands);
    int starts[kBlockRows + 1], segments = 1;
    starts[0] = 0;
    for (int t = 1; t < block.count; ++t) {
      starts[segments] = t;
      segments += block.destinations[t] != block.destinations[t - 1];
    }
    starts[segments] = block.count;

    Running* open = edges.last.destination < 0 ? &edges.first : &edges.last;
    int64_t previous = open->destination;
    bool is_pending = open == &edges.last;  // whether `open` has yet to be written to the result
    for (int s = 0; s < segments; ++s) {
      const int64_t destination = block.destinations[starts[s]];
      const bool continues = destination == previous;
      if (!continues && previous >= 0) {
        if (is_pending) finish(*open);
        if (clears_gaps_ && destination > previous + 1) clear(previous + 1, destination);
        open = &edges.last, is_pending = true;
      }
      open->destination = previous = destination;
      const bool is_whole = !continues && open == &edges.last && s + 1 < segments;
      Sum* values = open->values;
      if (is_whole && is_direct_)
        values = static_cast<Sum*>(row_at(destination)), is_pending = false;
      combine_(operands, starts[s], starts[s + 1], values, continues);
    }
  }

  void merge_edges(const std::vector<Edges>& edges) const {
    Running open{-1, nullptr};
    for (const auto& [first, last] : edges) {
      if (first.destination < 0) continue;
      if (first.destination == open.destination) {
        (is_sum_ ? merge<Adding, Sum> : merge<Choosing, Sum>)(open.values, first.values, plan_.run);
      } else {
        if (open.values) finish(open);
        if (clears_gaps_) clear_together(open.destination + 1, first.destination);
        open = first;
      }
      if (last.destination >= 0) finish(open), open = last;
    }
    if (open.values) finish(open);
    if (clears_gaps_) clear_together(open.destination + 1, result_rows_);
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
    if (!is_sum_) std::transform(values, values + run, values, ranking_);
    with_numbers_as<Sum>(result_type_, row, [&](auto result) {
      if (has_base_) add_run(values, result, 0, run, Sum{1});
      round_into(values, result, 0, run);
    });
  }

  void* row_at(int64_t destination) const { return result_ + destination * row_bytes_; }

  // Rows [first, last) of the result have no term.
  void clear(int64_t first, int64_t last) const {
    std::memset(row_at(first), gives_positions(plan_) ? 0xff : 0, (last - first) * row_bytes_);
  }

  void clear_together(int64_t first, int64_t last) const {
    const int64_t rows = ceil_div(4 * context_.config.task_bytes, row_bytes_);
    if (last - first <= rows) return clear(first, last);
    parallel_for(context_.pool, ceil_div(last - first, rows), [&](int64_t task, int) {
      clear(first + task * rows, lesser(first + (task + 1) * rows, last));
    });
  }

  const Call& call_;
  const Plan& plan_;
  const Context& context_;
  Combine* const combine_;
  const bool reduces_ = context_.op == Op::kReduce, is_sum_ = plan_.reduction == Reduction::kSum;
  const bool has_base_ = !reduces_ && plan_.has_base;
  const Type result_type_ = reduces_ ? plan_.dense_type : plan_.table_type;
  char* const result_ = static_cast<char*>(reduces_ ? call_.dense : call_.table);
  const int64_t result_rows_ = result_rows(context_.op, plan_);
  const int64_t row_bytes_ = plan_.run * size_of(result_type_);
  const bool clears_gaps_ = !has_base_ && !clears_first(plan_, result_rows_);
  // Whether the registers can be stored in the result as they are.
  const bool is_direct_ = is_sum_ && !has_base_ && size_of(result_type_) == sizeof(Sum);
  const Ranking<Sum> ranking_{plan_};
  const RowOffsets weight_at_{plan_, plan_.weight};
};

}  // namespace

void sum_segments(const Call& call, const Context& context) {
  const Plan& plan = call.plan;
  const Type type = context.op == Op::kReduce ? plan.table_type : plan.dense_type;
  with_table_numbers(plan.sum_type, type, nullptr, [&](auto source) {
    using Source = decltype(source);
    const bool has_weight_each = plan.has_weights && plan.parts > 1 && plan.parts == plan.run;
    const auto chosen = plan.reduction != Reduction::kSum ? combine<Source, Choosing, false>
                        : has_weight_each                 ? combine<Source, Adding, true>
                                                          : combine<Source, Adding, false>;
    SegmentSums<typename Source::Sum>(call, context, chosen).run();
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
