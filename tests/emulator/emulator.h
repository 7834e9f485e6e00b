// What the emulator's handlers need of it.
#pragma once

#include <functional>
#include <vector>

#include "ffi/attributes.h"
#include "tests/emulator/traffic.h"

namespace emulator {

// Runs `launches` with only `buffers` as global memory, of which only the results may be
// written. Throws std::runtime_error on the first fault.
void run_checked(const jaxgather::Buffers& buffers, const std::function<void()>& launches);

// The most shared memory that a block may ask for. It starts as an H100's.
void set_shared_bytes(int bytes);

// Reports every access of global memory to `traffic`, until it is called with null.
void watch(Traffic* traffic);

}  // namespace emulator
