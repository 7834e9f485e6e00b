// The buffers of the sorted scatter. Their sizes are stored in exported programs, so a change here
// needs new target names.
//
// The table is cut into *cells* of `run` elements. A row lands on one cell if every stride is a
// multiple of the run, and otherwise across two, so it makes one or two *entries*. The keys kernel
// gives each entry its cell, and each straddling row its *phase*: how far into a cell it starts.
// XLA sorts the entries by cell. They are then summed in chunks of kChunk; sums that cross the
// edge of a chunk go to the workspace as the entries of a further, shorter level.
#pragma once

#include "kernels/plan.h"

namespace jaxgather::cuda {

constexpr int kChunk = 32;
constexpr uint32_t kNoCell = 0xffffffff;

struct SortedLayout {
  int64_t cells, entries, phases;
  int64_t carried = 0;  // entries of all further levels: a key and a run of sums each
  bool straddles;

  static int64_t next_level(int64_t count) {
    return count > kChunk ? 2 * ceil_div(count, kChunk) : 0;
  }

  explicit SortedLayout(const Plan& plan) : cells(ceil_div(plan.table_size, plan.run)) {
    straddles = plan.table_size % plan.run != 0;
    for (int loop = 0; loop < plan.rank; ++loop) straddles |= plan.table.of[loop] % plan.run != 0;
    for (int c = 0; c < plan.component_count; ++c) {
      straddles |= plan.components[c].last > 0 && plan.components[c].stride % plan.run != 0;
    }
    entries = straddles ? 2 * plan.rows : plan.rows;
    phases = straddles ? plan.rows : 1;
    for (int64_t n = next_level(entries); n; n = next_level(n)) carried += n;
  }

  bool fits(const Plan& plan) const {
    return cells < kNoCell && entries <= INT32_MAX && plan.run <= INT32_MAX / 2;
  }

  int64_t workspace_bytes(const Plan& plan) const {
    return greater<int64_t>(carried * (plan.run * size_of(plan.sum_type) + 4), 4);
  }
};

}  // namespace jaxgather::cuda
