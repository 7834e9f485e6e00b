// The CUDA kernels, as the handlers see them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/plan.h"

struct CUstream_st;

namespace jaxgather::cuda {

using Stream = CUstream_st*;

// Enqueues the work. Throws std::runtime_error if CUDA refuses it.
void run(Op op, const Call& call, Stream stream);

// The kernel that `run` picks for this plan on an H100, given aligned buffers. Needs no GPU.
std::string describe(Op op, const Plan& plan);

// If a scatter's rows must be sorted: its entries, phases and workspace bytes, or an empty list if
// the rows are too many.
std::optional<std::vector<int64_t>> sorted_sizes(const Plan& plan);

}  // namespace jaxgather::cuda
