// The targets that sort and that sum prefixes. jaxgather/_backends/indices.py writes their calls.
#pragma once

#include "ffi/loops.h"
#include "kernels/cpu/indices.h"

namespace jaxgather {

inline void require(bool holds) {
  if (!holds) throw std::invalid_argument("the buffers do not fit the call");
}

// The size of one of a buffer's `count` elements, which must be a power of two up to `most`.
inline int element_bytes(const Buffer& buffer, int64_t count, int most) {
  const int64_t bytes = buffer.bytes / count;
  require(bytes * count == buffer.bytes && bytes > 0 && bytes <= most && !(bytes & (bytes - 1)));
  return bytes;
}

// The arguments are the keys, and then the arrays to put in order. The results are those arrays,
// the order, and a workspace. `keys` has three numbers for each key, as `SortKey` has.
inline void sort(const Buffers& buffers, Numbers keys, int64_t length, const cpu::Pool& pool) {
  const auto& [arguments, results] = buffers;
  const size_t key_count = keys.size() / 3;
  require(results.size() >= 2 && arguments.size() == key_count + results.size() - 2);
  const Buffer &order = results[results.size() - 2], &scratch = results.back();
  const int64_t count = order.bytes / sizeof(int32_t);
  require(count > 0 && length > 0 && length <= INT32_MAX && count % length == 0);
  cpu::Sort job{count / length, length, {}, {}, static_cast<int32_t*>(order.data)};
  for (size_t n = 0; n < key_count; ++n) {
    job.keys.push_back({arguments[n].data, element_bytes(arguments[n], count, 8), keys[3 * n] != 0,
                        uint64_t(keys[3 * n + 1]), uint64_t(keys[3 * n + 2])});
  }
  for (size_t n = 0; n + 2 < results.size(); ++n) {
    const Buffer& from = arguments[key_count + n];
    require(from.bytes == results[n].bytes);
    job.arrays.push_back({from.data, results[n].data, element_bytes(from, count, 16)});
  }
  for (const Buffer& result : results) cpu::advise_huge_pages(result.data, result.bytes);
  cpu::Workspace workspace(scratch.data, scratch.bytes, cpu::Config().fresh_bytes);
  cpu::sort_rows(job, pool, workspace);
}

// `shape` is that of the terms, as three axes of which the second is summed along.
inline void prefix_sums(const Buffers& buffers, Numbers shape, int64_t is_reversed,
                        const cpu::Pool& pool) {
  require(buffers.arguments.size() == 1 && buffers.results.size() == 1 && shape.size() == 3);
  const Buffer &terms = buffers.arguments[0], &sums = buffers.results[0];
  int64_t count = 1;
  for (const int64_t extent : shape)
    require(extent > 0 && !__builtin_mul_overflow(count, extent, &count));
  require(terms.bytes == sums.bytes);
  cpu::advise_huge_pages(sums.data, sums.bytes);
  cpu::prefix_sums({terms.data, sums.data, element_bytes(terms, count, 8), shape[0], shape[1],
                    shape[2], is_reversed != 0},
                   pool);
}

// Both targets have an attribute `numbers` and an attribute `number`.
template <auto kRun, cpu::Pool (*kPoolOf)(ffi::ThreadPool&)>
XLA_FFI_Error* make_indices(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<Numbers>("numbers")
                             .template Attr<int64_t>("number")
                             .To([](ffi::ThreadPool threads, ffi::RemainingArgs args,
                                    ffi::RemainingRets results, Numbers numbers, int64_t number) {
                               return guarded("jaxgather", [&] {
                                 kRun(buffers_of(args, results), numbers, number, kPoolOf(threads));
                               });
                             })
                             .release();
  return handler->Call(frame);
}

template <cpu::Pool (*kPoolOf)(ffi::ThreadPool&)>
nb::dict index_handlers() {
  nb::dict capsules;
  capsules["jaxgather_sort"] = nb::capsule(reinterpret_cast<void*>(make_indices<sort, kPoolOf>));
  capsules["jaxgather_prefix_sums"] =
      nb::capsule(reinterpret_cast<void*>(make_indices<prefix_sums, kPoolOf>));
  return capsules;
}

}  // namespace jaxgather
