// `locate` for hundreds of rows at a time, in loops that vectorise.
//
// Kernels get *blocks* of table offsets and never see an index type, a mask or a bounds rule.
//
// The loops are cut into *frames* of at most `block_rows` rows: all of the innermost loops, and as
// many steps as fit of the next one, the *cut* loop. A *lap* is all the steps of the cut loop. A
// block is a frame or a part of one. Every frame walks each array in the same way, so those walks
// are worked out once for the whole call. `Rows::resolve` has an example.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "kernels/cpu/tuning.h"
#include "kernels/resolve.h"
#include "kernels/views.h"

namespace jaxgather::cpu::JG_LEVEL {

// A padded window's row that overhangs the table has the offset `kOverhangs - origin`, where
// `origin` is its offset at coordinate 0 of the span's axis.
constexpr int kOverhangs = -3;
static_assert(kOverhangs < kMasked && kOverhangs < kOutside, "kernels test `offset <= kOverhangs`");

struct RowBlock {
  int64_t first;  // row
  int count;
  bool clean;               // no offset is negative
  const int64_t* offsets;   // or null, and then they are `origin + relative[t] * scale`
  const int32_t* relative;  // kOutside and kMasked stand for themselves here too; an
                            // overhanging row has `kOverhangs` less its relative origin
  int64_t origin, scale;
  const int64_t* starts;  // along the span, for overhanging rows
  const void* weights;    // one for each row, in the sum type; or null
  // Where the next block's indices are likely to be in the last two index arrays, for a kernel to
  // fetch as it works.
  struct Upcoming {
    std::uintptr_t begin = 0;
    int64_t bytes = 0;
  } upcoming[2] = {};
  bool may_overhang = false;

  JG_INLINE int64_t offset(int64_t t) const {
    if (offsets) return offsets[t];
    const int64_t own = relative[t], unread = own >> 63;  // a branch would be hard to predict
    if (__builtin_expect(own <= kOverhangs, 0)) return own - origin;
    return (own & unread) | ((origin + own * scale) & ~unread);
  }

  // Calls `f` with `offset`, or a quicker function that does the same for this block.
  template <class F>
  JG_INLINE void with_offsets(F f) const {
    if (offsets || !clean) return f([block = *this](int64_t t) { return block.offset(t); });
    f([relative = relative, origin = origin, scale = scale](int64_t t) {
      return origin + relative[t] * scale;
    });
  }
};

class Rows {
 public:
  Rows(const Call& call, const Config& config);

  int64_t count, length;  // with a padded window's span taken into the row

  // `rows` rounded up to whole frames, unless it is less than one.
  int64_t whole_frames(int64_t rows) const {
    return rows < frame_rows_ ? rows : ceil_div(rows, frame_rows_) * frame_rows_;
  }

  // Calls `f(block)` over rows [first, last). Only a caller that passes `kRelative` gets blocks
  // without `offsets`.
  template <bool kRelative = false, class F>
  void for_each_block(int64_t first, int64_t last, F f) const {
    BlockScratch scratch;
    while (first < last) {
      const RowBlock block = fits_int32_ ? resolve<int32_t>(first, last, kRelative, scratch)
                                         : resolve<int64_t>(first, last, kRelative, scratch);
      f(block);
      first += block.count;
    }
  }

  // Calls `f(offset in the row, table offset or kOutside, elements)` over an overhanging row.
  template <class F>
  void for_each_piece(const RowBlock& block, int t, F f) const {
    const AxisBounds<int64_t> axis(plan_, plan_.components[span_.component]);
    const int64_t origin = kOverhangs - block.offset(t), run = plan_.run;
    for (int64_t cell = 0, cells; cell < span_.cells; cell += cells) {
      const int64_t coordinate = block.starts[t] + cell, place = axis.place(coordinate);
      cells = span_.cells - cell;
      if (place == kOutside) {
        if (coordinate < 0) cells = lesser(cells, -coordinate);
        f(cell * run, int64_t{kOutside}, cells * run);
      } else {
        const bool repeats = axis.bounds == Bounds::kClip && place != coordinate;
        cells = repeats ? 1 : lesser(cells, axis.size - place);
        f(cell * run, origin + place * run, cells * run);
      }
    }
  }

  // The one piece of an overhanging row that is in the table, if the rest is dropped.
  struct Piece {
    int64_t at, offset, count;
  };
  JG_INLINE Piece piece_inside(const RowBlock& block, int t) const {
    const int64_t start = block.starts[t], first = greater<int64_t>(start, 0), run = plan_.run;
    const int64_t end = lesser(start + span_.cells, plan_.components[span_.component].size);
    if (first >= end) return {0, 0, 0};
    return {(first - start) * run, kOverhangs - block.offset(t) + first * run, (end - first) * run};
  }

 private:
  // An array's offsets within a frame: `t * step`, or else `pattern[t]`.
  struct Walk {
    int64_t step = 0;
    std::vector<int64_t> pattern;

    bool is_constant() const { return step == 0 && pattern.empty(); }

    // Calls `f(t - first, offset)` for t in [first, first + count).
    template <class F>
    JG_INLINE void for_each(int first, int count, F f) const {
      const int64_t by = step, start = first * by;
      if (!pattern.empty()) {
        const int64_t* offsets = pattern.data() + first;
        for (int t = 0; t < count; ++t) f(t, offsets[t]);
      } else if (by == 0) {
        for (int t = 0; t < count; ++t) f(t, int64_t{0});
      } else if (by == 1) {
        for (int t = 0; t < count; ++t) f(t, start + t);
      } else if (by == 2) {
        for (int t = 0; t < count; ++t) f(t, start + 2 * int64_t{t});
      } else if (by == 3) {
        for (int t = 0; t < count; ++t) f(t, start + 3 * int64_t{t});
      } else {
        for (int t = 0; t < count; ++t) f(t, start + t * by);
      }
    }
  };

  // Loops that run over whole vectors may pass the end of an array by this much.
  static constexpr int kSlack = 16;

  // A *slot* is `repeat_` consecutive rows that share their indices and their mask.
  template <class Int>
  struct SlotArrays {
    alignas(64) Int coordinates[kBlockRows], of_slot[kBlockRows], of_row[kBlockRows + kSlack];
    alignas(64) Int states[kBlockRows];  // of slots: 0, kOutside, kMasked or kOverhangs
    Int stack_starts[kBlockRows];        // of slots, if any stack overhangs
  };

  struct BlockScratch {
    alignas(64) int64_t offsets[kBlockRows];
    alignas(64) char weights[kBlockRows * 8];
    alignas(64) int64_t starts[kBlockRows], slot_starts[kBlockRows];
    union {
      SlotArrays<int32_t> in_32_bits;
      SlotArrays<int64_t> in_64_bits;
    };

    SlotArrays<int32_t>& arrays(int32_t) { return in_32_bits; }
    SlotArrays<int64_t>& arrays(int64_t) { return in_64_bits; }
  };

  template <class Int>
  struct Slots;

  int find_stack(int rank) const;
  // Whether a step of this loop moves to another slot.
  bool selects(int loop) const;
  template <class Int>
  std::vector<Int> pattern_of(const Strides& strides, int rank) const;
  template <class Int>
  void make_table_pattern(int rank);
  Walk walk_of(const Strides& strides, int rank) const;
  template <class Int>
  void load_coordinates(int c, const Slots<Int>& slots, int count) const;
  template <class Int>
  void apply_component(int c, Slots<Int>& slots) const;
  const void* weights_of(const Position& position, int skip, int n, char* room) const;
  template <class Int>
  RowBlock resolve(int64_t first, int64_t last, bool allow_relative, BlockScratch& scratch) const;
  template <class Int>
  const Int* spread(Slots<Int>& slots, const Int* pattern) const;
  template <class Int, class Offset>
  void mark_unread(const Slots<Int>& slots, int skip, int n, const Offset* from, Offset* to) const;
  template <class Int, class Offset>
  void correct_stacks(const Slots<Int>& slots, int skip, int n, Offset* offsets) const;

  const Call& call_;
  const Plan& plan_;
  bool fits_int32_;  // a frame's offsets and all coordinates fit 32 bits
  Span span_;
  // The component whose padded window makes the innermost loop, or -1. Those rows are a *stack*.
  // Most stacks lie inside the table, so each is located as one slot, and the others are corrected.
  int stack_ = -1;
  int cut_;            // the cut loop, which is the outermost of a frame
  int64_t cut_steps_;  // how many of its steps a frame has
  int frame_rows_;
  int64_t lap_rows_;                  // rows in a lap
  int repeat_ = 1;                    // rows in a slot
  bool folded_[kMaxComponents] = {};  // the component is already added into `table_`
  // The table's offsets within a frame, in one of the two widths. Empty for a plain list of rows.
  std::tuple<std::vector<int32_t>, std::vector<int64_t>> table_;
  Walk mask_, weight_, indices_[kMaxComponents], shifts_[kMaxComponents];
};

}  // namespace jaxgather::cpu::JG_LEVEL
