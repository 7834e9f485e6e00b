// Gather: copies rows to the dense result. It sees byte widths, never dtypes.
#include "kernels/cpu/gather/sweep.h"
#include "kernels/cpu/level.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/strips.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// Ways to move one row.
template <int kBytes>
struct Exactly {
  static constexpr bool kShort = kBytes <= kTinyRowBytes;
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
  static constexpr bool kShort = kHead + kTail <= kTinyRowBytes;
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
    // A wide move across two cache lines is slow, so the second is half as wide if that is enough.
    if constexpr (kBytes >= 32) {
      if (2 * bytes <= 3 * kBytes) return f(Overlapping<kBytes, kBytes / 2>{{bytes}});
    }
    if constexpr (kBytes > 1) f(Overlapping<kBytes, kBytes>{{bytes}});
  } else {
    with_move<2 * kBytes>(bytes, streaming, f);
  }
}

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
static_assert(kOutside == kMasked + 1 && kOutside == -1, "unread rows are found as [kMasked, 0)");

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
        masked_(plan_.masked_fill, plan_.has_mask ? row_bytes_ : 0) {
    const bool whole_lines =
        (reinterpret_cast<std::uintptr_t>(dense_) | row_bytes_) % kCacheLine == 0;
    streaming_ = rows_.count * row_bytes_ >= config_.stream_bytes &&
                 (whole_lines || row_bytes_ >= lesser<int64_t>(config_.task_bytes, kLongRowBytes));

    const int64_t near_bytes =
        (row_bytes_ <= kTinyRowBytes ? kTinyRowReach : 1) * config_.cached_bytes;
    scattered_ = !sweep_ && plan_.table_size << item_shift_ > near_bytes;
    ahead_ = rows_ahead(kCopiedLinesAhead, row_bytes_);
  }

  void run(const Pool& pool) const {
    const int64_t cost = greater<int64_t>(row_bytes_, kLeastRowCost);
    if (row_bytes_ > kLeastTasks * config_.task_bytes) return run_long_rows(pool);
    const int64_t per_task = rows_.whole_frames(ceil_div(config_.task_bytes, cost));
    const int64_t tasks = rows_.count / per_task;
    if (tasks < kLeastTasks) return copy_range(0, rows_.count);
    parallel_for(pool, tasks, [&](int64_t task, int) {
      copy_range(task * per_task, task + 1 == tasks ? rows_.count : (task + 1) * per_task);
    });
  }

 private:
  void copy_range(int64_t first, int64_t last) const {
    with_move(row_bytes_, streaming_, [&](auto move) {
      rows_.for_each_block<true>(first, last, [&](const RowBlock& block) {
        block.clean ? copy_clean(block, move) : copy_mixed(block, move);
      });
    });
    if (streaming_) finish_streaming();
  }

  template <class Move>
  JG_INLINE void fetch(const char* from, Move move) const {
    if (move.bytes() <= kOneLineRowBytes) return __builtin_prefetch(from);
    prefetch_row(from, move.bytes());
  }

  template <class Move>
  void copy_clean(const RowBlock& block, Move move) const {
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
          n, scattered_ ? ahead_ : 0, [&](int64_t t) JG_INLINED { fetch(source(t), move); }, row);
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

  // Copies every row, an unread one from offset 0, and then fills the unread ones. For short rows
  // that is quicker than a branch that cannot be predicted.
  template <class Move>
  void copy_then_fill(const RowBlock& block, Move move) const {
    int32_t rows[kBlockRows];
    RowBlock all = block;
    for (int t = 0; t < all.count; ++t) rows[t] = greater(block.relative[t], 0);
    all.relative = rows;
    copy_clean(all, move);
    char* to = dense_ + block.first * move.bytes();
    const char* fills[] = {masked_.data(), outside_.data()};
    const int32_t* relative = block.relative;
    const int unread = find_within(relative, block.count, kMasked, 0, rows);
    for (int i = 0; i < unread; ++i)
      move(to + rows[i] * move.bytes(), fills[relative[rows[i]] & 1]);
  }

  template <class Move>
  void copy_mixed(const RowBlock& block, Move move) const {
    if (block.relative && move.bytes() <= kLongestBranchFreeRow && !streaming_)
      return copy_then_fill(block, move);
    char* to = dense_ + block.first * move.bytes();
    const char* fills[] = {masked_.data(), outside_.data()};
    const auto source = [&](int64_t offset) JG_INLINED {
      return offset >= 0 ? table_ + (offset << item_shift_) : fills[offset & 1];
    };
    for_each_fetched(
        block.count, scattered_ ? ahead_ : 0,
        [&](int64_t t) JG_INLINED { fetch(source(block.offset(t)), move); },
        [&](int64_t t) JG_INLINED {
          const int64_t offset = block.offset(t);
          if (offset <= kOverhangs || (move.bytes() > FillRow::kBytes && offset < 0)) {
            return copy_part(block, t, 0, move.bytes());
          }
          move(to + t * move.bytes(), source(offset));
        });
  }

  // Bytes [begin, end) of any row.
  __attribute__((noinline)) void copy_part(const RowBlock& block, int t, int64_t begin,
                                           int64_t end) const {
    char* row = dense_ + (block.first + t) * row_bytes_;
    const auto piece = [&](int64_t at, int64_t offset, int64_t count) {
      const int64_t from = greater(at << item_shift_, begin);
      const int64_t bytes = lesser((at + count) << item_shift_, end) - from;
      if (bytes <= 0) return;
      if (offset < 0) return (offset == kMasked ? masked_ : outside_).write(row + from, bytes);
      const char* source = table_ + ((offset - at) * plan_.item_bytes + from);
      if (streaming_ && bytes >= kLeastStreamedBytes)
        return stream_bytes(row + from, source, bytes);
      copy_bytes(row + from, source, bytes);
    };
    if (block.offset(t) <= kOverhangs) return rows_.for_each_piece(block, t, piece);
    piece(0, block.offset(t), rows_.length);
  }

  // Rows so long that each makes several tasks.
  void run_long_rows(const Pool& pool) const {
    // Parts are whole cache lines, so that none cuts an element or its fill value.
    const int64_t part = ceil_div(2 * config_.task_bytes, kCacheLine) * kCacheLine;
    const int64_t parts = ceil_div(row_bytes_, part);
    parallel_for(pool, rows_.count * parts, [&](int64_t task, int) {
      const int64_t row = task / parts, begin = task % parts * part;
      rows_.for_each_block(row, row + 1, [&](const RowBlock& block) {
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
  const Config& config_;
  const Sweep sweep_;
  const FillRow outside_, masked_;
  bool streaming_;  // the result is written past the caches
  bool scattered_;  // rows are likely to miss the cache, and so are prefetched
  int ahead_;       // rows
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
    strip.for_each_pick(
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
