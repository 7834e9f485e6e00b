// The one sort: a stable counting sort, which a radix sort runs for each digit. The input is split
// into parts, which threads count and then place in parallel.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/workspace.h"

namespace jaxgather::cpu {

constexpr int bit_width(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// The fewest equal digits of up to `most_bits` that cover the bits which the keys use.
struct Digits {
  int passes, bits;

  Digits(int used_bits, int most_bits)
      : passes(ceil_div(greater(used_bits, 1), most_bits)),
        bits(ceil_div(greater(used_bits, 1), passes)) {}
};

template <class Count>
class CountingSort {
 public:
  CountingSort(const Pool& pool, Workspace& workspace, int64_t parts, int64_t bins)
      : pool_(pool),
        workspace_(workspace),
        parts_(parts),
        bins_(bins),
        pitch_(padded_counters<Count>(bins)),
        cursors_(workspace.take<Count>(parts * pitch_)) {}

  // There may be fewer bins than at first.
  void use_bins(int64_t bins) { bins_ = bins, pitch_ = padded_counters<Count>(bins); }

  // `visit(part, is_placing, f)` calls `f(bin, item)` for each item of a part, in order.
  // `is_placing` is a compile-time constant: false in the counting pass, which ignores `item`. If
  // `sorted` is null, it is allocated from the workspace.
  template <class Item, class Visit>
  void run(Item*& sorted, Visit visit) {
    std::fill_n(cursors_, parts_ * pitch_, 0);
    for_each_part([&](int64_t part) {
      Count* counts = cursors_ + part * pitch_;
      visit(part, std::false_type(), [=](int64_t bin, const Item&) JG_INLINED { ++counts[bin]; });
    });
    Count total = 0;
    for (int64_t bin = 0; bin < bins_; ++bin) {
      for (int64_t part = 0; part < parts_; ++part)
        total += std::exchange(cursors_[part * pitch_ + bin], total);
    }
    if (!sorted) sorted = workspace_.take<Item>(total);
    for_each_part([&](int64_t part) {
      Count* cursors = cursors_ + part * pitch_;
      visit(part, std::true_type(), [=, to = sorted](int64_t bin, const Item& item) JG_INLINED {
        Item* place = to + cursors[bin]++;
        __builtin_prefetch(reinterpret_cast<char*>(place) + kSortedBytesAhead, 1);
        *place = item;
      });
    });
  }

  // After `run`, the items of a bin are [begin(bin), end(bin)).
  Count begin(int64_t bin) const { return bin ? end(bin - 1) : 0; }
  Count end(int64_t bin) const { return cursors_[(parts_ - 1) * pitch_ + bin]; }
  Count size() const { return end(bins_ - 1); }

 private:
  template <class F>
  void for_each_part(F f) const {
    if (parts_ == 1) return f(0);
    parallel_for(pool_, parts_, [&](int64_t part, int) { f(part); });
  }

  const Pool& pool_;
  Workspace& workspace_;
  const int64_t parts_;
  int64_t bins_, pitch_;
  Count* const cursors_;  // for each part and bin
};

}  // namespace jaxgather::cpu
