// Huge pages.
#pragma once

#include "kernels/plan.h"

namespace jaxgather::cpu {

// Page faults cost more than the copy into a large, fresh buffer. Small ones are left alone.
void advise_huge_pages(void* data, int64_t bytes);

void set_huge_pages(bool enabled);

}  // namespace jaxgather::cpu
