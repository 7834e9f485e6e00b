// Scatter-add: brings each part of the table the updates that land on it, in row order.
#include "kernels/cpu/level.h"
#include "kernels/cpu/scatter_buckets.h"
#include "kernels/cpu/scatter_segments.h"
#include "kernels/cpu/strips.h"

JG_DECLARE_LEVEL(JG_LEVEL)

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <class Updates, class Sum = typename Updates::Sum>
void scatter_strips(const Call& call, const Pool& pool, Updates updates) {
  const Plan& plan = call.plan;
  for_each_strip(plan, pool, sizeof(Sum), [&](const Strip& strip) {
    Sum* sums = static_cast<Sum*>(strip.scratch);
    if (plan.has_base) {
      strip.for_each_row(call.table, [&](int64_t at, int64_t to) {
        widen(plan.table_type, call.table, at, sums + to, strip.width);
      });
    } else {
      std::fill_n(sums, strip.along.axis * strip.width, Sum{0});
    }
    strip.for_each_pick(
        call.dense, size_of(plan.dense_type),
        [sums, updates](int64_t at, int64_t to) { sums[to] += updates[at]; }, [](int64_t) {});
    strip.for_each_row(call.table, [&](int64_t at, int64_t from) {
      narrow(sums + from, plan.table_type, call.table, at, strip.width);
    });
  });
}

}  // namespace

void scatter(const Call& call, const Pool& pool) {
  const Plan& plan = call.plan;
  if (!plan.has_base) advise_huge_pages(call.table, plan.table_size * plan.item_bytes);
  with_numbers(plan.sum_type, plan.dense_type, call.dense, [&](auto updates) {
    switch (scatter_strategy(plan)) {
      case ScatterStrategy::kSegments:
        return SegmentScatter(call, pool, updates).run();
      case ScatterStrategy::kBuckets:
        return BucketScatter(call, pool, updates).run();
      case ScatterStrategy::kStrips:
        return scatter_strips(call, pool, updates);
    }
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
