// How well a kernel's accesses coalesce. A *request* is the n-th execution of one instruction by
// the lanes of a warp, and memory serves it in whole 32-byte sectors.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>

namespace emulator {

class Traffic {
 public:
  void note(uint32_t block, unsigned thread, const void* instruction, const char* address,
            size_t bytes, bool writes) {
    const int turn = turns_[{block, thread, instruction}]++;
    for (uintptr_t at = reinterpret_cast<uintptr_t>(address); bytes--; ++at) {
      used_[writes][{block, thread / 32, instruction, turn, at / 32}] |= 1u << at % 32;
    }
  }

  // The share of the bytes in the requested sectors that were asked for.
  double efficiency(bool writes) const {
    double bytes = 0;
    for (const auto& sector : used_[writes]) bytes += __builtin_popcount(sector.second);
    return bytes / (32 * used_[writes].size());
  }

 private:
  std::map<std::tuple<uint32_t, unsigned, const void*>, int> turns_;
  std::map<std::tuple<uint32_t, unsigned, const void*, int, uintptr_t>, uint32_t> used_[2];
};

}  // namespace emulator
