// The Python interface that the CPU and CUDA extensions have in common.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/handler.h"

namespace jaxgather {

inline void define_module(nanobind::module_& module, std::vector<NamedHandler> handlers,
                          std::string (*describe)(Op, const Plan&)) {
  module.def("handlers", [handlers] {
    nanobind::dict capsules;
    for (const auto& [name, handler] : handlers) {
      capsules[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
  module.def("describe", [describe](const char* target, const std::vector<int64_t>& words) {
    const Op op = op_of(target);
    return describe(op, decode_plan(op, words.data(), words.size()));
  });
}

}  // namespace jaxgather
