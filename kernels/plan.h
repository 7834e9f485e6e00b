// The loop plan that every kernel walks. jaxgather/_backends/plan.py makes it; ffi/decode.cc checks
// it.
//
// A plan is a nest of loops around a contiguous run of elements. Each position in the nest is a
// *row*. Rows lie one after another in the *dense* array (a gather's result, a scatter's updates)
// and wherever the strides and indices put them in the *table* (`lax.gather`'s operand).
//
// 2x4 windows of a 16x8 table at four starts:
//
//   loop   extent   table stride   index stride         run: 4
//     0      4           0              2
//     1      2           8              0
//
// Row 5 is at (2, 1), so it starts at 1*8 + starts[4]*8 + starts[5] in the table, and at 5*4 in
// the dense array.
//
// In a sum, each `bag` of consecutive rows shares one dense row. In a *ragged* sum a bag has
// `segments` dense rows, and an array says to which of them each of its rows belongs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JG_INLINE __host__ __device__ __forceinline__
#else
#define JG_INLINE inline __attribute__((always_inline))
#endif
#define JG_INLINED __attribute__((always_inline))  // the same for a lambda

namespace jaxgather {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

constexpr int kMaxLoops = 16;
constexpr int kMaxComponents = 8;

static_assert(kMaxLoops <= 32, "CUDA keeps a bit for each loop in a uint32_t");

enum class Op {
  kGather,      // dense[row] = table[row]
  kScatterAdd,  // table[row] += weight[row] * dense[row / bag]
  kReduce,      // dense[row / bag] += weight[row] * table[row]
  kDot,         // products[row] = table[row] . dense[row / bag]
  kSortKeys,    // CUDA: the destination of each row of a scatter, for XLA to sort
};

// How a coordinate that is out of range is handled.
enum class Bounds : uint8_t { kClip, kDrop, kWrap };

// How the rows that share a dense row combine, column by column. The last two give the position in
// its bag of the first row that wins, or -1.
enum class Reduction : uint8_t { kSum, kMax, kMin, kArgMax, kArgMin, kProduct };

// A sum by segment may compare a key of the table with one of the dense array, column by column.
// Where they differ, `kSelect` leaves the term out and `kMultiply` multiplies it by zero. `kCount`
// counts the matches, and the table itself holds the keys.
enum class Match : uint8_t { kNone, kSelect, kMultiply, kCount };

// Integers come first, in order of size, which `is_integer` and `size_of` rely on.
// clang-format off
enum class Type : uint8_t {
  kS8, kU8, kS16, kU16, kS32, kU32, kS64, kU64,
  kF32, kF64, kBF16, kF16,
  kE5M2, kE4M3, kE3M4, kE4M3FN, kE5M2FNUZ, kE4M3FNUZ, kE4M3B11FNUZ,
};
// clang-format on

JG_INLINE constexpr bool is_integer(Type type) { return type <= Type::kU64; }

JG_INLINE constexpr int size_of(Type type) {
  if (is_integer(type)) return 1 << (static_cast<int>(type) / 2);
  return type == Type::kF32 ? 4 : type == Type::kF64 ? 8 : type <= Type::kF16 ? 2 : 1;
}

// How far one step of each loop moves through an array, in elements. Zero broadcasts.
struct Strides {
  int64_t of[kMaxLoops];
};

// One entry of the index vector: a coordinate on one axis of the table.
struct Component {
  const void* data;
  Type type;
  int window_loop;  // a loop whose position is added before bounds apply (padded windows), or -1
  int64_t size;     // of the axis
  int64_t last;     // the largest coordinate that is in bounds
  int64_t stride;   // of the axis
  Strides steps;    // through `data`
};

// A value repeated to 16 bytes, so that it fills an access of any width.
struct alignas(16) FillValue {
  uint64_t halves[2];
};

struct Plan {
  Bounds bounds;
  bool wrap_negative;  // add the axis size to a negative index first
  bool has_mask, has_weights;
  bool has_base;  // a scatter adds to what the table holds, not to zeros

  int item_bytes;  // all that a gather knows of the dtype
  Type table_type, dense_type;
  Type sum_type;  // of accumulators, weights and dot products

  int rank, component_count;
  int64_t table_size, rows, run;
  int64_t bag;  // consecutive rows that share one dense row
  int64_t extent[kMaxLoops];
  Strides table, mask, weight;
  Component components[kMaxComponents];
  FillValue outside_fill, masked_fill;

  // These describe a ragged plan. In any other plan, `segments` is 0 and `parts` is 1.
  int64_t segments;
  bool has_offsets;  // a bag has `segments + 1` offsets, in place of a segment id for each row
  Strides segment;   // through the ids, or to a bag's first offset
  int64_t parts;     // a row's equal heads, each with a weight or a dot product of its own
  Reduction reduction;
  Match match;
  // If not 0, a ragged scatter makes a *compact* table of this many rows. It holds only the table
  // rows that get an update, in order, followed by zeros.
  int64_t capacity;
};

JG_INLINE constexpr int64_t dense_rows(const Plan& plan) {
  return plan.rows / plan.bag * (plan.segments ? plan.segments : 1);
}

JG_INLINE constexpr bool gives_positions(const Plan& plan) {
  return plan.reduction == Reduction::kArgMax || plan.reduction == Reduction::kArgMin;
}

// A plan and the buffers that it was checked against.
struct Call {
  Plan plan;
  void* table;
  const void* base;  // what a scatter adds to, if XLA has not already put it in `table`
  void* dense;
  const uint8_t* mask;
  const void* weights;
  const void *table_keys, *dense_keys;  // of a match, with the shapes of `table` and `dense`
  const int32_t* segments;              // ids or offsets, with any values
  void* products;
  // For each row of a compact table, its row number in the full table. An unused row gets the full
  // table's row count.
  int32_t* distinct;
  uint32_t *keys, *order, *phases;  // of a sorted scatter; see cuda/scatter/sorted_layout.h
  void* workspace;
  int64_t workspace_bytes;
};

template <class T>
JG_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JG_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

JG_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace jaxgather
