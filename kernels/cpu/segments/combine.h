// Combines consecutive terms of one segment in registers, a few vectors of columns at a time.
#pragma once

#include "kernels/cpu/vectors.h"
#include "kernels/extremes.h"

namespace jaxgather::cpu::JG_LEVEL {

template <int kWidth, class Source>
JG_INLINE Lanes<typename Source::Sum, kWidth> load_lanes(Source source, int64_t at) {
  if constexpr (kWidth == 1) {
    return source[at];
  } else {
    return load_sums<kWidth>(source, at);
  }
}

// A block of terms, ready for the innermost loops.
template <class Sum>
struct Operands {
  void* source;
  Type source_type;
  int64_t run, parts;
  const Sum* weights;
  const Sum *source_keys, *result_keys;  // of a match
  Ranking<Sum> ranking;
  const int32_t* rows;
  bool straddles;  // whether a row's vectors may start in the middle of a cache line
  int ahead;       // prefetch distance; `offsets` is padded by this many entries
  int64_t offsets[kBlockRows + kMostSummedRowsAhead], weight_offsets[kBlockRows];
};

template <class Sum, int kWidth>
struct SumAccumulator {
  static constexpr int kMostVectors = 8;
  using Values = Lanes<Sum, kWidth>;
  Values sums;

  JG_INLINE void start(const Operands<Sum>&, int) { sums = Values{}; }
  JG_INLINE void take(const Operands<Sum>&, int, Values values) { sums += values; }
  JG_INLINE void load_from(const Sum* running, int64_t) { sums = load<Values>(running); }
  JG_INLINE void append(const SumAccumulator& later) { sums += later.sums; }
  JG_INLINE void store_to(Sum* running, int64_t) const { store(running, sums); }
};

template <class Sum, int kWidth>
struct ProductAccumulator {
  static constexpr int kMostVectors = 4;
  using Values = Lanes<Sum, kWidth>;
  Values products;

  JG_INLINE void start(const Operands<Sum>&, int) { products = Values{} + 1; }
  JG_INLINE void take(const Operands<Sum>&, int, Values values) { products *= values; }
  JG_INLINE void load_from(const Sum* running, int64_t) { products = load<Values>(running); }
  JG_INLINE void append(const ProductAccumulator& later) { products *= later.products; }
  JG_INLINE void store_to(Sum* running, int64_t) const { store(running, products); }
};

template <class Sum, int kWidth>
struct ExtremeAccumulator {
  static constexpr int kMostVectors = 4;
  using Values = Lanes<Sum, kWidth>;
  using Rows = Lanes<PositionAs<Sum>, kWidth>;
  Values ranks;
  Rows rows;

  // Starts at the lowest possible rank, with the first term's row as the winner.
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
  JG_INLINE void append(const ExtremeAccumulator& later) {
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

// A long row takes several passes. Each pass covers this many segments: enough to repay its set-up,
// and few enough that all the columns of a row are still read at about the same time.
constexpr int kGroupedSegments = 16;

// Segments that follow each other in a block. Segment `s` has terms [starts[s], starts[s + 1]).
template <class Sum>
struct SegmentGroup {
  int count;
  const int* starts;
  const int32_t* destinations;  // each term's row number in `results`
  Sum* results;
  int64_t pitch;   // 0 if there is one segment and `results` points at its row
  bool continues;  // whether to combine with what `results` already holds
};

// With `kWeightPerColumn`, every column has a weight of its own.
template <class Source, template <class, int> class Accumulator, bool kWeightPerColumn,
          class Sum = typename Source::Sum>
void combine(const Operands<Sum>& from, const SegmentGroup<Sum> group) {
  const int64_t parts = kWeightPerColumn ? 1 : from.parts,
                width = parts == 1 ? from.run : from.run / parts;
  const int64_t* ahead = from.offsets + from.ahead;
  for (int64_t part = 0, column = 0; part < parts; ++part) {
    const auto pass = [&](int64_t, auto columns) JG_INLINED {
      constexpr int kWidth = lesser<int>(columns, kLanes<Sum>), kCount = columns / kWidth;
      constexpr int kPerLine = kCacheLine / sizeof(typename Source::Stored);
      const Source source = Source{from.source, from.source_type}.from(column);
      const Sum* weights = from.weights + (kWeightPerColumn ? column : part);
      const bool straddles = columns > 1 && from.straddles;
      for (int s = 0, t = group.starts[0]; s < group.count; ++s) {
        Sum* running = group.results + group.destinations[t] * group.pitch + column;
        Accumulator<Sum, kWidth> own[kCount];
#pragma GCC unroll 8
        for (int v = 0; v < kCount; ++v) own[v].start(from, t);
        for (const int end = group.starts[s + 1]; t < end; ++t) {
          for (int i = 0; i < columns; i += kPerLine)
            __builtin_prefetch(source.address(ahead[t] + i));
          if (straddles) __builtin_prefetch(source.address(ahead[t] + columns - 1));
          const Source row = source.from(from.offsets[t]);
          const Sum* weight = weights + from.weight_offsets[t];
#pragma GCC unroll 8
          for (int v = 0; v < kCount; ++v) {
            const auto values = load_lanes<kWidth>(row, v * kWidth);
            if constexpr (kWeightPerColumn) {
              own[v].take(from, t, values * load<Lanes<Sum, kWidth>>(weight + v * kWidth));
            } else {
              own[v].take(from, t, values * load<Sum>(weight));
            }
          }
        }
#pragma GCC unroll 8
        for (int v = 0; v < kCount; ++v)
          put(own[v], running + v * kWidth, from.run, group.continues);
      }
      column += columns;
    };
    constexpr int kMost =
        Source::kTyped ? Accumulator<Sum, 1>::kMostVectors * kLanes<Sum> : kLanes<Sum>;
    for_each_vector<kMost>(width, pass);
  }
}

// Sums the terms whose keys equal those of their segment.
template <class Sum, Match kMatch>
void combine_matching(const Operands<Sum>& from, const SegmentGroup<Sum> group) {
  const Sum *source = static_cast<const Sum*>(from.source), *keys = from.source_keys;
  const int64_t* ahead = from.offsets + from.ahead;
  for_each_vector<4 * kLanes<Sum>>(from.run, [&](int64_t column, auto columns) JG_INLINED {
    constexpr int kWidth = lesser<int>(columns, kLanes<Sum>), kCount = columns / kWidth;
    using Values = Lanes<Sum, kWidth>;
    for (int s = 0, t = group.starts[0]; s < group.count; ++s) {
      const int64_t row = group.destinations[t];
      const Sum* wanted = from.result_keys + row * from.run + column;
      SumAccumulator<Sum, kWidth> own[kCount] = {};
      for (const int end = group.starts[s + 1]; t < end; ++t) {
        for (int i = 0; i < columns; i += kCacheLine / sizeof(Sum)) {
          __builtin_prefetch(keys + ahead[t] + column + i);
          if constexpr (kMatch != Match::kCount) __builtin_prefetch(source + ahead[t] + column + i);
        }
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          const int64_t at = from.offsets[t] + column + v * kWidth;
          const auto matches = load<Values>(keys + at) == load<Values>(wanted + v * kWidth);
          const Values term = kMatch == Match::kCount ? Values{} + 1 : load<Values>(source + at);
          own[v].sums += matches ? term : kMatch == Match::kMultiply ? term * 0 : Values{};
        }
      }
      Sum* running = group.results + row * group.pitch + column;
#pragma GCC unroll 4
      for (int v = 0; v < kCount; ++v) put(own[v], running + v * kWidth, from.run, group.continues);
    }
  });
}

// Adds each of the terms [begin, end) to its own row of `sums`, whose first row is `origin`.
template <class Source, bool kWeightPerColumn, class Sum = typename Source::Sum>
void add_each(const Operands<Sum>& from, int begin, int end, const int32_t* rows, int32_t origin,
              Sum* sums) {
  const int64_t run = from.run, parts = kWeightPerColumn ? 1 : from.parts, width = run / parts;
  const int64_t* ahead = from.offsets + from.ahead;
  for (int64_t part = 0, column = 0; part < parts; ++part) {
    const auto pass = [&](int64_t, auto columns) JG_INLINED {
      constexpr int kWidth = lesser<int>(columns, kLanes<Sum>);
      constexpr int kPerLine = kCacheLine / sizeof(typename Source::Stored);
      using Values = Lanes<Sum, kWidth>;
      const Source source = Source{from.source, from.source_type}.from(column);
      const Sum* weights = from.weights + (kWeightPerColumn ? column : part);
      Sum* const first = sums + column;
      for (int t = begin; t < end; ++t) {
        for (int i = 0; columns > 1 && i < columns; i += kPerLine)
          __builtin_prefetch(source.address(ahead[t] + i));
        const Source row = source.from(from.offsets[t]);
        const Sum* weight = weights + from.weight_offsets[t];
        Sum* to = first + (rows[t] - origin) * run;
        const Sum shared = load<Sum>(weight);
#pragma GCC unroll 8
        for (int at = 0; at < columns; at += kWidth) {
          const Values values = load_lanes<kWidth>(row, at);
          store(to + at,
                load<Values>(to + at) +
                    (kWeightPerColumn ? values * load<Values>(weight + at) : values * shared));
        }
      }
      column += columns;
    };
    for_each_vector<(Source::kTyped ? 4 : 1) * kLanes<Sum>>(width, pass);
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
