#include "kernels/cpu/workspace.h"

#include <new>
#include <utility>

#include "kernels/cpu/memory.h"
#include "kernels/cpu/segments/tuning.h"

namespace jaxgather::cpu {

void* Workspace::take_bytes(int64_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  void* taken = next_ ? std::align(kCacheLine, bytes, next_, left_) : nullptr;
  if (taken) next_ = static_cast<char*>(taken) + bytes, left_ -= bytes;
  if (!taken) heap_bytes_ += bytes;
  const bool recycles = bytes < recyclable_;
  if (recycles) recyclable_ -= bytes;
  if (!taken || recycles) {
    size_t room = bytes + kCacheLine;
    taken = from_heap_.emplace_back(std::malloc(room), &std::free).get();
    if (!taken) throw std::bad_alloc();
    std::align(kCacheLine, bytes, taken, room);
  }
  advise_huge_pages(taken, bytes);
  return taken;
}

namespace {

// Adds the most that aligning an allocation can waste.
constexpr int64_t padded(int64_t bytes) { return bytes + kCacheLine; }

// Scratch that each thread has for itself. Up to `undeclared_bytes` of it comes from the heap.
int64_t for_each_thread(int64_t bytes, int64_t tasks, const Config& config) {
  if (bytes <= config.undeclared_bytes) return 0;
  return lesser<int64_t>(tasks, kWorkspaceThreads) * padded(bytes);
}

int64_t strip_bytes(const Plan& plan, const Config& config, int item_bytes) {
  const AlongAxis along = *along_axis_of(plan);
  const int64_t width = strip_width(along, config, item_bytes);
  const int64_t tasks = along.outer * ceil_div(along.inner, width);
  return for_each_thread(along.axis * width * item_bytes, tasks, config);
}

int64_t section_bytes(const Plan& plan, const Config& config) {
  const Sections sections = sections_of(plan);
  const int64_t sum_bytes = size_of(plan.sum_type);
  const int64_t partials = partials_per_section(plan, config, sections);
  // However a section is divided into ranges, their padded sums take no more than this.
  const int64_t one = (sections.size + 2 * kMostRanges * kCacheLine) * sum_bytes;
  if (partials > 1) {
    const int64_t merged = for_each_thread(config.tile_bytes, kWorkspaceThreads, config);
    return padded(sections.count * partials * one) + (is_widened(plan) ? merged : 0);
  }
  const int64_t tile = greater(one, grouped_section_bytes(config));
  return is_widened(plan) ? for_each_thread(tile, sections.count, config) : 0;
}

// Each contiguous piece of a row makes one record for each tile that it touches.
int64_t most_records_per_row(const Plan& plan, int64_t tile_size) {
  const Span span = span_of(plan);
  const int64_t length = plan.run * span.cells, pieces = most_pieces_per_row(plan);
  if (span.component < 0 && rows_are_cells(plan) && tile_size % length == 0) return 1;
  return lesser(length, (length + pieces * (tile_size - 2)) / tile_size + pieces);
}

int64_t bucket_bytes(const Plan& plan, const Config& config) {
  const BucketTiles tiles(plan, config);
  const int64_t sum_bytes = size_of(plan.sum_type), length = row_bytes_of(plan) / sum_bytes;
  const int64_t rows = plan.rows * plan.run / length;
  const int64_t records = rows * most_records_per_row(plan, tiles.size);
  const int64_t parts = std::clamp<int64_t>(rows * kLeastTasks / tiles.count, 1, kMostSortParts);
  const int64_t updates = records * tiles.record_length / plan.bag * sum_bytes;
  const int64_t by_record_count =
      lesser<int64_t>(records / records_per_partial(0, config), kMostPartials);
  const int64_t partials =
      lesser(updates / config.partial_bytes + by_record_count, tiles.count * kMostPartials);
  const int64_t tile_bytes = padded_sums(lesser(tiles.size, plan.table_size)) * sum_bytes;
  return padded(parts * padded_counters<int64_t>(tiles.count) * sizeof(int64_t)) +
         padded(records * record_bytes(sum_bytes, length == 1)) + padded(partials * tile_bytes) +
         (is_widened(plan) ? for_each_thread(tile_bytes, kWorkspaceThreads, config) : 0);
}

int64_t sort_bytes(const Plan& plan, const Config& config, int64_t bins, int buffers) {
  const int64_t terms = plan.rows * sizeof(Term), parts = most_sort_parts(terms, config);
  return padded(parts * padded_counters<int32_t>(bins) * sizeof(int32_t)) + buffers * padded(terms);
}

int64_t tile_bytes(const SegmentTiles& tiles, const Plan& plan, const Config& config) {
  const int64_t one = padded_sums(tiles.size) * size_of(plan.sum_type);
  return (tiles.count > 1 ? sort_bytes(plan, config, tiles.count, 1) : 0) +
         padded(plan.rows / tiles.terms_per_partial * one);
}

// For rows in any order.
int64_t segment_bytes(Kernel kernel, Op op, const Plan& plan, const Config& config) {
  const int64_t tasks = ceil_div(plan.rows, segment_rows_per_task(plan, config));
  const int64_t running = padded(2 * tasks * running_size(plan) * size_of(plan.sum_type));
  if (is_always_in_order(op, plan)) return running;
  if (kernel == Kernel::kSegmentSums) {
    const Digits digits = digits_for(result_rows(op, plan), config);
    return running + sort_bytes(plan, config, int64_t{1} << digits.bits, lesser(digits.passes, 2));
  }
  if (kernel == Kernel::kSegmentsElseTiles) {
    const SegmentTiles tiles = SegmentTiles::cached(op, plan, config);
    const int64_t widened = for_each_thread(padded_sums(tiles.size) * size_of(plan.sum_type),
                                            kWorkspaceThreads, config);
    const bool may_be_one = one_tile_pays(op, plan, config);
    return std::max(
        {running, tile_bytes(tiles, plan, config) + widened,
         may_be_one ? tile_bytes(SegmentTiles::one(op, plan, config), plan, config) : 0});
  }
  const bool may_have_hot_row = plan.rows > most_serial_terms(kernel, plan, config);
  return std::max(
      {running,
       may_have_hot_row ? segment_bytes(fastest_for_long_sums(op, plan, config), op, plan, config)
                        : 0,
       (kernel == Kernel::kSegmentsElseSections ? section_bytes : bucket_bytes)(plan, config)});
}

int64_t needed_bytes(Kernel kernel, Op op, const Plan& plan, const Config& config) {
  const int sum_bytes = size_of(plan.sum_type);
  const auto for_bags = [&](int64_t sums) {
    const int64_t tasks = ceil_div(plan.rows, bag_rows_per_task(plan, config));
    return for_each_thread(sums * sum_bytes, tasks, config);
  };
  // clang-format off
  switch (kernel) {
    case Kernel::kRowCopies: return 0;
    case Kernel::kStripCopies: return strip_bytes(plan, config, plan.item_bytes);
    case Kernel::kSections: return section_bytes(plan, config);
    case Kernel::kBuckets: return bucket_bytes(plan, config);
    case Kernel::kStripSums: return strip_bytes(plan, config, sum_bytes);
    case Kernel::kBagSums: return for_bags(bag_scratch(plan.run));
    case Kernel::kRowDots: return for_bags(plan.run);
    case Kernel::kSegmentSums:
    case Kernel::kSegmentsElseTiles:
    case Kernel::kSegmentsElseSections:
    case Kernel::kSegmentsElseBuckets: return segment_bytes(kernel, op, plan, config);
    case Kernel::kSegmentDots: return for_each_thread(plan.run * sum_bytes, kMostSegmentTasks, config);
  }
  // clang-format on
  return 0;
}

}  // namespace

int64_t workspace_bytes(Kernel kernel, Op op, const Plan& plan, const Config& config) {
  const int64_t bytes = needed_bytes(kernel, op, plan, config);
  return bytes > config.undeclared_bytes ? bytes : 0;
}

}  // namespace jaxgather::cpu
