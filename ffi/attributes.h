// A custom call's attributes and buffers, in a form that needs no XLA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace jaxgather {

// Text, or a list of numbers. A scalar is a list of one. It points into memory owned elsewhere.
struct Attribute {
  std::string_view name;
  std::string_view text;
  const int64_t* numbers = nullptr;
  size_t count = 0;
};

using Attributes = std::vector<Attribute>;

// Attributes together with their memory.
class OwnedAttributes {
 public:
  OwnedAttributes() = default;
  OwnedAttributes(OwnedAttributes&&) = default;  // a deque's elements stay where they are

  void add(std::string name, std::string text) {
    all_.push_back({keep(std::move(name)), keep(std::move(text))});
  }

  void add(std::string name, std::vector<int64_t> numbers) {
    const std::vector<int64_t>& kept = numbers_.emplace_back(std::move(numbers));
    all_.push_back({keep(std::move(name)), {}, kept.data(), kept.size()});
  }

  const Attributes& all() const { return all_; }

 private:
  std::string_view keep(std::string text) { return texts_.emplace_back(std::move(text)); }

  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> numbers_;
  Attributes all_;
};

struct Buffer {
  void* data;
  int64_t bytes;
};

inline bool overlap(const Buffer& a, const Buffer& b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return a.bytes && b.bytes && first < second + b.bytes && second < first + a.bytes;
}

struct Buffers {
  std::vector<Buffer> arguments, results;
};

}  // namespace jaxgather
