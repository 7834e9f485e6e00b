// A scatter that adds the rows as they come, because leading loops already divide them by
// destination, or because sorting them would cost more than the cache misses it saves.
//
// With threads to spare, each segment is cut into equal *ranges*, and each range looks through all
// the segment's rows for its own. An element gets its updates in the same order however the ranges
// are cut.
#pragma once

#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/updates.h"

namespace jaxgather::cpu::JG_LEVEL {

template <class Updates>
class SegmentScatter {
  using Sum = typename Updates::Sum;
  template <int kValue>
  using Constant = std::integral_constant<int, kValue>;

  static constexpr int kMostRanges = 16;  // beyond this, looking through the rows is all the work

 public:
  SegmentScatter(const Call& call, const Pool& pool, Updates updates)
      : call_(call), plan_(call.plan), pool_(pool), updates_(updates), rows_(call) {
    const bool is_cached = segments_.size * int{sizeof(Sum)} <= limits_.cached_bytes / 2;
    const int64_t lines = ceil_div(rows_.length * sizeof(Sum), kCacheLine);
    ahead_ = is_cached ? 0 : greater<int64_t>(24 / lines, 2);
    // Picking out the shortest rows costs as much as adding them, unless they miss the cache.
    const int64_t wanted = is_cached && rows_.length <= 4 ? 1 : lesser(pool.threads, kMostRanges);
    const int64_t zeroed = plan_.has_base ? 0 : plan_.table_size * plan_.item_bytes;
    const int64_t tasks =
        lesser(wanted, (update_bytes<Sum>(rows_) + zeroed) / (4 * limits_.task_bytes));
    const int64_t cuts = greater<int64_t>(tasks / (segments_.count * shares_), 1);
    const int64_t grain = plan_.tuning == Tuning::kMiniature ? 1 : kCacheLine;
    range_ = lesser(ceil_div(segments_.size, cuts * grain) * grain, segments_.size);
  }

  void run() const {
    const int64_t rows = rows_.count / segments_.count, ranges = ceil_div(segments_.size, range_);
    const int64_t bytes = greater(segments_.size, rows * rows_.length) * sizeof(Sum);
    const int64_t most = shares_ * ranges > 1 ? 1 : limits_.tile_bytes / 8 / bytes;
    const int64_t group = std::clamp<int64_t>(most, 1, segments_.count);  // segments in a tile
    const auto tile = [&](int64_t t) {
      const int64_t first = t / ranges * group, count = lesser(group, segments_.count - first);
      const int64_t at = t % ranges * range_, size = count * lesser(range_, segments_.size - at);
      return Tile{first * segments_.size + at, size, first * rows, (first + count) * rows, shares_};
    };
    const auto add = [&](const Tile& tile, Sum* sums) {
      rows_.for_each_block<true>(tile.first, tile.last,
                                 [&](const Block& block) { add_block(block, tile, sums); });
    };
    const int64_t tiles = ceil_div(segments_.count, group) * ranges;
    TileSums<Sum>(call_, {tiles, group * range_, update_bytes<Sum>(rows_), tile, add}).run(pool_);
  }

 private:
  void add_block(const Block& block, const Tile& tile, Sum* sums) const {
    if constexpr (Updates::kTyped) {
      if (block.picks && plan_.bag == 1 && !plan_.has_weights) {
        if (rows_.length == 1) return add_picks(block, tile, Constant<1>(), sums);
        if (rows_.length == 2) return add_picks(block, tile, Constant<2>(), sums);
        if (rows_.length == 3) return add_picks(block, tile, Constant<3>(), sums);
        if (rows_.length == 4) return add_picks(block, tile, Constant<4>(), sums);
        return add_picks(block, tile, rows_.length, sums);
      }
    }
    add_any(block, tile, sums);
  }

  JG_INLINE static void fetch(const Sum* row, int64_t length) {
    if (length <= 4) return __builtin_prefetch(row);
    prefetch(row, lesser<int64_t>(length * sizeof(Sum), 4 * kCacheLine));
  }

  template <class Length>
  void add_picks(const Block& block, const Tile& tile, Length length, Sum* sums) const {
    const Updates updates = updates_.from(block.first * length);
    const int32_t* picks = block.picks;
    const int64_t base = block.base - tile.begin, scale = block.scale;
    const auto place = [=](int64_t t) JG_INLINED { return base + picks[t] * scale; };
    const auto add = [=](int64_t t, int64_t at)
                         JG_INLINED { add_run(sums + at, updates, t * length, length, Sum{1}); };

    if (range_ < segments_.size || !block.clean) {
      int32_t own[kBlockRows];
      const int64_t low = base + length > 0 ? 0 : -(base + length) / scale + 1;
      const int64_t end = tile.size > base ? ceil_div(tile.size - base, scale) : 0;
      const int64_t last = tile.size - length;
      return for_each_fetched(
          find_within(picks, block.count, low, end, own), ahead_,
          [&](int64_t i) JG_INLINED { fetch(sums + greater<int64_t>(place(own[i]), 0), length); },
          [&](int64_t i) JG_INLINED {
            const int64_t t = own[i], at = place(t);
            if (__builtin_expect(at >= 0 && at <= last, 1)) return add(t, at);
            add_overlap(tile, sums, tile.begin + at, (block.first + t) * length, length, Sum{1});
          });
    }
    if constexpr (std::is_same_v<Length, Constant<1>>) {
      if (!ahead_ && scale == 1) {
        const char* end = updates.address(block.count);
        return for_each_row(
            block.count, [=](int64_t t) JG_INLINED { add(t, base + picks[t]); },
            Lookahead(reinterpret_cast<std::uintptr_t>(end), end - updates.address(0), block),
            Lookahead(block.upcoming, block.upcoming_bytes, block));
      }
    }
    for_each_fetched(
        block.count, ahead_, [=](int64_t t) JG_INLINED { fetch(sums + place(t), length); },
        [=](int64_t t) JG_INLINED { add(t, place(t)); });
  }

  // First lists the rows that may touch the tile, so that masks and ranges cost no branch.
  void add_any(const Block& block, const Tile& tile, Sum* sums) const {
    struct Update {
      int64_t offset, source;
      Sum weight;
      int t;
    } own[kBlockRows];
    const int64_t length = rows_.length, end = tile.begin + tile.size;
    const int64_t low = greater<int64_t>(tile.begin - length + 1, 0);
    int64_t count = 0;
    for_each_update<Sum>(plan_, rows_, block,
                         [&](int t, int64_t offset, int64_t source, Sum weight) JG_INLINED {
                           own[count] = {offset, source, weight, t};
                           count += ((offset >= low) & (offset < end)) | (offset <= kSplit);
                         });
    for_each_fetched(
        count, ahead_,
        [&](int64_t i)
            JG_INLINED { fetch(sums + greater<int64_t>(own[i].offset - tile.begin, 0), length); },
        [&, updates = updates_, begin = tile.begin](int64_t i) JG_INLINED {
          const auto [offset, source, weight, t] = own[i];
          if (offset >= begin && offset + length <= end) {
            return add_run(sums + (offset - begin), updates, source, length, weight);
          }
          for_each_piece(rows_, block, t, offset, source, [&, weight = weight](auto... piece) {
            add_overlap(tile, sums, piece..., weight);
          });
        });
  }

  __attribute__((noinline)) void add_overlap(const Tile& tile, Sum* sums, int64_t to,
                                             int64_t source, int64_t count, Sum weight) const {
    const int64_t begin = greater(to, tile.begin), end = lesser(to + count, tile.begin + tile.size);
    if (begin >= end) return;
    add_run(sums + (begin - tile.begin), updates_, source + begin - to, end - begin, weight);
  }

  const Call& call_;
  const Plan& plan_;
  const Pool& pool_;
  const Updates updates_;
  const Rows rows_;
  const Thresholds limits_ = thresholds_of(plan_);
  const Segments segments_ = segments_of(plan_);
  const int64_t shares_ = shares_per_segment(plan_, segments_);
  int64_t range_;  // elements
  int ahead_;      // rows
};

}  // namespace jaxgather::cpu::JG_LEVEL
