#include "kernels/cpu/indices.h"

#include <array>
#include <limits>
#include <optional>

#include "kernels/cpu/counting_sort.h"

namespace jaxgather::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;  // fewer do not repay waking a thread
constexpr int kLeastDigitBits = 4, kMostDigitBits = 11;
constexpr int kRowsForEachThread = 3;  // with fewer, the threads share each row

// Calls `f` with an unsigned integer of this size.
template <class F>
void with_unsigned(int bytes, F f) {
  if (bytes == 1) return f(uint8_t{});
  if (bytes == 2) return f(uint16_t{});
  bytes == 4 ? f(uint32_t{}) : f(uint64_t{});
}

// Calls `f(rank_at)`. The ranks of a row's keys are unsigned integers in the order of `lax.sort`:
// both zeros are equal, and so are all NaNs, which come last. A rank keeps its float's trailing
// zero bits, so that the sort can skip them.
template <class F>
void with_ranks(const SortKey& key, int64_t first, F f) {
  with_unsigned(key.bytes, [&](auto zero) {
    using Rank = decltype(zero);
    constexpr Rank kSign = Rank{1} << (8 * sizeof(Rank) - 1);
    const Rank* row = static_cast<const Rank*>(key.data) + first;
    const Rank infinity = key.infinity, least = key.least, flip = key.is_signed ? kSign : 0;
    if (!infinity) return f([=](int64_t i) -> Rank { return row[i] ^ flip; });
    const Rank nan = kSign | infinity | infinity >> 1;
    f([=](int64_t i) -> Rank {
      const Rank size = row[i] & ~kSign, kept = size < least ? 0 : size;
      const Rank negative = 0 - (row[i] >> (8 * sizeof(Rank) - 1));
      return size > infinity ? nan : kSign + ((kept ^ negative) - negative);
    });
  });
}

// A radix sort of one row at a time, from the last digit of the last key to the first of the first.
class RowSort {
 public:
  RowSort(const Sort& sort, const Pool& pool, Workspace& workspace)
      : sort_(sort),
        pool_(pool),
        parts_(worker_count(pool, lesser<int64_t>(sort.length / kTaskElements, kMostSortParts))),
        // A short row gets short digits, or clearing their counters would take longest.
        digit_bits_(std::clamp(bit_width(sort.length) - 1, kLeastDigitBits, kMostDigitBits)),
        counting_(pool, workspace, parts_, 1 << digit_bits_),
        items_(workspace.take<Item>(sort.length)),
        spare_(workspace.take<Item>(sort.length)) {}

  void run(int64_t row) {
    const int64_t first = row * sort_.length;
    has_items_ = false;
    for (auto key = sort_.keys.rbegin(); key != sort_.keys.rend(); ++key)
      with_ranks(*key, first, [&](auto rank_at) { sort_by(rank_at); });
    if (!has_items_) load([](int64_t) { return 0u; });
    for_each_part([&](int64_t, int64_t begin, int64_t end) { finish(first, begin, end); });
  }

 private:
  struct Item {
    uint32_t word;  // the part of a key that is being sorted by
    int32_t position;
  };

  int64_t start(int64_t part) const { return sort_.length * part / parts_; }

  template <class F>
  void for_each_part(F f) const {
    if (parts_ == 1) return f(0, 0, sort_.length);
    parallel_for(pool_, parts_, [&](int64_t part, int) { f(part, start(part), start(part + 1)); });
  }

  // Sorts by only those bits in which the ranks differ, once the least is taken from them.
  template <class RankAt>
  void sort_by(RankAt rank_at) {
    using Rank = decltype(rank_at(0));
    int64_t in_order = 1;
    while (!has_items_ && in_order < sort_.length && rank_at(in_order - 1) <= rank_at(in_order))
      ++in_order;
    if (in_order == sort_.length) return;
    std::array<Rank, 3> found[kMostSortParts];
    for_each_part([&, rank_at](int64_t part, int64_t begin, int64_t end) {
      const Rank first = rank_at(0);
      Rank least = first, most = first, differing = 0;
      for (int64_t i = begin; i < end; ++i) {
        const Rank rank = rank_at(i);
        least = lesser(least, rank), most = greater(most, rank), differing |= rank ^ first;
      }
      found[part] = {least, most, differing};
    });
    Rank least = found[0][0], most = 0, differing = 0;
    for (int64_t part = 0; part < parts_; ++part) {
      least = lesser(least, found[part][0]), most = greater(most, found[part][1]);
      differing |= found[part][2];
    }
    if (!differing) return;
    for (int low = __builtin_ctzll(differing), high = bit_width(Rank(most - least)); low < high;) {
      const Digits digits(lesser(high - low, 32), digit_bits_);
      load([=](int64_t i) { return static_cast<uint32_t>(Rank(rank_at(i) - least) >> low); });
      for (int pass = 0; pass < digits.passes; ++pass)
        sort_by_digit(pass * digits.bits, digits.bits);
      low += 32;
    }
  }

  template <class WordAt>
  void load(WordAt word_at) {
    for_each_part([=, items = items_, has_items = has_items_](int64_t, int64_t begin, int64_t end) {
      if (has_items) {
        for (int64_t i = begin; i < end; ++i) items[i].word = word_at(items[i].position);
      } else {
        for (int64_t i = begin; i < end; ++i) items[i] = {word_at(i), static_cast<int32_t>(i)};
      }
    });
    has_items_ = true;
  }

  void sort_by_digit(int shift, int bits) {
    counting_.use_bins(1 << bits);
    counting_.run(spare_, [&](int64_t part, auto, auto f) {
      const uint32_t mask = (1 << bits) - 1, by = shift;
      for (const Item *item = items_ + start(part), *end = items_ + start(part + 1); item < end;
           ++item)
        f(item->word >> by & mask, *item);
    });
    std::swap(items_, spare_);
  }

  void finish(int64_t first, int64_t begin, int64_t end) const {
    int32_t* order = sort_.order + first;
    for (int64_t i = begin; i < end; ++i) order[i] = items_[i].position;
    for (const Sorted& array : sort_.arrays) {
      const auto copy = [&](auto element) {
        const auto* from = static_cast<const decltype(element)*>(array.from) + first;
        auto* to = static_cast<decltype(element)*>(array.to) + first;
        for (int64_t i = begin; i < end; ++i) to[i] = from[order[i]];
      };
      array.bytes == 16 ? copy(std::array<uint64_t, 2>{}) : with_unsigned(array.bytes, copy);
    }
  }

  const Sort& sort_;
  const Pool& pool_;
  const int64_t parts_;
  const int digit_bits_;
  CountingSort<int32_t> counting_;
  Item *items_, *spare_;
  bool has_items_ = false;
};

// Runs `f(row, worker)` for every row, with short rows taken together.
template <class F>
void for_each_row(const Pool& pool, int64_t rows, int64_t row_size, F f) {
  const int64_t each = ceil_div(kTaskElements, row_size);
  parallel_for(pool, ceil_div(rows, each), [&](int64_t task, int worker) {
    for (int64_t row = task * each; row < lesser(rows, (task + 1) * each); ++row) f(row, worker);
  });
}

}  // namespace

void sort_rows(const Sort& sort, const Pool& pool, Workspace& workspace) {
  const bool is_long = sort.length >= kTaskElements * lesser<int64_t>(pool.threads, 2 * sort.rows);
  if (is_long && sort.rows < kRowsForEachThread * pool.threads) {
    RowSort shared(sort, pool, workspace);
    for (int64_t row = 0; row < sort.rows; ++row) shared.run(row);
    return;
  }
  const Pool alone{1, {}};
  std::vector<std::optional<RowSort>> own(worker_count(pool, sort.rows));
  for_each_row(pool, sort.rows, sort.length, [&](int64_t row, int worker) {
    if (!own[worker]) own[worker].emplace(sort, alone, workspace);
    own[worker]->run(row);
  });
}

void prefix_sums(const PrefixSums& job, const Pool& pool) {
  const int64_t size = job.length * job.inner, inner = job.inner;
  const int64_t first = job.is_reversed ? size - inner : 0, step = job.is_reversed ? -inner : inner;
  with_unsigned(job.bytes, [&](auto zero) {
    using Integer = decltype(zero);
    for_each_row(pool, job.outer, size, [=, length = job.length](int64_t row, int) {
      const Integer* __restrict terms = static_cast<const Integer*>(job.terms) + row * size;
      Integer* __restrict sums = static_cast<Integer*>(job.sums) + row * size;
      if (inner == 1) {
        Integer sum = 0;
        for (int64_t n = 0, at = first; n < length; ++n, at += step) sums[at] = sum += terms[at];
        return;
      }
      std::copy_n(terms + first, inner, sums + first);
      for (int64_t n = 1, at = first + step; n < length; ++n, at += step) {
        for (int64_t i = at; i < at + inner; ++i) sums[i] = sums[i - step] + terms[i];
      }
    });
  });
}

}  // namespace jaxgather::cpu
