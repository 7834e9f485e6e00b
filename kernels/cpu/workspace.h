// Scratch memory: how much each kernel needs, and how it takes it.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cpu/tuning.h"

namespace jaxgather::cpu {

// Hands out the workspace buffer of one call. What does not fit there comes from the heap: scratch
// too small to declare, and all the scratch of a `_v1` call, which has no such buffer.
//
// A buffer of `fresh_bytes` or more is mapped anew for every call, so touching it costs page
// faults, and most indices need little of it. The first small requests are therefore served from
// the heap, whose pages are reused, and their part of the buffer stays untouched.
class Workspace {
 public:
  Workspace(void* data, int64_t bytes, int64_t fresh_bytes)
      : next_(data), left_(bytes), recyclable_(bytes >= fresh_bytes ? fresh_bytes : 0) {}

  // Uninitialised memory that starts on a cache line and lasts for the call. Any thread may ask.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  // The bytes that the buffer had no room for. Heap memory that was taken only to avoid page faults
  // does not count.
  int64_t heap_bytes() const { return heap_bytes_; }

 private:
  void* take_bytes(int64_t bytes);

  std::mutex mutex_;
  void* next_;
  size_t left_;
  int64_t recyclable_;  // the bytes that may still come from the heap though the buffer has room
  std::vector<std::unique_ptr<void, decltype(&std::free)>> from_heap_;
  int64_t heap_bytes_ = 0;
};

// The size of the workspace buffer to declare. It is enough for any indices.
int64_t workspace_bytes(Kernel kernel, Op op, const Plan& plan, const Config& config);

// The sizes below are shared by that function and the kernels.

// The most contiguous pieces that a row can have in the table. Only a padded window that overhangs
// the table can have more than one.
inline int64_t most_pieces_per_row(const Plan& plan) {
  const Span span = span_of(plan);
  if (span.component < 0 || plan.bounds == Bounds::kDrop) return 1;
  if (plan.bounds == Bounds::kClip) return span.cells;  // each repeat of the edge is a piece
  return lesser(span.cells / plan.components[span.component].size + 2, span.cells);
}

// The table in the tiles that updates are bucketed by.
struct BucketTiles {
  int shift;
  int64_t size, count;
  // An estimate of the elements in a record, used to choose a tile's number of partial sums. It
  // assumes that a row has the most pieces possible, because too high an estimate would ask for too
  // many partial sums.
  int64_t record_length;

  BucketTiles(const Plan& plan, const Config& config)
      : shift(63 - __builtin_clzll(config.tile_bytes / size_of(plan.sum_type))),
        size(int64_t{1} << shift),
        count(ceil_div(plan.table_size, size)),
        record_length(lesser(size, plan.run * span_of(plan).cells / most_pieces_per_row(plan))) {}
};

// A bucket's record holds an offset in its tile and a value or weight. For rows of several elements
// it also holds their offset in the dense array.
constexpr int record_bytes(int sum_bytes, bool single_elements) {
  return 2 * sum_bytes + (single_elements ? 0 : sizeof(int64_t));
}

// The size of an array of sums, padded so that no two threads write to one cache line.
constexpr int64_t padded_sums(int64_t elements) {
  return ceil_div(elements, kCacheLine) * kCacheLine;
}

// A bag's scratch holds its saved accumulators, which may be this much longer than the row,
// followed by one plain row of sums.
constexpr int kMostOvershoot = 512;
constexpr int64_t bag_scratch(int64_t run) { return 2 * run + kMostOvershoot; }

// One term of a sum by segment: the row of the result that it goes to, the row that it is read
// from, and its row number in the plan.
struct Term {
  int32_t destination, source, row;
};

// A running result holds a number for each column, and for extremes their positions. It is padded
// so that no two tasks write to one cache line.
inline int64_t running_size(const Plan& plan) {
  return padded_sums(plan.run * (plan.reduction == Reduction::kSum ? 1 : 2));
}

// The number of counters for one part of a sort, padded so that no two parts share a cache line.
template <class Count>
constexpr int64_t padded_counters(int64_t bins) {
  return bins + kCacheLine / sizeof(Count);
}

}  // namespace jaxgather::cpu
