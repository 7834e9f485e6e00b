// A call's attributes as text, which is how the tests' Python passes them to their C++. Each is on
// a line of its own: `name=text`, or `name:1 2 3`.
#pragma once

#include <map>
#include <sstream>

#include "ffi/attributes.h"

namespace jaxgather {

// Attributes that can be changed.
struct AttributeMaps {
  std::map<std::string, std::string> texts;
  std::map<std::string, std::vector<int64_t>> numbers;

  explicit AttributeMaps(const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      const size_t end = line.find_first_of("=:");
      const std::string name = line.substr(0, end), value = line.substr(end + 1);
      if (line[end] == '=') texts[name] = value;
      std::istringstream words(line[end] == ':' ? value : "");
      for (int64_t number; words >> number;) numbers[name].push_back(number);
    }
  }

  OwnedAttributes owned() const {
    OwnedAttributes attributes;
    for (const auto& [name, text] : texts) attributes.add(name, text);
    for (const auto& [name, list] : numbers) attributes.add(name, list);
    return attributes;
  }
};

}  // namespace jaxgather
