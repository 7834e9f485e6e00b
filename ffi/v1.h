// Keeps the `_v1` targets running, by translating their one attribute into those of `_v2`.
#pragma once

#include "ffi/decode.h"

namespace jaxgather {

// The result names no kernel, so the back end chooses. The decoder checks it like any other.
OwnedAttributes from_v1(const Target& target, const Attributes& attributes);

}  // namespace jaxgather
