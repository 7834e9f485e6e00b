// Which CUDA kernel a plan gets, and in what tiles.
#pragma once

#include "kernels/views.h"

namespace jaxgather::cuda {

constexpr int kWarp = 32;
constexpr int kSector = 32;                     // bytes, the least that memory delivers
constexpr int kPortableSharedBytes = 96 << 10;  // what every GPU since Ampere gives a block

struct Device {
  int multiprocessors;
  int shared_bytes;                 // the most that one block can have
  int multiprocessor_shared_bytes;  // for all its blocks together

  // How many blocks with this much shared memory fit on a multiprocessor. CUDA adds 1 KiB to each.
  int resident_blocks(int64_t bytes) const { return multiprocessor_shared_bytes / (bytes + 1024); }
};

constexpr Device kH100{132, 227 << 10, 228 << 10};

// The widest access, up to 16 bytes, that divides all the numbers or-ed into `bits`.
inline int width_dividing(uint64_t bits) {
  bits |= 16;
  return static_cast<int>(bits & (~bits + 1));
}

// The widest access that suits every run of a table that starts at `address`.
inline int run_alignment(const Plan& plan, std::uintptr_t address) {
  uint64_t elements = plan.run;
  for (int loop = 0; loop < plan.rank; ++loop) elements |= plan.table.of[loop];
  for (int c = 0; c < plan.component_count; ++c) {
    if (plan.components[c].last > 0) elements |= plan.components[c].stride;
  }
  return width_dividing(elements * plan.item_bytes | address);
}

// Runs that are 16-byte accesses by themselves gain nothing from a span.
inline Span useful_span(const Plan& plan, std::uintptr_t table) {
  return run_alignment(plan, table) == 16 ? Span{} : span_of(plan);
}

// Whether enough 16-byte pieces of the result come from one row each.
inline bool has_runs(const Plan& plan, std::uintptr_t table) {
  const int64_t bytes = plan.run * useful_span(plan, table).cells * plan.item_bytes;
  if (plan.tuning != Tuning::kDefault) return plan.tuning == Tuning::kMiniature && bytes >= 16;
  const int alignment = run_alignment(plan, table);
  if (alignment == 16) return bytes >= 32;
  return bytes >= (bytes % 16 == 0 ? 16 : alignment >= 4 ? 128 : 32);
}

// The plan as the kernels with a shared-memory axis take it, if they can.
inline std::optional<AlongAxis> shared_axis_of(const Plan& plan) {
  const auto along = along_axis_of(plan);
  if (!along || plan.run * plan.item_bytes >= 16) return std::nullopt;
  if (plan.tuning == Tuning::kGeneral || plan.bounds == Bounds::kWrap) return std::nullopt;
  const int64_t all = along->index.outer | along->index.pick | along->index.inner |
                      along->mask.outer | along->mask.pick | along->mask.inner | along->outer |
                      along->picks | along->inner;
  return all <= INT32_MAX ? along : std::nullopt;
}

// A block holds table[group of outer, whole axis, width columns] and serves `picks` picks of each.
struct StagedTile {
  AlongAxis along;
  int group, width, picks;
  int threads, shared_bytes, shared_limit;
};

inline std::optional<StagedTile> staged_tile(const Plan& plan, Device device) {
  const auto along = shared_axis_of(plan);
  const int item = plan.item_bytes;
  if (!along || along->axis > device.shared_bytes / item) return std::nullopt;
  const bool miniature = plan.tuning == Tuning::kMiniature;

  const int64_t usual = miniature ? 256 : 16 << 10, column = along->axis * item;
  int64_t width = along->inner;
  if (width * column > usual && width * item > kSector) {
    int64_t bytes = miniature ? kSector : 128;
    // Narrower strips are better than a tile that takes much over half of a multiprocessor.
    const int64_t largest = device.multiprocessor_shared_bytes / 16 * 9;
    while (bytes > kSector && bytes * along->axis > largest) bytes /= 2;
    width = lesser(width, bytes / item);
  }
  if (width * column + 16 > device.shared_bytes) return std::nullopt;

  // Staging reads the whole axis. Direct loads read a sector for each pick, though along the last
  // axis the L1 cache serves most of them.
  const int64_t least_picks = along->inner == 1 ? along->axis / 2 : along->axis * item / 16;
  if (along->picks < least_picks && !miniature) return std::nullopt;

  int64_t group = 1, picks = along->picks;
  const int64_t strips = ceil_div(along->inner, width);
  if (strips == 1) {
    group = usual / (greater(along->axis, picks) * width * item);
    if (!miniature) group = lesser(group, along->outer / (2 * device.multiprocessors));
    group = greater<int64_t>(lesser(group, along->outer), 1);
  }
  // Long lists of picks are split, each part with its own copy of the tile.
  const int64_t part = ceil_div(greater(4 * along->axis, usual / (width * item)), 16) * 16;
  if (picks > 2 * part) picks = part;
  const int64_t blocks = ceil_div(along->outer, group) * strips * ceil_div(along->picks, picks);
  if (blocks < device.multiprocessors / 2 && !miniature) return std::nullopt;

  // Fewer blocks fit beside a larger tile, so each needs more threads to keep loads in flight.
  const int bytes = static_cast<int>(group * width * column + 16);
  const int resident = device.resident_blocks(bytes);
  const int threads = resident >= 12 ? 128 : resident >= 4 ? 256 : resident >= 2 ? 512 : 1024;
  return StagedTile{
      *along, static_cast<int>(group), static_cast<int>(width), static_cast<int>(picks), threads,
      bytes,  device.shared_bytes};
}

// Neighbouring columns are read together, and handed to their warps through two buffers
// of places and values. This is the size of one, with padding that spreads it over the banks.
JG_INLINE constexpr int exchange_slots(int warps) { return warps * kWarp + kWarp; }

// A warp sums one *line*, table[group of outer, whole axis, one column], in shared memory.
struct LineTile {
  AlongAxis along;
  int group, warps;
  int pitch;  // sums from one line to the next; odd, to spread a column over the banks
  int shared_bytes, shared_limit;
};

// An exported program has fixed this choice: a plan that gets a tile must always get one, on any
// device. Only the number of warps depends on the device.
inline std::optional<LineTile> line_tile(const Plan& plan, Device device = kH100) {
  const auto along = shared_axis_of(plan);
  const int sum_bytes = size_of(plan.sum_type);
  if (!along || along->axis >= kPortableSharedBytes / 2 / sum_bytes) return std::nullopt;
  // A line is read and written whole, which a few additions in place do not repay.
  if (plan.has_base && 8 * along->picks < along->axis) return std::nullopt;
  // Few lines with many picks would leave the GPU to a handful of warps.
  if (along->picks > 1024 && along->picks > 8 * along->outer * along->inner) return std::nullopt;

  int64_t group = 1;
  if (along->inner == 1) {
    group = lesser<int64_t>(1024 / greater(along->axis, along->picks),
                            along->outer / (plan.tuning == Tuning::kMiniature ? 2 : 4096));
    group = greater<int64_t>(group, 1);
  }
  const int pitch = static_cast<int>(group * along->axis) | 1;
  int warps = along->inner == 1 ? 4 : 8;
  const auto bytes = [&] {
    const int slots = along->inner == 1 ? 0 : 2 * exchange_slots(warps);
    return warps * pitch * sum_bytes + slots * (sum_bytes + 4);
  };
  const int limit = lesser(device.shared_bytes, kPortableSharedBytes);
  while (warps > 1 && bytes() > limit) warps /= 2;
  return LineTile{*along, static_cast<int>(group), warps, pitch, bytes(), limit};
}

}  // namespace jaxgather::cuda
