// Which CPU kernel a plan gets. Nothing here looks at the thread count, so neither does the order
// in which a scatter adds.
#pragma once

#include <algorithm>

#include "kernels/cpu/memory.h"
#include "kernels/views.h"

namespace jaxgather::cpu {

struct Thresholds {
  int64_t task_bytes;    // less work than this is not worth waking a thread for
  int64_t tile_bytes;    // of sums that stay in a core's L2 cache
  int64_t cached_bytes;  // a table up to this size takes random access well
  int64_t level3_bytes;  // and up to this size it may still fit the L3 cache
  int64_t stream_bytes;  // a result this large would only flush the caches
  int64_t share_bytes;   // of updates to one tile, above which several threads take them
  int64_t short_bytes;   // a row up to this size is not worth sorting
};

inline Thresholds thresholds_of(const Plan& plan) {
  if (plan.tuning == Tuning::kMiniature) return {32, 64, 128, 512, 256, 64, 12};
  return {128 << 10, 128 << 10, 512 << 10, 32 << 20, 16 << 20, 2 << 20, 128};
}

// Along an axis that is not the last, every element is on a cache line of its own. A strip of
// columns, copied to scratch memory, fits the cache. Returns its width, or 0 if it does not pay.
inline int64_t strip_width(const Plan& plan, int item_bytes) {
  const auto along = along_axis_of(plan);
  if (!along || along->index.inner != 1 || plan.has_mask || item_bytes > 8) return 0;
  if (plan.tuning != Tuning::kDefault) return plan.tuning == Tuning::kMiniature ? 3 : 0;
  const Thresholds limits = thresholds_of(plan);
  const int64_t cached = limits.cached_bytes, line = kCacheLine / item_bytes;
  if (along->axis * along->inner * item_bytes <= cached || along->picks * 4 < along->axis) return 0;
  if (along->inner < 2 * line || along->axis * kCacheLine > 4 * cached) return 0;
  // Four lines amortise a row's page walk. A short axis takes more, up to a tile.
  const int64_t column = along->axis * kCacheLine;
  const int64_t lines =
      greater(std::clamp<int64_t>(cached / column, 1, 4), limits.tile_bytes / column);
  return lesser(lines, along->inner / (2 * line)) * line;
}

enum class GatherStrategy { kGeneral, kRows, kStrips };

inline GatherStrategy gather_strategy(const Plan& plan) {
  if (plan.tuning == Tuning::kGeneral) return GatherStrategy::kGeneral;
  return strip_width(plan, plan.item_bytes) ? GatherStrategy::kStrips : GatherStrategy::kRows;
}

inline const char* name_of(GatherStrategy strategy) {
  const char* names[] = {"general copy", "row copies", "column strips"};
  return names[static_cast<int>(strategy)];
}

// Of a row's sums, with a padded window's span taken into the row.
inline int64_t row_bytes_of(const Plan& plan) {
  return plan.run * span_of(plan).cells * size_of(plan.sum_type);
}

// Into how many shares, each with its own copy of the sums, the rows of one segment are split. The
// copies take no more memory than the dense array, and beyond two no more than a quarter of it.
inline int64_t shares_per_segment(const Plan& plan, const Segments& segments) {
  const Thresholds limits = thresholds_of(plan);
  const int64_t sum_bytes = size_of(plan.sum_type), updates = segments.rows * plan.run;
  // Otherwise ranges are better: they need no copies, and picking out their rows is cheap.
  const int64_t largest = row_bytes_of(plan) <= 16 ? limits.level3_bytes : limits.cached_bytes;
  if (segments.size * sum_bytes > largest) return 1;
  const int64_t density = updates / plan.bag / segments.size;
  const int64_t most = std::min({greater(lesser<int64_t>(density, 2), density / 4),
                                 64 / segments.count, updates * sum_bytes / limits.share_bytes});
  int64_t shares = 1;
  while (2 * shares <= most) shares *= 2;
  return shares;
}

enum class ScatterStrategy { kSegments, kBuckets, kStrips };

inline ScatterStrategy scatter_strategy(const Plan& plan) {
  if (plan.tuning == Tuning::kGeneral) return ScatterStrategy::kBuckets;
  const int sum_bytes = size_of(plan.sum_type);
  if (strip_width(plan, sum_bytes)) return ScatterStrategy::kStrips;
  const Thresholds limits = thresholds_of(plan);
  const Segments segments = segments_of(plan);
  const int64_t updates = plan.rows * plan.run;
  // Narrow types are summed in a wider copy of each segment, which few updates do not repay.
  const bool widened = plan.item_bytes != sum_bytes;
  if (widened && updates * 4 < plan.table_size) return ScatterStrategy::kBuckets;
  const bool is_small_job = plan.has_base && !widened && updates * sum_bytes <= limits.task_bytes;
  const bool is_cached = segments.size * sum_bytes <= limits.cached_bytes;
  if (is_small_job || is_cached) return ScatterStrategy::kSegments;
  // Buckets read each row from a random place, which for a short row costs what adding it to one
  // does. Beyond the L3 cache they still win for lone values, and they need no wider copy.
  const bool fits = segments.size * sum_bytes <= limits.level3_bytes;
  const int64_t row_bytes = row_bytes_of(plan);
  const bool is_direct =
      row_bytes <= limits.short_bytes && (fits || (row_bytes > sum_bytes && !widened));
  return is_direct ? ScatterStrategy::kSegments : ScatterStrategy::kBuckets;
}

inline const char* name_of(ScatterStrategy strategy) {
  const char* names[] = {"sums by segment", "sums bucketed by destination", "sums by column strip"};
  return names[static_cast<int>(strategy)];
}

}  // namespace jaxgather::cpu
