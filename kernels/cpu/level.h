// gather.cc, scatter.cc and sum.cc are compiled once for each instruction set, into the namespace
// that JG_LEVEL names. This is what each such namespace offers.
#pragma once

#include "kernels/cpu/backend.h"

#define JG_DECLARE_LEVEL(name)                      \
  namespace jaxgather::cpu::name {                  \
  void gather(const Call& call, const Pool& pool);  \
  void scatter(const Call& call, const Pool& pool); \
  void sum(const Call& call, const Pool& pool);     \
  void dot(const Call& call, const Pool& pool);     \
  }
