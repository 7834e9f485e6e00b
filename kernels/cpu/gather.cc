// Gather: copies rows to the dense result. It sees byte widths, never dtypes.
#include "kernels/cpu/level.h"
#include "kernels/cpu/strips.h"
#include "kernels/cpu/sweep.h"

JG_DECLARE_LEVEL(JG_LEVEL)

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// Ways to move one row.
template <int kBytes>
struct Exactly {
  static constexpr bool kShort = kBytes <= 16;
  JG_INLINE static constexpr int64_t bytes() { return kBytes; }
  JG_INLINE void operator()(char* to, const char* from) const {
    constexpr int kStep = lesser(kBytes, kVectorBytes);
    for (int at = 0; at < kBytes; at += kStep) store(to + at, load<Vector<char, kStep>>(from + at));
  }
};

struct AnyLength {
  static constexpr bool kShort = false;
  int64_t length;
  JG_INLINE int64_t bytes() const { return length; }
};

// A little over kHead bytes, as two moves that overlap.
template <int kHead, int kTail>
struct Overlapping : AnyLength {
  static constexpr bool kShort = kHead + kTail <= 16;
  JG_INLINE void operator()(char* to, const char* from) const {
    Exactly<kHead>()(to, from);
    Exactly<kTail>()(to + length - kTail, from + length - kTail);
  }
};

struct Long : AnyLength {
  JG_INLINE void operator()(char* to, const char* from) const { copy_bytes(to, from, length); }
};

struct Streamed : AnyLength {
  JG_INLINE void operator()(char* to, const char* from) const { stream_bytes(to, from, length); }
};

template <int kBytes = 1, class F>
void with_move(int64_t bytes, bool streaming, F f) {
  if constexpr (kBytes > kCacheLine) {
    streaming ? f(Streamed{{bytes}}) : f(Long{{bytes}});
  } else if (bytes == kBytes && !streaming) {
    f(Exactly<kBytes>());
  } else if (bytes < 2 * kBytes && !streaming) {
    // Wide moves that straddle cache lines are dear, so spare one where half will do.
    if constexpr (kBytes >= 32) {
      if (2 * bytes <= 3 * kBytes) return f(Overlapping<kBytes, kBytes / 2>{{bytes}});
    }
    if constexpr (kBytes > 1) f(Overlapping<kBytes, kBytes>{{bytes}});
  } else {
    with_move<2 * kBytes>(bytes, streaming, f);
  }
}

// A fill value, repeated far enough to be the source of a short row.
class Fill {
 public:
  Fill(const Pattern& pattern, int64_t row_bytes) {
    const int64_t needed = lesser<int64_t>(row_bytes, kBytes);
    for (int at = 0; at < needed; at += sizeof(Pattern)) store(bytes_ + at, pattern);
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

class RowCopier {
 public:
  explicit RowCopier(const Call& call)
      : plan_(call.plan),
        rows_(call),
        table_(static_cast<const char*>(call.table)),
        dense_(static_cast<char*>(call.dense)),
        item_shift_(__builtin_ctz(plan_.item_bytes)),
        row_bytes_(rows_.length << item_shift_),
        limits_(thresholds_of(plan_)),
        sweep_(call, rows_),
        outside_(plan_.outside_fill, plan_.bounds == Bounds::kDrop ? row_bytes_ : 0),
        masked_(plan_.masked_fill, plan_.has_mask ? row_bytes_ : 0) {
    // Streaming parts of cache lines is slow, so rows must be whole lines, or long.
    const bool whole_lines =
        (reinterpret_cast<std::uintptr_t>(dense_) | row_bytes_) % kCacheLine == 0;
    streaming_ = rows_.count * row_bytes_ >= limits_.stream_bytes &&
                 (whole_lines || row_bytes_ >= lesser<int64_t>(limits_.task_bytes, 1024));

    // The core overlaps the misses of short rows by itself, as long as they hit the L3 cache.
    const int64_t near_bytes = (row_bytes_ <= 16 ? 16 : 1) * limits_.cached_bytes;
    scattered_ = !sweep_ && plan_.table_size << item_shift_ > near_bytes;
    // Enough rows ahead to keep a few dozen cache lines on their way.
    ahead_ = greater<int64_t>(64 / ceil_div(row_bytes_, kCacheLine), 2);
  }

  void run(const Pool& pool) const {
    // A short row costs about what a part of a cache line does.
    const int64_t cost = greater<int64_t>(row_bytes_, 8);
    if (row_bytes_ > 4 * limits_.task_bytes) return run_long_rows(pool);
    const int64_t per_task = rows_.whole_tiles(ceil_div(limits_.task_bytes, cost));
    const int64_t tasks = rows_.count / per_task;
    if (tasks < 4) return copy_rows(0, rows_.count);
    parallel_for(pool, tasks, [&](int64_t task, int) {
      copy_rows(task * per_task, task + 1 == tasks ? rows_.count : (task + 1) * per_task);
    });
  }

 private:
  void copy_rows(int64_t first, int64_t last) const {
    with_move(row_bytes_, streaming_, [&](auto move) {
      rows_.for_each_block<true>(first, last, [&](const Block& block) {
        block.clean ? copy_clean(block, move) : copy_mixed(block, move);
      });
    });
    if (streaming_) finish_streaming();
  }

  template <class Move>
  JG_INLINE void prefetch_row(const char* from, Move move) const {
    if (move.bytes() <= 8) return __builtin_prefetch(from);
    prefetch(from, lesser<int64_t>(move.bytes(), 4 * kCacheLine));
  }

  template <class Move>
  void copy_clean(const Block& block, Move move) const {
    const int n = block.count;
    const int64_t item = plan_.item_bytes;
    char* __restrict to = dense_ + block.first * move.bytes();
    const auto copy = [&](auto source) JG_INLINED {
      const auto row = [&](int64_t t) JG_INLINED { move(to + t * move.bytes(), source(t)); };
      if constexpr (Move::kShort) {
        if (!scattered_) {
          return for_each_row(n, row, Lookahead(block.upcoming, block.upcoming_bytes, block),
                              sweep_.beside(block));
        }
      }
      for_each_fetched(
          n, scattered_ ? ahead_ : 0, [&](int64_t t) JG_INLINED { prefetch_row(source(t), move); },
          row);
    };
    const char* base = table_ + block.base * item;
    const int32_t* picks = block.picks;
    const int64_t scale = block.scale * item;
    if (block.offsets) {
      copy([=, offsets = block.offsets](int64_t t) { return base + offsets[t] * item; });
    } else if (scale == move.bytes()) {
      copy([=](int64_t t) { return base + picks[t] * move.bytes(); });
    } else {
      copy([=](int64_t t) { return base + picks[t] * scale; });
    }
  }

  // Short rows are copied as if all were read, and the others are then filled: no branch to guess.
  template <class Move>
  void copy_then_fill(const Block& block, Move move) const {
    int32_t rows[kBlockRows];
    Block all = block;
    for (int t = 0; t < all.count; ++t) rows[t] = greater(block.picks[t], 0);
    all.picks = rows;
    copy_clean(all, move);
    char* to = dense_ + block.first * move.bytes();
    const char* fills[] = {masked_.data(), outside_.data()};
    const int32_t* picks = block.picks;
    const int unread = find_within(picks, block.count, kMasked, 0, rows);
    for (int i = 0; i < unread; ++i) move(to + rows[i] * move.bytes(), fills[picks[rows[i]] & 1]);
  }

  template <class Move>
  void copy_mixed(const Block& block, Move move) const {
    if (block.picks && move.bytes() <= kCacheLine && !streaming_)
      return copy_then_fill(block, move);
    char* to = dense_ + block.first * move.bytes();
    const char* fills[] = {masked_.data(), outside_.data()};
    const auto source = [&](int64_t offset) JG_INLINED {
      return offset >= 0 ? table_ + (offset << item_shift_) : fills[offset & 1];
    };
    for_each_fetched(
        block.count, scattered_ ? ahead_ : 0,
        [&](int64_t t) JG_INLINED { prefetch_row(source(block.offset(t)), move); },
        [&](int64_t t) JG_INLINED {
          const int64_t offset = block.offset(t);
          if (offset <= kSplit || (move.bytes() > Fill::kBytes && offset < 0)) {
            return copy_part(block, t, 0, move.bytes());
          }
          move(to + t * move.bytes(), source(offset));
        });
  }

  // Bytes [begin, end) of any row.
  __attribute__((noinline)) void copy_part(const Block& block, int t, int64_t begin,
                                           int64_t end) const {
    char* row = dense_ + (block.first + t) * row_bytes_;
    const auto piece = [&](int64_t at, int64_t offset, int64_t count) {
      const int64_t from = greater(at << item_shift_, begin);
      const int64_t bytes = lesser((at + count) << item_shift_, end) - from;
      if (bytes <= 0) return;
      if (offset < 0) return (offset == kMasked ? masked_ : outside_).write(row + from, bytes);
      const char* source = table_ + ((offset - at) * plan_.item_bytes + from);
      if (streaming_ && bytes >= 4 * kCacheLine) return stream_bytes(row + from, source, bytes);
      copy_bytes(row + from, source, bytes);
    };
    if (block.offset(t) <= kSplit) return rows_.for_each_piece(block, t, piece);
    piece(0, block.offset(t), rows_.length);
  }

  // Rows so long that each makes several tasks.
  void run_long_rows(const Pool& pool) const {
    const int64_t part = 2 * limits_.task_bytes, parts = ceil_div(row_bytes_, part);
    parallel_for(pool, rows_.count * parts, [&](int64_t task, int) {
      const int64_t row = task / parts, begin = task % parts * part;
      rows_.for_each_block(row, row + 1, [&](const Block& block) {
        copy_part(block, 0, begin, lesser(begin + part, row_bytes_));
      });
      finish_streaming();
    });
  }

  const Plan& plan_;
  const Rows rows_;
  const char* table_;
  char* dense_;
  const int item_shift_;
  const int64_t row_bytes_;
  const Thresholds limits_;
  const Sweep sweep_;
  const Fill outside_, masked_;
  bool streaming_, scattered_;
  int ahead_;
};

template <int kBytes>
void gather_strips(const Call& call, const Pool& pool) {
  const char* table = static_cast<const char*>(call.table);
  char* dense = static_cast<char*>(call.dense);
  for_each_strip(call.plan, pool, kBytes, [&](const Strip& strip) {
    char* staged = static_cast<char*>(strip.scratch);
    strip.for_each_row(table, [&](int64_t at, int64_t to) {
      copy_bytes(staged + to * kBytes, table + at * kBytes, strip.width * kBytes);
    });
    strip.for_each_pick(
        dense, kBytes,
        [=](int64_t at, int64_t from) {
          std::memcpy(dense + at * kBytes, staged + from * kBytes, kBytes);
        },
        [&](int64_t at) { std::memcpy(dense + at * kBytes, &call.plan.outside_fill, kBytes); });
  });
}

// What the other two are tested against.
void gather_general(const Call& call) {
  const Plan& plan = call.plan;
  char* to = static_cast<char*>(call.dense);
  for (int64_t row = 0; row < plan.rows; ++row) {
    const int64_t offset = locate(call, row);
    const void* fill = offset == kMasked ? &plan.masked_fill : &plan.outside_fill;
    for (int64_t i = 0; i < plan.run; ++i, to += plan.item_bytes) {
      const char* table = static_cast<const char*>(call.table);
      std::memcpy(to, offset < 0 ? fill : table + (offset + i) * plan.item_bytes, plan.item_bytes);
    }
  }
}

}  // namespace

void gather(const Call& call, const Pool& pool) {
  const Plan& plan = call.plan;
  advise_huge_pages(call.dense, plan.rows * plan.run * plan.item_bytes);
  const GatherStrategy strategy = gather_strategy(plan);
  if (strategy == GatherStrategy::kGeneral) return gather_general(call);
  if (strategy == GatherStrategy::kRows) return RowCopier(call).run(pool);
  constexpr decltype(&gather) kByLog2[] = {gather_strips<1>, gather_strips<2>, gather_strips<4>,
                                           gather_strips<8>};
  kByLog2[__builtin_ctz(plan.item_bytes)](call, pool);
}

}  // namespace jaxgather::cpu::JG_LEVEL
