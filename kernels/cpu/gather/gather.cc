// Gather: copies rows to the dense result. It sees byte widths, never dtypes.
#include "kernels/cpu/gather/sweep.h"
#include "kernels/cpu/level.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/moves.h"
#include "kernels/cpu/race.h"
#include "kernels/cpu/strips.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// A fill value, repeated far enough to be the source of a short row.
class FillRow {
 public:
  FillRow(const FillValue& value, int64_t row_bytes) {
    const int64_t needed = lesser<int64_t>(row_bytes, kBytes);
    for (int at = 0; at < needed; at += sizeof(FillValue)) store(bytes_ + at, value);
  }

  static constexpr int kBytes = 1024;
  const char* data() const { return bytes_; }

  void write(char* to, int64_t bytes) const {
    for (int64_t at = 0; at < bytes; at += kBytes) {
      copy_bytes(to + at, bytes_, lesser<int64_t>(kBytes, bytes - at));
    }
  }

 private:
  alignas(kCacheLine) char bytes_[kBytes];
};

static_assert((kMasked & 1) == 0 && (kOutside & 1) == 1, "the low bit selects a row's fill value");

// How rows are copied. Every mode gives the same result.
struct CopyMode {
  bool streams;           // the result is written past the caches
  bool prefetches_rows;   // the starts of rows are prefetched
  bool prefetches_lines;  // see `kCopyPrefetchBytes`; ignored if `streams` is set
};

class RowCopier {
 public:
  RowCopier(const Call& call, const Config& config)
      : plan_(call.plan),
        rows_(call, config),
        table_(static_cast<const char*>(call.table)),
        dense_(static_cast<char*>(call.dense)),
        item_shift_(__builtin_ctz(plan_.item_bytes)),
        row_bytes_(rows_.length << item_shift_),
        config_(config),
        sweep_(call, config, rows_),
        outside_(plan_.outside_fill, plan_.bounds == Bounds::kDrop ? row_bytes_ : 0),
        masked_(plan_.masked_fill, plan_.has_mask ? row_bytes_ : 0) {}

  void run(const Pool& pool) const {
    const int64_t task_bytes = copy_task_bytes(config_);
    if (row_bytes_ > kLeastTasks * task_bytes) return run_long_rows(pool);
    const int64_t cost = greater<int64_t>(row_bytes_, kLeastRowCost);
    const int64_t per_task = rows_.round_to_blocks(ceil_div(task_bytes, cost));
    const int64_t tasks = rows_.count / per_task;
    if (tasks < kLeastTasks) return copy_range(0, rows_.count, usual_mode());
    for_each_task(pool, tasks, [&](int64_t task, Race<CopyMode>& race) {
      const int64_t first = task * per_task,
                    last = task + 1 == tasks ? rows_.count : first + per_task;
      race.run(last - first, [&](CopyMode mode) { copy_range(first, last, mode); });
    });
  }

 private:
  CopyMode usual_mode() const {
    return {streams_rows_ && rows_.count * row_bytes_ >= config_.stream_bytes,
            !sweep_ && fetching_pays(table_bytes_, row_bytes_, config_),
            line_prefetch_pays(rows_.count * row_bytes_, config_)};
  }

  template <class F>
  void for_each_task(const Pool& pool, int64_t tasks, F f) const {
    const CopyMode usual = usual_mode();
    Race<CopyMode> race(usual);
    if (tasks >= kLeastRacedTasks) {
      const int64_t bytes = rows_.count * row_bytes_;
      const double gain = bytes < config_.stream_bytes ? kLeastCachedStreamGain : kLeastRaceGain;
      const bool tries_streaming = streaming_may_pay(bytes, config_);
      const bool tries_fetching =
          !sweep_ && row_bytes_ < kLongRowBytes && table_bytes_ > config_.cached_bytes / 2;
      const auto [streams, prefetches_rows, prefetches_lines] = usual;
      if (tries_streaming) race.enter({!streams, prefetches_rows, prefetches_lines}, gain);
      if (tries_fetching) race.enter({streams, !prefetches_rows, prefetches_lines}, kLeastRaceGain);
      if (tries_streaming && tries_fetching)
        race.enter({!streams, !prefetches_rows, prefetches_lines}, gain * kLeastRaceGain);
      if (prefetches_lines && !streams)
        race.enter({streams, prefetches_rows, false}, kLeastRaceGain);
    }
    parallel_for(pool, tasks, [&](int64_t task, int) { f(task, race); });
  }

  void copy_range(int64_t first, int64_t last, CopyMode mode) const {
    alignas(kCacheLine) char collected[kCollectedBytes];
    const bool collects = mode.streams && !streams_rows_;
    const bool block_fits = row_bytes_ * kBlockRows <= kCollectedBytes;
    const int64_t step = collects && !block_fits ? kCollectedBytes / row_bytes_ : last - first;
    if (mode.streams) mode.prefetches_lines = false;
    if (collects) mode.streams = false;
    with_move(row_bytes_, mode.streams, [&](auto move) {
      for (int64_t at = first; at < last; at += step) {
        rows_.for_each_block<true>(at, lesser(at + step, last), [&](const RowBlock& block) {
          char *result = dense_ + block.first * row_bytes_, *to = collects ? collected : result;
          block.clean ? copy_clean(block, to, move, mode) : copy_mixed(block, to, move, mode);
          if (collects) stream_bytes(result, collected, block.count * row_bytes_);
        });
      }
    });
    if (mode.streams || collects) finish_streaming();
  }

  // Copies row `t` of a block of `count` rows whose result starts at `to`.
  template <class Source, class Move>
  JG_INLINE void copy_row(char* to, Source source, int64_t t, int64_t count, Move move,
                          CopyMode mode) const {
    to += t * move.bytes();
    if constexpr (std::is_same_v<Move, Long>) {
      if (mode.prefetches_lines) return prefetching_(to, source, t, count);
    } else if (mode.prefetches_lines) {
      prefetch_beyond(to, kCopyPrefetchBytes);
      if (Move::kMost > kCacheLine) prefetch_beyond(to, kCopyPrefetchBytes + kCacheLine);
    }
    move(to, source(t));
  }

  template <class Move>
  void copy_clean(const RowBlock& block, char* __restrict to, Move move, CopyMode mode) const {
    const int n = block.count;
    const int64_t item = plan_.item_bytes;
    const auto copy = [&](auto source) JG_INLINED {
      const auto fetch = [&](int64_t t) JG_INLINED { fetch_row(source(t), move); };
      if constexpr (Move::kMost <= kTinyRowBytes) {
        const auto row = [&](int64_t t) JG_INLINED { move(to + t * move.bytes(), source(t)); };
        const Lookahead last(block.upcoming[0], block), other(block.upcoming[1], block);
        const Lookahead result(reinterpret_cast<std::uintptr_t>(to) + kCopyPrefetchBytes,
                               mode.prefetches_lines ? n * move.bytes() : 0, block);
        if (!mode.prefetches_rows)
          return for_each_row(n, row, last, other, result, sweep_.lookahead_for(block));
        const int lead = lesser(ahead_, n);
        for (int t = 0; t < lead; ++t) fetch(t);
        for_each_row(
            n - lead, [&](int64_t t) JG_INLINED { fetch(t + lead), row(t); }, last, other, result);
        for (int t = n - lead; t < n; ++t) row(t);
      } else {
        for_each_fetched(n, mode.prefetches_rows ? ahead_ : 0, fetch,
                         [&](int64_t t) JG_INLINED { copy_row(to, source, t, n, move, mode); });
      }
    };
    const char* origin = table_ + block.origin * item;
    const int32_t* relative = block.relative;
    const int64_t scale = block.scale * item;
    if (block.offsets) {
      copy([=, offsets = block.offsets](int64_t t) { return origin + offsets[t] * item; });
    } else if (scale == move.bytes()) {
      copy([=](int64_t t) { return origin + relative[t] * move.bytes(); });
    } else {
      copy([=](int64_t t) { return origin + relative[t] * scale; });
    }
  }

  // Copies every row, reading masked and out-of-bounds rows from offset 0, and then overwrites
  // those with their fill value. For short rows that is faster than a branch that cannot be
  // predicted.
  template <class Move>
  void copy_then_fill(const RowBlock& block, char* to, Move move, CopyMode mode) const {
    int32_t rows[kBlockRows];
    RowBlock all = block;
    for (int t = 0; t < all.count; ++t) rows[t] = greater(block.relative[t], 0);
    all.relative = rows;
    copy_clean(all, to, move, mode);
    const char* fills[] = {masked_.data(), outside_.data()};
    const int32_t* relative = block.relative;
    if constexpr (std::is_same_v<Move, Exactly<4>>) {  // as wide as an offset, so this vectorises
      if (!block.may_overhang) {
        const auto masked = load<uint32_t>(fills[0]), outside = load<uint32_t>(fills[1]);
        for (int t = 0, n = block.count; t < n; ++t) {
          const uint32_t read = load<uint32_t>(to + 4 * t),
                         fill = relative[t] & 1 ? outside : masked;
          store(to + 4 * t, relative[t] < 0 ? fill : read);
        }
        return;
      }
    }
    const int unread = find_within(relative, block.count, INT32_MIN, 0, rows);
    for (int i = 0; i < unread; ++i) {
      const int t = rows[i];
      if (relative[t] <= kOverhangs) {
        copy_unusual(block, t, to + t * move.bytes(), move, mode);
      } else {
        move(to + t * move.bytes(), fills[relative[t] & 1]);
      }
    }
  }

  template <class Move>
  void copy_mixed(const RowBlock& block, char* to, Move move, CopyMode mode) const {
    if (block.relative && move.bytes() <= kLongestBranchFreeRow && !mode.streams)
      return copy_then_fill(block, to, move, mode);
    const char* fills[] = {masked_.data(), outside_.data()};
    const auto source = [&](int64_t t) JG_INLINED {
      const int64_t offset = block.offset(t);
      return offset >= 0 ? table_ + (offset << item_shift_) : fills[offset & 1];
    };
    for_each_fetched(
        block.count, mode.prefetches_rows ? ahead_ : 0,
        [&](int64_t t) JG_INLINED { fetch_row(source(t), move); },
        [&](int64_t t) JG_INLINED {
          const int64_t offset = block.offset(t);
          if (offset <= kOverhangs || (move.bytes() > FillRow::kBytes && offset < 0)) {
            return copy_unusual(block, t, to + t * move.bytes(), move, mode);
          }
          copy_row(to, source, t, block.count, move, mode);
        });
  }

  // Copies a padded window's row that overhangs the table, or fills a row too long for a `FillRow`.
  // For a short row, filling it all and then copying the part inside the table is faster than
  // walking its parts.
  template <class Move>
  JG_INLINE void copy_unusual(const RowBlock& block, int t, char* row, Move move,
                              CopyMode mode) const {
    if (plan_.bounds != Bounds::kDrop || mode.streams || move.bytes() > FillRow::kBytes)
      return copy_part(block, t, row, 0, move.bytes(), mode);
    move(row, outside_.data());
    const auto [at, offset, count] = rows_.piece_inside(block, t);
    copy_bytes(row + (at << item_shift_), table_ + (offset << item_shift_), count << item_shift_);
  }

  // Copies bytes [begin, end) of a row of any kind.
  __attribute__((noinline)) void copy_part(const RowBlock& block, int t, char* row, int64_t begin,
                                           int64_t end, CopyMode mode) const {
    const auto piece = [&](int64_t at, int64_t offset, int64_t count) {
      const int64_t from = greater(at << item_shift_, begin);
      const int64_t bytes = lesser((at + count) << item_shift_, end) - from;
      if (bytes <= 0) return;
      if (offset < 0) return (offset == kMasked ? masked_ : outside_).write(row + from, bytes);
      const char* source = table_ + ((offset - at) * plan_.item_bytes + from);
      if (mode.streams && bytes >= kLeastStreamedBytes)
        return stream_bytes(row + from, source, bytes);
      if (mode.prefetches_lines && bytes >= kCopyPrefetchBytes)
        return copy_prefetching(row + from, source, bytes, source, kCopyPrefetchBytes);
      // The C library's string moves write whole lines without reading them first.
      if (bytes >= kCopyPrefetchBytes) return void(std::memcpy(row + from, source, bytes));
      copy_bytes(row + from, source, bytes);
    };
    if (block.offset(t) <= kOverhangs) return rows_.for_each_piece(block, t, piece);
    piece(0, block.offset(t), rows_.length);
  }

  // For rows so long that each is split into several tasks.
  void run_long_rows(const Pool& pool) const {
    // Parts are whole cache lines, so that none cuts an element or its fill value.
    const int64_t part = ceil_div(config_.task_bytes, kCacheLine) * kCacheLine;
    const int64_t parts = ceil_div(row_bytes_, part);
    for_each_task(pool, rows_.count * parts, [&](int64_t task, Race<CopyMode>& race) {
      const int64_t row = task / parts, begin = task % parts * part;
      const int64_t end = lesser(begin + part, row_bytes_);
      race.run(end - begin, [&](CopyMode mode) {
        rows_.for_each_block(row, row + 1, [&](const RowBlock& block) {
          copy_part(block, 0, dense_ + row * row_bytes_, begin, end, mode);
        });
        finish_streaming();
      });
    });
  }

  const Plan& plan_;
  const Rows rows_;
  const char* table_;
  char* dense_;
  const int item_shift_;
  const int64_t row_bytes_;
  const Config& config_;
  const Sweep sweep_;
  const FillRow outside_, masked_;
  const Prefetching prefetching_{{row_bytes_}};
  const int64_t table_bytes_ = plan_.table_size << item_shift_;
  const int ahead_ = rows_ahead(kCopiedLinesAhead, row_bytes_);
  // Whether rows can be streamed one by one. Otherwise they are first collected in a buffer.
  const bool streams_rows_ =
      (reinterpret_cast<std::uintptr_t>(dense_) | row_bytes_) % kCacheLine == 0 ||
      row_bytes_ >= lesser<int64_t>(config_.task_bytes, kLongRowBytes);
};

template <int kBytes>
void copy_strips_of(const Call& call, const Context& context) {
  const char* table = static_cast<const char*>(call.table);
  char* dense = static_cast<char*>(call.dense);
  for_each_strip(call.plan, context, kBytes, [&](const Strip& strip) {
    char* staged = static_cast<char*>(strip.scratch);
    strip.for_each_row(table, [&](int64_t at, int64_t to) {
      copy_bytes(staged + to * kBytes, table + at * kBytes, strip.width * kBytes);
    });
    strip.for_each_lookup(
        dense, kBytes,
        [=](int64_t at, int64_t from) {
          std::memcpy(dense + at * kBytes, staged + from * kBytes, kBytes);
        },
        [&](int64_t at) { std::memcpy(dense + at * kBytes, &call.plan.outside_fill, kBytes); });
  });
}

void advise_result(const Call& call) {
  advise_huge_pages(call.dense, call.plan.rows * call.plan.run * call.plan.item_bytes);
}

}  // namespace

void copy_rows(const Call& call, const Context& context) {
  advise_result(call);
  RowCopier(call, context.config).run(context.pool);
}

void copy_strips(const Call& call, const Context& context) {
  advise_result(call);
  constexpr KernelFunction* kByLog2[] = {copy_strips_of<1>, copy_strips_of<2>, copy_strips_of<4>,
                                         copy_strips_of<8>};
  kByLog2[__builtin_ctz(call.plan.item_bytes)](call, context);
}

}  // namespace jaxgather::cpu::JG_LEVEL
