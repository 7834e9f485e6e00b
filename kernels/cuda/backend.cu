#include "kernels/cuda/backend.h"

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/sorted_layout.h"

namespace jaxgather::cuda {
namespace {

Device current_device() {
  int ordinal;
  Device device;
  check(cudaGetDevice(&ordinal));
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
  check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               ordinal));
  check(cudaDeviceGetAttribute(&device.multiprocessor_shared_bytes,
                               cudaDevAttrMaxSharedMemoryPerMultiprocessor, ordinal));
  return device;
}

void gather(const Call& call, Stream stream) {
  const Plan& plan = call.plan;
  // Complex numbers may sit at half their size, which only the general kernel allows for.
  const bool items_aligned =
      (address_of(call.table) | address_of(call.dense)) % plan.item_bytes == 0;
  const auto tile = staged_tile(plan, current_device());
  if (tile && items_aligned) return gather_staged(call, *tile, stream);
  if (has_runs(plan, address_of(call.table)) && address_of(call.dense) % 16 == 0) {
    return gather_runs(call, stream);
  }
  gather_units(call, stream);
}

}  // namespace

void run(Op op, const Call& call, Stream stream) {
  // XLA passes a slice where it lies, even for an operand that the result should alias.
  if (call.base) {
    check(cudaMemcpyAsync(call.table, call.base, call.plan.table_size * call.plan.item_bytes,
                          cudaMemcpyDeviceToDevice, stream));
  }
  switch (op) {
    case Op::kGather:
      return gather(call, stream);
    case Op::kSum:
      return sum_bags(call, stream);
    case Op::kDot:
      return dot_rows(call, stream);
    case Op::kScatterKeys:
      return scatter_keys(call, stream);
    case Op::kScatterSorted:
      return scatter_sorted(call, stream);
    case Op::kScatterAdd:
      if (const auto tile = line_tile(call.plan, current_device())) {
        return scatter_lines(call, *tile, stream);
      }
      throw std::invalid_argument("this plan's rows must be sorted first");
  }
}

std::string describe(Op op, const Plan& plan) {
  if (op == Op::kSum) return "bag sums";
  if (op == Op::kDot) return "row dot products";
  if (op == Op::kScatterAdd && line_tile(plan)) return "sums by line in shared memory";
  if (op != Op::kGather) return "sums over sorted rows";
  if (staged_tile(plan, kH100)) return "axis staged in shared memory";
  if (!has_runs(plan, 0)) return "direct loads";
  return run_alignment(plan, 0) == 16 ? "aligned runs" : "shifted runs";
}

std::optional<std::vector<int64_t>> sorted_sizes(const Plan& plan) {
  if (line_tile(plan)) return std::nullopt;
  const SortedLayout layout(plan);
  if (!layout.fits(plan)) return std::vector<int64_t>{};
  return std::vector<int64_t>{layout.entries, layout.phases, layout.workspace_bytes(plan)};
}

}  // namespace jaxgather::cuda
