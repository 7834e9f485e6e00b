// The Python interface that the CPU and CUDA extensions have in common. `Extension` in
// jaxgather/_backends/native.py describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "ffi/handler.h"

namespace jaxgather {

namespace nb = nanobind;

inline OwnedAttributes attributes_of(const nb::dict& given) {
  OwnedAttributes attributes;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    if (nb::isinstance<nb::str>(value)) {
      attributes.add(name, nb::cast<std::string>(value));
    } else if (nb::isinstance<nb::int_>(value)) {
      attributes.add(name, std::vector{nb::cast<int64_t>(value)});
    } else {
      attributes.add(name, nb::cast<std::vector<int64_t>>(value));
    }
  }
  return attributes;
}

inline nb::dict to_python(const Candidate& candidate) {
  nb::dict fields, config;
  for (const Setting& setting : candidate.config) config[nb::cast(setting.name)] = setting.value;
  fields["kernel"] = candidate.kernel;
  fields["config"] = config;
  fields["workspace_bytes"] = candidate.workspace_bytes;
  fields["slower_than_xla"] = candidate.slower_than_xla;
  fields["sort_keys"] = candidate.sort_keys;
  fields["sort_phases"] = candidate.sort_phases;
  return fields;
}

inline void define_module(nb::module_& module, std::vector<NamedHandler> handlers,
                          std::vector<Candidate> (*candidates)(Op, const Plan&, const Settings&)) {
  module.def("handlers", [handlers] {
    nb::dict capsules;
    for (const auto& [name, handler] : handlers) {
      capsules[name] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
  module.def("candidates", [candidates](std::string_view target, const nb::dict& given) {
    const Op op = target_named(target).op;
    const OwnedAttributes attributes = attributes_of(given);
    const Decoded decoded = decode_plan(op, attributes.all());
    nb::list found;
    for (const Candidate& candidate : candidates(op, decoded.call.plan, decoded.request.config)) {
      found.append(to_python(candidate));
    }
    return found;
  });
}

}  // namespace jaxgather
