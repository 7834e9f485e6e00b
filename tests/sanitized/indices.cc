// Runs the sort and the prefix sums on several threads, and compares them with the standard
// library.
#include "kernels/cpu/indices.h"

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

using namespace jaxgather::cpu;

namespace {

std::mt19937_64 engine(0);

// Both keys have `bits` random bits. With no workspace, a sanitizer guards each piece of scratch.
bool sorts(int64_t rows, int64_t length, int bits, const Pool& pool) {
  std::vector<uint8_t> major(rows * length);
  std::vector<int64_t> minor(major.size()), sorted(major.size());
  std::vector<int32_t> order(major.size()), expected(length);
  for (size_t i = 0; i < major.size(); ++i)
    minor[i] = engine() >> (64 - bits), major[i] = engine() >> (64 - bits);
  Workspace workspace(nullptr, 0, INT64_MAX);
  sort_rows({rows,
             length,
             {{major.data(), 1, false, 0, 0}, {minor.data(), 8, true, 0, 0}},
             {{minor.data(), sorted.data(), 8}},
             order.data()},
            pool, workspace);
  for (int64_t first = 0; first < rows * length; first += length) {
    const auto keys = [&](int32_t i) { return std::pair(major[first + i], minor[first + i]); };
    std::iota(expected.begin(), expected.end(), 0);
    std::stable_sort(expected.begin(), expected.end(),
                     [&](int a, int b) { return keys(a) < keys(b); });
    for (int64_t i = 0; i < length; ++i) {
      if (order[first + i] != expected[i] || sorted[first + i] != minor[first + expected[i]])
        return false;
    }
  }
  return true;
}

bool counts(int64_t outer, int64_t length, int64_t inner, bool is_reversed, const Pool& pool) {
  std::vector<uint16_t> ones(outer * length * inner, 1), sums(ones.size());
  prefix_sums({ones.data(), sums.data(), 2, outer, length, inner, is_reversed}, pool);
  for (size_t i = 0; i < sums.size(); ++i) {
    const int64_t step = i / inner % length;
    if (sums[i] != static_cast<uint16_t>(is_reversed ? length - step : step + 1)) return false;
  }
  return true;
}

}  // namespace

int main() {
  std::vector<std::thread> threads;
  const Pool pool{3, [&](std::function<void()> work) { threads.emplace_back(work); }};
  int wrong = 0, cases = 0;
  for (const auto& [rows, length] : {std::pair(1, 1), {700, 129}, {1, 100'003}}) {
    for (const int bits : {1, 17, 64}) wrong += !sorts(rows, length, bits, pool), ++cases;
    for (const int inner : {1, 3}) wrong += !counts(rows, length, inner, rows > 1, pool), ++cases;
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d %d\n", cases, wrong);
}
