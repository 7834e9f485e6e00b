// A scatter that first sorts the updates by tile, with a stable counting sort, so that each tile is
// summed in the cache.
#pragma once

#include <utility>

#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/scatter/crowding.h"
#include "kernels/cpu/scatter/tiles.h"
#include "kernels/cpu/scatter/updates.h"

namespace jaxgather::cpu::JG_LEVEL {

template <class Updates>
class BucketScatter {
  using Sum = typename Updates::Sum;

 public:
  // With `crowding`, it takes only the rows of that share, and `call` has the section as its table.
  // The additions are then those of a SectionScatter, in the same order.
  BucketScatter(const Call& call, const Context& context, Updates updates, const Rows& rows,
                const Crowding* crowding = nullptr)
      : call_(call),
        plan_(call.plan),
        context_(context),
        updates_(updates),
        rows_(rows),
        crowding_(crowding) {}

  void run() const {
    // A Value rounds its product with a weight before it is added. A SectionScatter may not, and
    // the thread count decides between the two.
    const bool carries_values = rows_.length == 1 && !(crowding_ && plan_.has_weights);
    carries_values ? sort_and_add<Value>() : sort_and_add<Piece>();
  }

 private:
  // The two kinds of record in a bucket: updates for the place `at` in its tile. A lone value is
  // carried along, which saves a random read later.
  struct Value {
    uint16_t at;
    Sum value;
    static constexpr uint16_t count = 1;

    JG_INLINE static Value of(uint16_t at, uint16_t, Updates updates, int64_t source, Sum weight) {
      return {at, updates[source] * weight};
    }
  };
  struct Piece {
    uint16_t at, count;
    Sum weight;
    int64_t source;

    JG_INLINE static Piece of(uint16_t at, uint16_t count, Updates, int64_t source, Sum weight) {
      return {at, count, weight, source};
    }
  };

  static_assert(kLargestTileBytes / sizeof(Sum) <= UINT16_MAX,
                "`at` and `count` must hold any place in a tile, and a whole tile's size");
  static_assert(sizeof(Value) == record_bytes(sizeof(Sum), true) &&
                    sizeof(Piece) == record_bytes(sizeof(Sum), false),
                "the workspace is sized for these records");

  // Calls `f(tile, offset in it, count, dense offset, weight)` for rows [first, last), with pieces
  // cut at the edges of tiles.
  template <class Record, class F>
  JG_INLINE void for_each_record(int64_t first, int64_t last, F f) const {
    const int shift = tiles_.shift;
    const int64_t size = int64_t{1} << shift, origin = crowding_ ? crowding_->origin : 0;
    rows_.for_each_block<true>(first, last, [&](const RowBlock& block) {
      const auto row = [&, f, shift, size, origin](int t, int64_t offset, int64_t source,
                                                   Sum weight) JG_INLINED {
        if constexpr (std::is_same_v<Record, Value>) {
          if (offset >= 0)
            f((offset - origin) >> shift, (offset - origin) & (size - 1), 1, source, weight);
        } else {
          for_each_piece(rows_, block, t, offset, source,
                         [&](int64_t to, int64_t from, int64_t count) JG_INLINED {
                           to -= origin;
                           do {
                             const int64_t at = to & (size - 1), part = lesser(count, size - at);
                             f(to >> shift, at, part, from, weight);
                             to += part, from += part, count -= part;
                           } while (count);
                         });
        }
      };
      for_each_update<Sum>(plan_, rows_, block, row);
    });
  }

  void add_records(const Value* records, int64_t count, Sum* __restrict sums) const {
    for (int64_t r = 0; r < count; ++r) sums[records[r].at] += records[r].value;
  }

  void add_records(const Piece* records, int64_t count, Sum* sums) const {
    const int64_t bytes =
        lesser<int64_t>(rows_.length * size_of(plan_.dense_type), kFetchedRecordBytes);
    const Updates updates = updates_;
    for_each_fetched(
        count, rows_ahead(kReadLinesAhead, bytes + kCacheLine / 2),
        [=](int64_t r) JG_INLINED { prefetch(updates.address(records[r].source), bytes); },
        [=](int64_t r) JG_INLINED {
          const Piece piece = records[r];
          add_run(sums + piece.at, updates, piece.source, piece.count, piece.weight);
        });
  }

  template <class Record>
  void sort_and_add() const {
    const int64_t size = tiles_.size, tiles = tiles_.count, pitch = tiles_.counters;
    // The rows are cut into parts, which threads count and then sort side by side.
    const int64_t tasks = rows_.count * kLeastTasks / greater(config_.task_bytes, tiles);
    const int64_t parts = crowding_
                              ? crowding_->parts
                              : worker_count(context_.pool, lesser<int64_t>(tasks, kMostSortParts));
    const auto start = [&](int64_t part) {
      return crowding_ ? crowding_->start(part)
                       : lesser(part * ceil_div(rows_.count, parts), rows_.count);
    };
    int64_t* cursors = context_.workspace.take<int64_t>(parts * pitch);
    int64_t* starts = context_.workspace.take<int64_t>(tiles + 1);
    std::fill_n(cursors, parts * pitch, 0);
    starts[0] = 0;
    const auto over_parts = [&](auto f) {
      parallel_for(context_.pool, parts, [&](int64_t part, int) {
        int64_t* own = &cursors[part * pitch];
        for_each_record<Record>(start(part), start(part + 1),
                                [=](int64_t tile, auto... rest) { f(own[tile], rest...); });
      });
    };

    over_parts([](int64_t& count, auto...) { ++count; });
    for (int64_t tile = 0, total = 0; tile < tiles; starts[++tile] = total) {
      for (int64_t part = 0; part < parts; ++part) {
        total += std::exchange(cursors[part * pitch + tile], total);
      }
    }
    Record* records = context_.workspace.take<Record>(starts[tiles]);
    over_parts([records, updates = updates_](int64_t& cursor, int64_t at, int64_t count,
                                             int64_t source, Sum weight) {
      Record* record = records + cursor++;
      __builtin_prefetch(reinterpret_cast<char*>(record) + kCacheLine, 1);
      *record = Record::of(at, count, updates, source, weight);
    });

    const int64_t per_share = records_per_share(starts[tiles], config_);
    const auto tile = [&](int64_t t) {
      const int64_t count = starts[t + 1] - starts[t];
      const int64_t own = lesser(size, plan_.table_size - t * size);
      if (crowding_) {
        const auto* hot = crowding_->find_hot(t);
        const int64_t spells = hot ? hot->bounds.size() - 1 : 1;
        if (spells > 1) return Tile{t * size, own, 0, spells, spells};  // its items are its spells
        return Tile{t * size, own, starts[t], starts[t + 1], 1};
      }
      const int64_t bytes = count * tiles_.record_length / plan_.bag * sizeof(Sum);
      const int64_t shares = std::clamp<int64_t>(
          greater(bytes / config_.share_bytes, count / per_share), 1, kMostShares);
      return Tile{t * size,      own,    starts[t],
                  starts[t + 1], shares, is_sparse_tile(count, rows_.length, own)};
    };
    const auto add = [&](const Tile& tile, Sum* sums) {
      int64_t first = tile.first, last = tile.last;
      if (crowding_ && tile.shares > 1) {
        const int64_t t = tile.begin / size;
        const auto before = [&](int part) {
          return part ? cursors[(part - 1) * pitch + t] : starts[t];
        };
        const std::vector<int>& bounds = crowding_->find_hot(t)->bounds;
        first = before(bounds[first]), last = before(bounds[last]);
      }
      add_records(records + first, last - first, sums);
    };
    const auto touched = [&](const Tile& tile, const auto& visit) {
      for (int64_t r = tile.first; r < tile.last; ++r) visit(records[r].at, records[r].count);
    };
    const int64_t largest = lesser(size, plan_.table_size);
    const int64_t cost = greater(scatter_cost<Sum>(plan_, rows_), starts[tiles] * kShortRowCost);
    TileSums<Sum>(call_, context_, {tiles, largest, false, cost, tile, add, touched}).run();
  }

  const Call& call_;
  const Plan& plan_;
  const Context& context_;
  const Updates updates_;
  const Rows& rows_;
  const Crowding* crowding_;
  const Config& config_ = context_.config;
  const BucketTiles tiles_{plan_, config_};
};

}  // namespace jaxgather::cpu::JG_LEVEL
