// One entry point for each kernel family.
#pragma once

#include "kernels/cuda/backend.h"
#include "kernels/cuda/strategy.h"

namespace jaxgather::cuda {

void gather_units(const Call& call, Stream stream);
void gather_runs(const Call& call, Stream stream);
void gather_staged(const Call& call, const StagedTile& tile, Stream stream);
void scatter_lines(const Call& call, const LineTile& tile, Stream stream);
void scatter_keys(const Call& call, Stream stream);
void scatter_sorted(const Call& call, Stream stream);
void sum_bags(const Call& call, Stream stream);
void dot_rows(const Call& call, Stream stream);

}  // namespace jaxgather::cuda
