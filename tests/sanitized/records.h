// Recorded calls, as tests/sanitized/__init__.py writes them.
#pragma once

#include <fstream>

#include "ffi/decode.h"
#include "tests/attribute_text.h"

namespace jaxgather {

using Bytes = std::vector<char>;

struct Record {
  Op op;
  AttributeMaps attributes;
  int64_t base;  // the argument that the first result replaces, or -1
  std::vector<Bytes> arguments, results;
};

inline int64_t read_number(std::istream& in) {
  int64_t number = 0;
  in.read(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

template <class Sequence>
Sequence read_sized(std::istream& in) {
  Sequence bytes(read_number(in), 0);
  in.read(bytes.data(), bytes.size());
  return bytes;
}

inline Record read_record(std::istream& in) {
  const Op op = target_named(read_sized<std::string>(in)).op;
  Record record{op, AttributeMaps(read_sized<std::string>(in)), read_number(in), {}, {}};
  record.arguments.resize(read_number(in));
  record.results.resize(read_number(in));
  for (Bytes& bytes : record.arguments) bytes = read_sized<Bytes>(in);
  for (Bytes& bytes : record.results) bytes = read_sized<Bytes>(in);
  return record;
}

inline Buffer buffer_of(Bytes& bytes) { return {bytes.data(), static_cast<int64_t>(bytes.size())}; }

inline Buffers buffers_of(Record& record) {
  Buffers buffers;
  for (Bytes& bytes : record.arguments) buffers.arguments.push_back(buffer_of(bytes));
  for (Bytes& bytes : record.results) buffers.results.push_back(buffer_of(bytes));
  return buffers;
}

}  // namespace jaxgather
