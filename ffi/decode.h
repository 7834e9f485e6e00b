// Turns a custom call's attribute and buffers into a Call that is safe to run.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/plan.h"

namespace jaxgather {

struct Buffer {
  void* data;
  int64_t bytes;
};

struct Target {
  const char* name;
  Op op;
};

// Exported programs hold these names. A new attribute layout gets new names beside them.
inline constexpr Target kTargets[] = {
    {"jaxgather_gather_v1", Op::kGather},
    {"jaxgather_scatter_add_v1", Op::kScatterAdd},
    {"jaxgather_sum_v1", Op::kSum},
    {"jaxgather_dot_v1", Op::kDot},
    {"jaxgather_scatter_keys_v1", Op::kScatterKeys},
    {"jaxgather_scatter_sorted_v1", Op::kScatterSorted},
};

constexpr size_t result_count(Op op) {
  return op == Op::kScatterKeys || op == Op::kScatterSorted ? 2 : 1;
}

// All three throw std::invalid_argument.

Op op_of(const char* target);

// The plan alone, checked for consistency. It has no index pointers.
Plan decode_plan(Op op, const int64_t* words, size_t count);

// Once this returns, no index value can take a kernel outside `buffers`: the call's arguments,
// then its results. Nor does a result overlap another buffer, except as a scatter in place.
Call decode_call(Op op, const int64_t* words, size_t count, const std::vector<Buffer>& buffers);

}  // namespace jaxgather
