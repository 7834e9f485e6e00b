// The CPU kernels, as the handlers see them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/plan.h"

namespace jaxgather::cpu {

struct Pool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

void run(Op op, const Call& call, const Pool& pool);

// The kernel that `run` picks for this plan.
std::string describe(Op op, const Plan& plan);

// The instruction sets that this build and this processor have, oldest first.
std::vector<std::string> levels();
std::string level();
void set_level(const std::string& name);

void set_huge_pages(bool enabled);

}  // namespace jaxgather::cpu
