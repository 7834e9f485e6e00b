// The work that makes indices: a stable sort of each row, and prefix sums of integers.
#pragma once

#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/workspace.h"

namespace jaxgather::cpu {

struct SortKey {
  const void* data;
  int bytes;  // 1, 2, 4 or 8
  bool is_signed;
  // For a float, the bits of infinity and of the least number that is not taken for zero.
  uint64_t infinity, least;
};

// An array that is put in the keys' order.
struct Sorted {
  const void* from;
  void* to;
  int bytes;  // 1, 2, 4, 8 or 16
};

struct Sort {
  int64_t rows, length;       // the length fits 31 bits
  std::vector<SortKey> keys;  // the most significant first
  std::vector<Sorted> arrays;
  int32_t* order;  // gets each element's position in its row before the sort
};

void sort_rows(const Sort& sort, const Pool& pool, Workspace& workspace);

// Sums along the middle axis, which wrap around. An integer has 1, 2, 4 or 8 `bytes`.
struct PrefixSums {
  const void* terms;
  void* sums;
  int bytes;
  int64_t outer, length, inner;
  bool is_reversed;
};

void prefix_sums(const PrefixSums& sums, const Pool& pool);

}  // namespace jaxgather::cpu
