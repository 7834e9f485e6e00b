#include "kernels/cpu/level.h"

#define JG_DEFINE_TABLE(name) JG_DEFINE_NAMED_TABLE(name)  // expands the name before it is pasted
#define JG_DEFINE_NAMED_TABLE(name)                                               \
  extern "C" constexpr Level jaxgather_level_##name{                              \
      #name,                                                                      \
      {name::copy_rows, name::copy_strips, name::sum_sections, name::sum_buckets, \
       name::sum_strips, name::sum_bags, name::dot_rows, name::sum_segments, name::dot_segments}};

namespace jaxgather::cpu {
JG_DEFINE_TABLE(JG_LEVEL)
}
