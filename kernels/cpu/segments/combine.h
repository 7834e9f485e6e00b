// Combines consecutive terms of one segment in registers, a few vectors of columns at a time.
#pragma once

#include "kernels/cpu/vectors.h"
#include "kernels/extremes.h"

namespace jaxgather::cpu::JG_LEVEL {

// A position takes the room of one sum, so that it can lie in the same lane of a vector.
template <class Sum>
using PositionAs = std::conditional_t<sizeof(Sum) == 4, int32_t, int64_t>;

// A block of terms, ready for the innermost loops.
template <class Sum>
struct Operands {
  void* source;
  Type source_type;
  int64_t run, parts;
  const Sum* weights;
  Ranking<Sum> ranking;
  const int32_t* rows;
  int ahead;  // `offsets` goes on for this many beyond the last term
  int64_t offsets[kBlockRows + kMostSummedRowsAhead], weight_offsets[kBlockRows];
};

template <class Sum, int kWidth>
struct Adding {
  static constexpr int kMostVectors = 8;
  using Values = Vector<Sum, kWidth>;
  Values sums;

  JG_INLINE void start(const Operands<Sum>&, int) { sums = Values{}; }
  JG_INLINE void take(const Operands<Sum>&, int, Values values) { sums += values; }
  JG_INLINE void load_from(const Sum* running, int64_t) { sums = load<Values>(running); }
  JG_INLINE void append(const Adding& later) { sums += later.sums; }
  JG_INLINE void store_to(Sum* running, int64_t) const { store(running, sums); }
};

template <class Sum, int kWidth>
struct Choosing {
  static constexpr int kMostVectors = 4;
  using Values = Vector<Sum, kWidth>;
  using Rows = Vector<PositionAs<Sum>, kWidth>;
  Values ranks;
  Rows rows;

  // The lowest rank there is, as if the first term had it.
  JG_INLINE void start(const Operands<Sum>& from, int t) {
    constexpr Sum kLowest = std::is_integral_v<Sum> ? 0 : -std::numeric_limits<Sum>::infinity();
    ranks = Values{} + kLowest, rows = Rows{} + from.rows[t];
  }
  JG_INLINE void take(const Operands<Sum>& from, int t, Values values) {
    append({from.ranking(values), Rows{} + from.rows[t]});
  }
  JG_INLINE void load_from(const Sum* running, int64_t run) {
    ranks = load<Values>(running), rows = load<Rows>(running + run);
  }
  JG_INLINE void append(const Choosing& later) {
    const auto wins = beats(later.ranks, ranks);
    ranks = wins ? later.ranks : ranks, rows = wins ? later.rows : rows;
  }
  JG_INLINE void store_to(Sum* running, int64_t run) const {
    store(running, ranks), store(running + run, rows);
  }
};

template <class Accumulator, class Sum>
JG_INLINE void put(const Accumulator& later, Sum* running, int64_t run, bool continues) {
  if (!continues) return later.store_to(running, run);
  Accumulator earlier;
  earlier.load_from(running, run);
  earlier.append(later);
  earlier.store_to(running, run);
}

// Makes `running` the result of terms [begin, end), or if it `continues` appends them to it.
// With `kEach`, every column has a weight of its own.
template <class Source, template <class, int> class Accumulator, bool kEach,
          class Sum = typename Source::Sum>
void combine(const Operands<Sum>& from, int begin, int end, Sum* running, bool continues) {
  const int64_t parts = kEach ? 1 : from.parts, width = parts == 1 ? from.run : from.run / parts;
  const int64_t* ahead = from.offsets + from.ahead;
  for (int64_t part = 0, column = 0; part < parts; ++part) {
    const auto pass = [&](int64_t, auto columns) JG_INLINED {
      constexpr int kWidth = lesser<int>(columns, kLanes<Sum>), kCount = columns / kWidth;
      constexpr int kPerLine = kCacheLine / sizeof(typename Source::Stored);
      const Source source = Source{from.source, from.source_type}.from(column);
      const Sum* weights = from.weights + (kEach ? column : part);
      Accumulator<Sum, kWidth> own[kCount];
#pragma GCC unroll 8
      for (int v = 0; v < kCount; ++v) own[v].start(from, begin);
      for (int t = begin; t < end; ++t) {
        for (int i = 0; i < columns; i += kPerLine)
          __builtin_prefetch(source.address(ahead[t] + i));
        if (columns > 1) __builtin_prefetch(source.address(ahead[t] + columns - 1));
        const Source row = source.from(from.offsets[t]);
        const Sum* weight = weights + from.weight_offsets[t];
#pragma GCC unroll 8
        for (int v = 0; v < kCount; ++v) {
          const auto values = load_sums<kWidth>(row, v * kWidth);
          if constexpr (kEach) {
            own[v].take(from, t, values * load<Vector<Sum, kWidth>>(weight + v * kWidth));
          } else {
            own[v].take(from, t, values * load<Sum>(weight));
          }
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kCount; ++v)
        put(own[v], running + column + v * kWidth, from.run, continues);
      column += columns;
    };
    constexpr int kMost = Source::kTyped ? Accumulator<Sum, 1>::kMostVectors * kLanes<Sum> : 1;
    for_each_vector<kMost>(width, pass);
  }
}

// Appends one running result to another.
template <template <class, int> class Accumulator, class Sum>
void merge(Sum* earlier, const Sum* later, int64_t run) {
  for_each_vector<kLanes<Sum>>(run, [&](int64_t at, auto width) JG_INLINED {
    Accumulator<Sum, width> own;
    own.load_from(later + at, run);
    put(own, earlier + at, run, true);
  });
}

}  // namespace jaxgather::cpu::JG_LEVEL
