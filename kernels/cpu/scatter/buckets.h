// A scatter that first sorts the updates by tile, with a stable counting sort, so that each tile is
// summed in the cache.
#pragma once

#include "kernels/cpu/counting_sort.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/scatter/tiles.h"
#include "kernels/cpu/scatter/updates.h"

namespace jaxgather::cpu::JG_LEVEL {

template <class Updates>
class BucketScatter {
  using Sum = typename Updates::Sum;

 public:
  BucketScatter(const Call& call, const Context& context, Updates updates, const Rows& rows)
      : call_(call), plan_(call.plan), context_(context), updates_(updates), rows_(rows) {}

  void run() const { rows_.length == 1 ? sort_and_add<Value>() : sort_and_add<Piece>(); }

 private:
  // The two kinds of record in a bucket, both for offset `at` of its tile. A `Value` holds a
  // one-element update itself, which saves a random read later. A `Piece` refers to `count`
  // contiguous updates.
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

  // Calls `f(tile, offset in it, count, dense offset, weight)` for rows [first, last). A row is
  // split wherever it crosses the edge of a tile.
  template <class Record, class F>
  JG_INLINE void for_each_record(int64_t first, int64_t last, F f) const {
    const int shift = tiles_.shift;
    const int64_t size = int64_t{1} << shift;
    rows_.for_each_block<true>(first, last, [&](const RowBlock& block) {
      const auto row = [&, f, shift, size](int t, int64_t offset, int64_t source,
                                           Sum weight) JG_INLINED {
        if constexpr (std::is_same_v<Record, Value>) {
          if (offset >= 0) f(offset >> shift, offset & (size - 1), 1, source, weight);
        } else {
          for_each_piece(rows_, block, t, offset, source,
                         [&](int64_t to, int64_t from, int64_t count) JG_INLINED {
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
    const int64_t size = tiles_.size, tiles = tiles_.count;
    const int64_t tasks = rows_.count * kLeastTasks / greater(config_.task_bytes, tiles);
    const int64_t parts = worker_count(context_.pool, lesser<int64_t>(tasks, kMostSortParts));
    const auto start = [&](int64_t part) {
      return lesser(part * ceil_div(rows_.count, parts), rows_.count);
    };
    CountingSort<int64_t> sort(context_.pool, context_.workspace, parts, tiles);
    Record* records = nullptr;
    sort.run(records, [&](int64_t part, auto is_placing, auto f) {
      const auto record = [=, updates = updates_](int64_t tile, int64_t at, int64_t count,
                                                  int64_t source, Sum weight) JG_INLINED {
        f(tile, is_placing ? Record::of(at, count, updates, source, weight) : Record{});
      };
      for_each_record<Record>(start(part), start(part + 1), record);
    });

    const int64_t per_partial = records_per_partial(sort.size(), config_);
    const auto tile = [&](int64_t t) {
      const int64_t first = sort.begin(t), count = sort.end(t) - first;
      const int64_t own = lesser(size, plan_.table_size - t * size);
      const int64_t bytes = count * tiles_.record_length / plan_.bag * sizeof(Sum);
      const int64_t partials = std::clamp<int64_t>(
          greater(bytes / config_.partial_bytes, count / per_partial), 1, kMostPartials);
      return Tile{t * size,      own,      first,
                  first + count, partials, is_sparse_tile(count, rows_.length, own)};
    };
    const auto add = [&](const Tile& tile, Sum* sums) {
      add_records(records + tile.first, tile.last - tile.first, sums);
    };
    const auto touched = [&](const Tile& tile, const auto& visit) {
      for (int64_t r = tile.first; r < tile.last; ++r) visit(records[r].at, records[r].count);
    };
    const int64_t largest = lesser(size, plan_.table_size);
    const int64_t cost = greater(scatter_cost<Sum>(plan_, rows_), sort.size() * kShortRowCost);
    TileSums<Sum>(call_, context_, {tiles, largest, false, cost, tile, add, touched}).run();
  }

  const Call& call_;
  const Plan& plan_;
  const Context& context_;
  const Updates updates_;
  const Rows& rows_;
  const Config& config_ = context_.config;
  const BucketTiles tiles_{plan_, config_};
};

}  // namespace jaxgather::cpu::JG_LEVEL
