// What the handlers of every platform share: XLA's call in, an error or success out.
#pragma once

#include <exception>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ffi/decode.h"
#include "ffi/v1.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgather {

// A call's attributes as XLA holds them. The decoder decides which names it needs.
struct XlaAttributes {
  const XLA_FFI_Attrs* raw;
};

}  // namespace jaxgather

template <>
struct xla::ffi::AttrDecoding<jaxgather::XlaAttributes> {
  using Type = jaxgather::XlaAttributes;
  static std::optional<Type> Decode(XLA_FFI_AttrType, const void* all, DiagnosticEngine&) {
    return Type{static_cast<const XLA_FFI_Attrs*>(all)};
  }
};

namespace jaxgather {

namespace ffi = xla::ffi;

inline Attribute attribute_of(std::string_view name, XLA_FFI_AttrType type, const void* value) {
  if (type == XLA_FFI_AttrType_STRING) {
    const auto* text = static_cast<const XLA_FFI_ByteSpan*>(value);
    return {name, {text->ptr, text->len}};
  }
  if (type == XLA_FFI_AttrType_SCALAR) {
    const auto* scalar = static_cast<const XLA_FFI_Scalar*>(value);
    if (scalar->dtype == XLA_FFI_DataType_S64)
      return {name, {}, static_cast<const int64_t*>(scalar->value), 1};
  }
  if (type == XLA_FFI_AttrType_ARRAY) {
    const auto* array = static_cast<const XLA_FFI_Array*>(value);
    if (array->dtype == XLA_FFI_DataType_S64)
      return {name, {}, static_cast<const int64_t*>(array->data), array->size};
  }
  throw std::invalid_argument("the attribute " + std::string(name) + " is neither text nor int64");
}

inline Attributes attributes_of(XlaAttributes given) {
  const XLA_FFI_Attrs& raw = *given.raw;
  Attributes attributes;
  attributes.reserve(raw.size);
  for (int64_t a = 0; a < raw.size; ++a) {
    attributes.push_back(
        attribute_of({raw.names[a]->ptr, raw.names[a]->len}, raw.types[a], raw.attrs[a]));
  }
  return attributes;
}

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

inline Buffers buffers_of(ffi::RemainingArgs args, ffi::RemainingRets results) {
  Buffers buffers;
  buffers.arguments.reserve(args.size());
  for (size_t i = 0; i < args.size(); ++i) {
    auto arg = args.get<ffi::AnyBuffer>(i);
    if (!arg.has_value()) throw std::invalid_argument(arg.error().message());
    buffers.arguments.push_back(buffer_of(*arg));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) throw std::invalid_argument(result.error().message());
    buffers.results.push_back(buffer_of(**result));
  }
  return buffers;
}

// Runs `body` for a target. No exception may reach XLA, which would crash on it.
template <class Body>
ffi::Error guarded(const char* target, Body body) {
  const auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string(target) + ": " + what);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

// Decodes the call and passes it to `run`, with its buffers.
template <class Run>
ffi::Error handle(const Target& target, ffi::RemainingArgs args, ffi::RemainingRets results,
                  XlaAttributes given, Run run) {
  return guarded(target.name, [&] {
    const Buffers buffers = buffers_of(args, results);
    const Attributes attributes = attributes_of(given);
    std::optional<OwnedAttributes> translated;
    if (target.version == 1) translated.emplace(from_v1(target, attributes));
    run(decode_call(target.op, translated ? translated->all() : attributes, buffers), buffers);
  });
}

// The binding of every target, after the platform's own context.
template <class Context>
auto bind_with() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .template Attrs<XlaAttributes>();
}

using NamedHandler = std::pair<const char*, XLA_FFI_Handler*>;

template <class Platform, size_t... kIndex>
std::vector<NamedHandler> handlers_at(std::index_sequence<kIndex...>) {
  return {{kTargets[kIndex].name, &Platform::template call<kIndex>}...};
}

// `Platform::call<i>` is the entry point of kTargets[i].
template <class Platform>
std::vector<NamedHandler> handlers_of() {
  return handlers_at<Platform>(std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace jaxgather
