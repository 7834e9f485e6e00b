// The CUDA kernels, as the handlers and lowering see them.
#pragma once

#include <vector>

#include "kernels/candidates.h"

struct CUstream_st;

namespace jaxgather::cuda {

using Stream = CUstream_st*;

// Every kernel that can run the plan, the fastest first. `changes` replace default settings.
// Needs no GPU.
std::vector<Candidate> candidates(Op op, const Plan& plan, const Settings& changes);

// Enqueues the work. Throws std::runtime_error if CUDA refuses it.
void run(Op op, const Call& call, const KernelRequest& request, Stream stream);

}  // namespace jaxgather::cuda
