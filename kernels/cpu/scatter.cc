// Scatter-add: brings each tile of the table (tiles.h) the updates that land on it, in row order.
#include <utility>

#include "kernels/cpu/level.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/strips.h"
#include "kernels/cpu/tiles.h"

JG_DECLARE_LEVEL(JG_LEVEL)

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <class Updates>
class Scatter {
  using Sum = typename Updates::Sum;
  using Work = typename TileSums<Sum>::Work;

 public:
  Scatter(const Call& call, const Pool& pool, Updates updates)
      : call_(call),
        plan_(call.plan),
        pool_(pool),
        updates_(updates),
        rows_(call),
        limits_(thresholds_of(plan_)) {}

  // Leading loops already divide the rows by destination, or the whole table is one small segment.
  void by_segment() const {
    const Segments segments = segments_of(plan_);
    const int64_t shares = shares_per_segment(plan_, segments), rows = rows_.count / segments.count;
    const int64_t most =
        limits_.tile_bytes / 8 / (greater(segments.size, rows * rows_.length) * sizeof(Sum));
    const int64_t group = shares > 1 ? 1 : lesser(greater<int64_t>(most, 1), segments.count);
    Work work{ceil_div(segments.count, group), group * segments.size, update_bytes(), {}, {}, {}};
    work.tile = [&](int64_t t) {
      const int64_t first = t * group, count = lesser(group, segments.count - first);
      return Tile{first * segments.size,
                  count * segments.size,
                  first * rows,
                  (first + count) * rows,
                  shares,
                  false};
    };
    work.add = [&](const Tile& tile, Sum* sums) { add_rows(tile, sums); };
    TileSums<Sum>(call_, work).run(pool_);
  }

  void by_bucket() const {
    if constexpr (Updates::kTyped) {
      if (rows_.length == 1) return bucket<Carried<1>>();
      if (rows_.length <= 4) return bucket<Carried<4>>();
    }
    bucket<Piece>();
  }

  void by_strip() const {
    for_each_strip(plan_, pool_, sizeof(Sum), [&](const Strip& strip) {
      Sum* sums = static_cast<Sum*>(strip.scratch);
      if (plan_.has_base) {
        strip.for_each_row(call_.table, [&](int64_t at, int64_t to) {
          widen(plan_.table_type, call_.table, at, sums + to, strip.width);
        });
      } else {
        std::fill_n(sums, strip.along.axis * strip.width, Sum{0});
      }
      strip.for_each_pick(
          call_.dense, size_of(plan_.dense_type),
          [sums, updates = updates_](int64_t at, int64_t to) { sums[to] += updates[at]; },
          [](int64_t) {});
      strip.for_each_row(call_.table, [&](int64_t at, int64_t from) {
        narrow(sums + from, plan_.table_type, call_.table, at, strip.width);
      });
    });
  }

 private:
  // The records of a bucket: `count` updates for a place in a tile. The shortest carry their
  // values along, which saves a random read later.
  template <int kMost>
  struct Carried {
    uint16_t at, count;
    Sum values[kMost];

    JG_INLINE void fill(Updates updates, int64_t source, Sum weight) {
      // Repeating the last value avoids a masked store, which is slow on AMD processors.
      for (int i = 0; i < kMost; ++i)
        values[i] = updates[source + (i ? lesser(i, count - 1) : 0)] * weight;
    }
  };
  struct Piece {
    uint16_t at, count;
    Sum weight;
    int64_t source;

    JG_INLINE void fill(Updates, int64_t from, Sum factor) { source = from, weight = factor; }
  };

  int64_t update_bytes() const {
    return rows_.count * greater<int64_t>(rows_.length * sizeof(Sum), 8);
  }

  JG_INLINE void add_run(Sum* __restrict sums, int64_t source, int64_t count, Sum weight) const {
    const Updates updates = updates_;
    int64_t i = 0;
    for (; i + kLanes<Sum> <= count; i += kLanes<Sum>) {
      store(sums + i, load<Vector<Sum>>(sums + i) + load_sums(updates, source + i) * weight);
    }
    for (int tail = 0; tail < kLanes<Sum> - 1 && i < count; ++tail, ++i)
      sums[i] += updates[source + i] * weight;
  }

  // Calls `f(table offset, dense offset, count, weight)` for every contiguous piece of a block.
  template <class F>
  JG_INLINE void for_each_piece(const Block& block, F f) const {
    const int64_t length = rows_.length, bag = plan_.bag;
    if (block.clean && bag == 1 && !block.weight_offsets) {
      return block.with_offsets([&](auto offset) __attribute__((always_inline)) {
        for (int t = 0; t < block.count; ++t)
          f(offset(t), (block.first + t) * length, length, Sum{1});
      });
    }
    const Sum* weights = static_cast<const Sum*>(call_.weights);
    int64_t source = block.first / bag * length, left = bag - block.first % bag;
    for (int t = 0; t < block.count; ++t) {
      const int64_t offset =
          block.offsets ? block.offsets[t] : block.base + block.picks[t] * block.scale;
      if (offset >= 0) {
        f(offset, source, length, weights ? weights[block.weight_offsets[t]] : Sum{1});
      } else if (offset <= kSplit) {
        rows_.for_each_piece(block, t, [&](int64_t at, int64_t to, int64_t count) {
          if (to >= 0) f(to, source + at, count, Sum{1});
        });
      }
      if (--left == 0) left = bag, source += length;
    }
  }

  template <int kLength>
  void add_short_rows(const Block& block, int64_t begin, Sum* sums) const {
    const auto* __restrict updates = updates_.typed() + block.first * kLength;
    const int64_t bytes = block.count * kLength * sizeof(*updates);
    const Lookahead next_updates(reinterpret_cast<std::uintptr_t>(updates) + bytes, bytes, block);
    const Lookahead next_indices(block.upcoming, block.upcoming_bytes, block);
    block.with_offsets([&](auto offset) __attribute__((always_inline)) {
      const auto add = [=](int64_t t) __attribute__((always_inline)) {
        Sum* to = sums + (offset(t) - begin);
        Sum row[kLength];
        for (int i = 0; i < kLength; ++i) row[i] = to[i] + Sum(updates[t * kLength + i]);
        for (int i = 0; i < kLength; ++i) to[i] = row[i];
      };
      if (kLength == 1 && is_cached_)
        return for_each_row(block.count, add, next_updates, next_indices);
      const int64_t n = block.count, lead = is_cached_ ? 0 : lesser<int64_t>(16, n);
      int64_t t = 0;
      for (; t < lead; ++t) __builtin_prefetch(sums + (offset(t) - begin));
      for (t = 0; lead && t < n - lead; ++t) {
        __builtin_prefetch(sums + (offset(t + lead) - begin));
        add(t);
      }
      for (; t < n; ++t) add(t);
    });
  }

  void add_rows(const Tile& tile, Sum* sums) const {
    const bool plain = Updates::kTyped && plan_.bag == 1 && !plan_.has_weights;
    rows_.for_each_block<true>(tile.first, tile.last, [&](const Block& block) {
      if constexpr (Updates::kTyped) {
        switch (plain && block.clean ? rows_.length : 0) {
          case 1:
            return add_short_rows<1>(block, tile.begin, sums);
          case 2:
            return add_short_rows<2>(block, tile.begin, sums);
          case 3:
            return add_short_rows<3>(block, tile.begin, sums);
          case 4:
            return add_short_rows<4>(block, tile.begin, sums);
        }
      }
      for_each_piece(block, [&](int64_t to, int64_t source, int64_t count, Sum weight) {
        add_run(sums + (to - tile.begin), source, count, weight);
      });
    });
  }

  // Calls `f(tile, offset in it, dense offset, count, weight)` for rows [first, last), with pieces
  // cut at the edges of tiles.
  template <class Record, class F>
  JG_INLINE void for_each_record(int64_t first, int64_t last, int shift, F f) const {
    const int64_t size = int64_t{1} << shift;
    rows_.for_each_block<true>(first, last, [&](const Block& block) {
      for_each_piece(block, [=](int64_t to, int64_t source, int64_t count,
                                Sum weight) __attribute__((always_inline)) {
        if (std::is_same_v<Record, Carried<1>>)
          return f(to >> shift, to & (size - 1), source, 1, weight);
        do {
          const int64_t at = to & (size - 1), part = lesser(count, size - at);
          f(to >> shift, at, source, part, weight);
          to += part, source += part, count -= part;
        } while (count);
      });
    });
  }

  template <int kMost>
  void add_records(const Carried<kMost>* records, int64_t count, Sum* __restrict sums) const {
    for (const Carried<kMost>* record = records; record < records + count; ++record) {
      Sum* to = sums + record->at;
      for (int i = 0; i < kMost; ++i) {
        to[i] += record->values[i];
        if (i + 1 == record->count) break;
      }
    }
  }

  void add_records(const Piece* records, int64_t count, Sum* sums) const {
    const int64_t bytes = lesser<int64_t>(rows_.length * size_of(plan_.dense_type), 8 * kCacheLine);
    const int64_t lead = 32 / ceil_div(bytes + kCacheLine / 2, kCacheLine);
    const auto fetch = [&](int64_t r) { prefetch(updates_.address(records[r].source), bytes); };
    for (int64_t r = 0; r < lesser(lead, count); ++r) fetch(r);
    for (int64_t r = 0; r < count; ++r) {
      if (r + lead < count) fetch(r + lead);
      add_run(sums + records[r].at, records[r].source, records[r].count, records[r].weight);
    }
  }

  // A stable counting sort of the updates by tile, and then the tiles.
  template <class Record>
  void bucket() const {
    const int shift = __builtin_ctzll(limits_.tile_bytes / sizeof(Sum));
    const int64_t size = int64_t{1} << shift, tiles = ceil_div(plan_.table_size, size);
    const int64_t parts = worker_count(pool_, rows_.count * 4 / greater(limits_.task_bytes, tiles));
    const int64_t part_rows = ceil_div(rows_.count, parts);
    const int64_t pitch = tiles + kCacheLine / sizeof(int64_t);
    std::vector<int64_t> cursors(parts * pitch), starts(tiles + 1);
    const auto over_parts = [&](auto f) {
      parallel_for(pool_, parts, [&](int64_t part, int) {
        for_each_record<Record>(part * part_rows, lesser((part + 1) * part_rows, rows_.count),
                                shift,
                                [f, own = &cursors[part * pitch]](int64_t tile, auto... rest) {
                                  f(own[tile], rest...);
                                });
      });
    };

    over_parts([](int64_t& count, auto...) { ++count; });
    for (int64_t tile = 0, total = 0; tile < tiles; starts[++tile] = total) {
      for (int64_t part = 0; part < parts; ++part) {
        total += std::exchange(cursors[part * pitch + tile], total);
      }
    }
    const Scratch storage(starts[tiles] * sizeof(Record));
    Record* records = storage.as<Record>();
    over_parts([records, updates = updates_](int64_t& cursor, int64_t at, int64_t source,
                                             int64_t count, Sum weight) {
      Record* record = records + cursor++;
      __builtin_prefetch(reinterpret_cast<char*>(record) + kCacheLine, 1);
      record->at = at, record->count = count;
      record->fill(updates, source, weight);
    });

    Work work{tiles, lesser(size, plan_.table_size), update_bytes(), {}, {}, {}};
    work.tile = [&](int64_t t) {
      const int64_t count = starts[t + 1] - starts[t];
      const int64_t updates = count * lesser(rows_.length, size) / plan_.bag;
      const int64_t shares = greater<int64_t>(updates * sizeof(Sum) / limits_.share_bytes, 1);
      const int64_t own = lesser(size, plan_.table_size - t * size);
      const bool sparse = count * greater<int64_t>(rows_.length, kCacheLine) * 3 < own;
      return Tile{t * size, own, starts[t], starts[t + 1], lesser<int64_t>(shares, 64), sparse};
    };
    work.add = [&](const Tile& tile, Sum* sums) {
      add_records(records + tile.first, tile.last - tile.first, sums);
    };
    work.touched = [&](const Tile& tile, const auto& visit) {
      for (int64_t r = tile.first; r < tile.last; ++r)
        visit(records[r].at, int64_t{records[r].count});
    };
    TileSums<Sum>(call_, work).run(pool_);
  }

  const Call& call_;
  const Plan& plan_;
  const Pool& pool_;
  const Updates updates_;
  const Rows rows_;
  const Thresholds limits_;
  const bool is_cached_ = segments_of(plan_).size * int{sizeof(Sum)} <= limits_.cached_bytes / 2;
};

}  // namespace

void scatter(const Call& call, const Pool& pool) {
  const Plan& plan = call.plan;
  if (!plan.has_base) advise_huge_pages(call.table, plan.table_size * plan.item_bytes);
  with_numbers(plan.sum_type, plan.dense_type, call.dense, [&](auto updates) {
    const Scatter<decltype(updates)> job(call, pool, updates);
    switch (scatter_strategy(plan)) {
      case ScatterStrategy::kSegments:
        return job.by_segment();
      case ScatterStrategy::kBuckets:
        return job.by_bucket();
      case ScatterStrategy::kStrips:
        return job.by_strip();
    }
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
