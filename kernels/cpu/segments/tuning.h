// The thresholds of the kernels that work by segment.
#pragma once

#include "kernels/cpu/counting_sort.h"
#include "kernels/cpu/tuning.h"

namespace jaxgather::cpu {

// A bag this long is split among tasks and summed in blocks, like a segment.
constexpr int kLongBag = 1024;

// Whether the plan can use the specialised loops of segments/short_rows.h.
inline bool has_short_rows(const Plan& plan) {
  const auto is_like_sums = [&](Type type) {
    return size_of(type) == size_of(plan.sum_type) && is_integer(type) == is_integer(plan.sum_type);
  };
  return plan.run <= kShortRowLength && plan.parts == 1 && plan.reduction == Reduction::kSum &&
         plan.match == Match::kNone && is_like_sums(plan.table_type) &&
         is_like_sums(plan.dense_type);
}

// Whether it takes the extremes or the products of floats of which no mask or index drops any.
// Those loops take these too.
inline bool has_stored_scalars(const Plan& plan) {
  return plan.run == 1 && plan.reduction != Reduction::kSum && !gives_positions(plan) &&
         !plan.component_count && !plan.has_mask && !is_integer(plan.sum_type) &&
         plan.table_type == plan.sum_type && plan.dense_type == plan.sum_type;
}

// Whether the plan's rows are those of its table in order, as in the gradient of `segment_reduce`.
inline bool has_own_rows(const Plan& plan) {
  int64_t size = plan.run;
  for (int d = plan.rank - 1; d >= 0; size *= plan.extent[d--]) {
    if (plan.table.of[d] != size) return false;
  }
  return !plan.component_count;
}

// Short rows are converted many at a time, in a buffer of this many sums in the L1 cache.
constexpr int kCollectedSums = 2048;
constexpr int kLongestCollectedRow = 16, kLongestCollectedRareRow = kCollectedSums;  // elements

// Each task keeps two rows of sums, so the number of tasks is capped.
constexpr int kMostSegmentTasks = 256;
constexpr int kLeastSegmentTaskRows = 8;

inline int64_t segment_rows_per_task(const Plan& plan, const Config& config) {
  const int64_t cost = greater<int64_t>(plan.run * plan.item_bytes, kLeastSummedRowCost);
  return std::max({2 * config.task_bytes / cost, ceil_div(plan.rows, kMostSegmentTasks),
                   int64_t{kLeastSegmentTaskRows}});
}

inline int64_t result_rows(Op op, const Plan& plan) {
  return op == Op::kReduce ? dense_rows(plan) : plan.table_size / plan.run;
}

inline bool is_always_in_order(Op op, const Plan& plan) {
  return op == Op::kReduce && (!plan.segments || plan.has_offsets);
}

// If many rows of the result may be empty, all threads clear it first. Otherwise each task clears
// the few that it passes.
inline bool clears_first(const Plan& plan, int64_t result_rows) {
  return 3 * result_rows > plan.rows;
}

constexpr int kShortSegment = 16;  // with fewer terms, the loop's exit is often mispredicted

// Finding short segments of tiny rows costs more than adding each row where it belongs. So a plain
// scatter that is sorted is just split into tasks at segment boundaries.
inline bool splitting_pays(const Plan& plan) {
  return !plan.segments && !is_widened(plan) && row_bytes_of(plan) <= 2 * kTinyRowBytes &&
         plan.rows < kShortSegment * (plan.table_size / plan.run);
}

inline Digits digits_for(int64_t keys, const Config& config) {
  return Digits(bit_width(greater<int64_t>(keys - 1, 1)), config.digit_bits);
}

inline int64_t most_sort_parts(int64_t sorted_bytes, const Config& config) {
  return std::clamp<int64_t>(sorted_bytes / config.task_bytes, 1, kMostSortParts);
}

// The result of a sum by segment, in tiles of `1 << shift` rows.
struct SegmentTiles {
  int shift;
  int64_t size, count;
  int64_t terms_per_partial;  // how many of the rows added to a tile make one partial sum

  // Tiles that stay in the L2 cache, with enough partial sums to keep even a hot row's sum
  // accurate.
  static SegmentTiles cached(Op op, const Plan& plan, const Config& config) {
    const int64_t rows = result_rows(op, plan), row_bytes = plan.run * size_of(plan.sum_type);
    const int64_t tile_rows = greater<int64_t>(config.tile_bytes / row_bytes, 1);
    const int shift = stays_cached(rows * row_bytes, config) ? 31 : 63 - __builtin_clzll(tile_rows);
    const int64_t size = lesser(int64_t{1} << shift, rows) * plan.run;
    const int64_t terms = greater(ceil_div(config.hub_rows, 4), size * size_of(plan.sum_type) / 8);
    return {shift, size, ceil_div(rows, int64_t{1} << shift), terms};
  }

  // The whole result as one tile, which needs no sort. Each partial sum must be cleared and merged,
  // so they are few.
  static SegmentTiles one(Op op, const Plan& plan, const Config& config) {
    const int64_t rows = result_rows(op, plan);
    const int64_t partials =
        std::clamp<int64_t>(plan.rows / rows / kShortSegment, 2, kMostPartials);
    return {31, rows * plan.run, 1, greater(ceil_div(config.hub_rows, 4), plan.rows / partials)};
  }
};

// Tiny rows are added to a result in the L3 cache in less time than one pass of a sort takes.
inline bool one_tile_pays(Op op, const Plan& plan, const Config& config) {
  const int64_t rows = result_rows(op, plan), row_bytes = plan.run * size_of(plan.sum_type);
  const int item_bytes = op == Op::kReduce ? size_of(plan.dense_type) : plan.item_bytes;
  return item_bytes == size_of(plan.sum_type) && row_bytes <= 2 * kTinyRowBytes &&
         plan.rows >= rows / 2 && rows * row_bytes <= config.l3_cache_bytes / 4;
}

inline bool can_add_by_tile(Op op, const Plan& plan) {
  return plan.reduction == Reduction::kSum && plan.match == Match::kNone && !plan.capacity &&
         !is_always_in_order(op, plan);
}

// Whether adding into tiles beats the further passes of a full sort. Long rows hide those passes.
inline bool tiles_pay(Op op, const Plan& plan, const Config& config) {
  if (!can_add_by_tile(op, plan)) return false;
  const int64_t rows = result_rows(op, plan), count = SegmentTiles::cached(op, plan, config).count;
  const bool is_short = plan.run * size_of(plan.sum_type) <= 4 * config.short_row_bytes;
  return one_tile_pays(op, plan, config) ||
         (plan.rows >= rows && is_short && count <= int64_t{1} << config.digit_bits &&
          (count == 1 || digits_for(rows, config).passes > 1));
}

// The section and bucket kernels add serially, which makes a long float sum inaccurate. They are
// used only if no row of the table gets more than this many updates.
inline int64_t most_serial_terms(Kernel kernel, const Plan& plan, const Config& config) {
  if (is_integer(plan.sum_type)) return plan.rows;
  const bool has_partials = kernel == Kernel::kSegmentsElseSections;
  return config.hub_rows *
         (has_partials ? partials_per_section(plan, config, sections_of(plan)) : 1);
}

inline Kernel fastest_for_long_sums(Op op, const Plan& plan, const Config& config) {
  return tiles_pay(op, plan, config) ? Kernel::kSegmentsElseTiles : Kernel::kSegmentSums;
}

}  // namespace jaxgather::cpu
