#include "kernels/cpu/backend.h"

#include <atomic>
#include <cstring>
#include <stdexcept>

#include "kernels/cpu/level.h"
#include "kernels/cpu/strategy.h"

JG_DECLARE_LEVEL(baseline)
JG_DECLARE_LEVEL(avx2)
JG_DECLARE_LEVEL(avx512)

namespace jaxgather::cpu {
namespace {

struct Level {
  const char* name;
  void (*kernels[4])(const Call&, const Pool&);  // by Op
};

#define JG_LEVEL_OF(name)                                        \
  Level {                                                        \
    #name, { name::gather, name::scatter, name::sum, name::dot } \
  }

const std::vector<Level>& supported() {
  static const std::vector<Level> found = [] {
    std::vector<Level> levels{JG_LEVEL_OF(baseline)};
#ifdef JG_HAS_AVX2
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
    levels.push_back(JG_LEVEL_OF(avx2));
#endif
#ifdef JG_HAS_AVX512
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      levels.push_back(JG_LEVEL_OF(avx512));
    }
#endif
    return levels;
  }();
  return found;
}

std::atomic<const Level*>& chosen() {
  static std::atomic<const Level*> level{&supported().back()};
  return level;
}

}  // namespace

void run(Op op, const Call& call, const Pool& pool) {
  if (op > Op::kDot) throw std::invalid_argument("this target has no CPU kernel");
  if (call.base) std::memcpy(call.table, call.base, call.plan.table_size * call.plan.item_bytes);
  chosen().load()->kernels[static_cast<int>(op)](call, pool);
}

std::string describe(Op op, const Plan& plan) {
  if (op == Op::kGather) return name_of(gather_strategy(plan));
  if (op == Op::kScatterAdd) return name_of(scatter_strategy(plan));
  return op == Op::kSum ? "bag sums" : "row dot products";
}

std::vector<std::string> levels() {
  std::vector<std::string> names;
  for (const Level& level : supported()) names.push_back(level.name);
  return names;
}

std::string level() { return chosen().load()->name; }

void set_level(const std::string& name) {
  std::string offered;
  for (const Level& level : supported()) {
    if (name == level.name) return chosen().store(&level);
    offered += (offered.empty() ? "" : ", ") + std::string(level.name);
  }
  throw std::invalid_argument("CPU level '" + name + "' is not available; choose from " + offered);
}

}  // namespace jaxgather::cpu
