// The CPU kernels, as the handlers and lowering see them.
#pragma once

#include <string>
#include <vector>

#include "kernels/candidates.h"
#include "kernels/cpu/parallel.h"

namespace jaxgather::cpu {

// Every kernel that can run the plan, the fastest first. `changes` replace default settings.
std::vector<Candidate> candidates(Op op, const Plan& plan, const Settings& changes);

// Returns how many bytes of scratch did not fit the call's workspace, and came from the heap.
int64_t run(Op op, const Call& call, const KernelRequest& request, const Pool& pool);

// The instruction sets that this build and this processor have, oldest first.
std::vector<std::string> levels();
std::string level();
void set_level(const std::string& name);

}  // namespace jaxgather::cpu
