// One entry point for each kernel family.
#pragma once

#include "kernels/cuda/backend.h"
#include "kernels/cuda/tuning.h"

namespace jaxgather::cuda {

void gather_direct(Kernel kernel, const Call& call, const Config& config, Stream stream);
void gather_runs(const Call& call, const Config& config, Stream stream);
void gather_staged(const Call& call, const StagedTile& tile, Stream stream);
void scatter_lines(const Call& call, const LineTile& tile, Stream stream);
void scatter_atomically(const Call& call, const Config& config, Stream stream);
void write_sort_keys(const Call& call, const Config& config, Stream stream);
void scatter_sorted(const Call& call, const Config& config, Stream stream);
void sum_bags(Kernel kernel, const Call& call, const Config& config, Stream stream);
void dot_rows(const Call& call, const Config& config, Stream stream);
void sum_segments(Op op, const Call& call, const Config& config, Stream stream);

}  // namespace jaxgather::cuda
