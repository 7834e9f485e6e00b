#include "kernels/cpu/memory.h"

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace jaxgather::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;

std::atomic<bool> huge_pages{true};

std::uintptr_t round_up(const void* address, std::uintptr_t step) {
  return (reinterpret_cast<std::uintptr_t>(address) + step - 1) / step * step;
}

}  // namespace

void set_huge_pages(bool enabled) { huge_pages = enabled; }

void advise_huge_pages([[maybe_unused]] void* data, int64_t bytes) {
  if (bytes < 2 * kHugePage || !huge_pages.load(std::memory_order_relaxed)) return;
#ifdef MADV_HUGEPAGE
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t begin = round_up(data, page);
  const std::uintptr_t end = (reinterpret_cast<std::uintptr_t>(data) + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // refusal is harmless
#endif
}

}  // namespace jaxgather::cpu
