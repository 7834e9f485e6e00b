// Huge pages and scratch memory.
#pragma once

#include <cstdlib>
#include <memory>

#include "kernels/plan.h"

namespace jaxgather::cpu {

constexpr int kCacheLine = 64;

// Page faults cost more than the copy into a large, fresh buffer. Small ones are left alone.
void advise_huge_pages(void* data, int64_t bytes);

// Uninitialised memory that starts on a cache line.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t bytes);

  template <class T>
  T* as() const {
    return static_cast<T*>(aligned_);
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> owned_{nullptr, &std::free};
  void* aligned_ = nullptr;
};

}  // namespace jaxgather::cpu
