// Turns a custom call's attributes and buffers into a Call that is safe to run. docs/format.md
// defines them. Every function here throws std::invalid_argument on what it cannot accept.
#pragma once

#include "ffi/attributes.h"
#include "kernels/candidates.h"

namespace jaxgather {

struct Target {
  const char* name;
  Op op;
  int version;
  bool is_sorted = false;  // in version 1, a sorted scatter has a target of its own
};

// Stored programs hold these names, so none may be removed.
inline constexpr Target kTargets[] = {
    {"jaxgather_gather_v2", Op::kGather, 2},
    {"jaxgather_scatter_add_v2", Op::kScatterAdd, 2},
    {"jaxgather_reduce_v2", Op::kReduce, 2},
    {"jaxgather_dot_v2", Op::kDot, 2},
    {"jaxgather_sort_keys_v2", Op::kSortKeys, 2},
    {"jaxgather_gather_v1", Op::kGather, 1},
    {"jaxgather_scatter_add_v1", Op::kScatterAdd, 1},
    {"jaxgather_sum_v1", Op::kReduce, 1},
    {"jaxgather_dot_v1", Op::kDot, 1},
    {"jaxgather_scatter_keys_v1", Op::kSortKeys, 1},
    {"jaxgather_scatter_sorted_v1", Op::kScatterAdd, 1, true},
};

// Indexed by Type.
inline constexpr std::string_view kTypeNames[] = {
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
    "bfloat16",
    "float16",
    "float8_e5m2",
    "float8_e4m3",
    "float8_e3m4",
    "float8_e4m3fn",
    "float8_e5m2fnuz",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
};
static_assert(std::size(kTypeNames) == static_cast<size_t>(Type::kE4M3B11FNUZ) + 1);

// Indexed by Bounds.
inline constexpr std::string_view kBoundsNames[] = {"clip", "drop", "wrap"};

// Indexed by Match.
inline constexpr std::string_view kMatchNames[] = {"none", "select", "multiply", "count"};
// Indexed by Reduction.
inline constexpr std::string_view kReductionNames[] = {"sum",    "max",    "min",
                                                       "argmax", "argmin", "prod"};

const Target& target_named(std::string_view name);

struct Decoded {
  Call call;
  KernelRequest request;  // it points into the attributes
};

// The plan, checked for consistency, and the request. It has no pointers to buffers.
Decoded decode_plan(Op op, const Attributes& attributes);

// Once this returns, no index value can take a kernel outside `buffers`. Nor does a result overlap
// another buffer, except as a scatter in place.
Decoded decode_call(Op op, const Attributes& attributes, const Buffers& buffers);

}  // namespace jaxgather
