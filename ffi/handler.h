// What the handlers of every platform share: XLA's buffers in, an error or success out.
#pragma once

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ffi/decode.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgather {

namespace ffi = xla::ffi;

using PlanWords = ffi::Span<const int64_t>;

inline Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  // XLA packs these types, yet reports a byte for each element.
  switch (buffer.element_type()) {
    case ffi::S1:
    case ffi::S2:
    case ffi::S4:
    case ffi::U1:
    case ffi::U2:
    case ffi::U4:
    case ffi::F4E2M1FN:
    case ffi::TOKEN:
      throw std::invalid_argument("a buffer's elements are not whole bytes");
    default:
      return {buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes())};
  }
}

// Decodes the call and hands it to `run`. No exception may reach XLA, which would crash on it.
template <class Run>
ffi::Error handle(const Target& target, ffi::RemainingArgs args, ffi::RemainingRets results,
                  PlanWords words, Run run) {
  const auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string(target.name) + ": " + what);
  };
  try {
    std::vector<Buffer> buffers;
    buffers.reserve(args.size() + results.size());
    for (size_t i = 0; i < args.size(); ++i) {
      auto arg = args.get<ffi::AnyBuffer>(i);
      if (!arg.has_value()) return arg.error();
      buffers.push_back(buffer_of(*arg));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      auto result = results.get<ffi::AnyBuffer>(i);
      if (!result.has_value()) return result.error();
      buffers.push_back(buffer_of(**result));
    }
    if (results.size() != result_count(target.op)) {
      throw std::invalid_argument("the call has the wrong number of results");
    }
    run(decode_call(target.op, words.begin(), words.size(), buffers), buffers);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

// The binding of every target, after the platform's own context.
template <class Context>
auto bind_with() {
  return ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().template Attr<PlanWords>(
      "plan");
}

using NamedHandler = std::pair<const char*, XLA_FFI_Handler*>;

// `Platform::call<i>` is the entry point of kTargets[i].
template <class Platform, size_t... kIndex>
std::vector<NamedHandler> handlers_of(std::index_sequence<kIndex...>) {
  return {{kTargets[kIndex].name, &Platform::template call<kIndex>}...};
}

}  // namespace jaxgather
