// Replays recorded calls on the CPU kernels, with no XLA in the process, so that sanitizers see
// only our code. Each call runs on buffers of exactly its sizes, in every tuning, on one thread and
// on several, and must give the recorded result. Then its plan is corrupted, and must be refused or
// stay inside the buffers.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>
#include <stdexcept>
#include <thread>

#include "ffi/decode.h"
#include "kernels/cpu/backend.h"

namespace {

using namespace jaxgather;
using Bytes = std::vector<char>;

// As tests/sanitized/__init__.py writes it: sized byte strings, the last being the result.
struct Record {
  Op op;
  bool in_place;
  std::vector<int64_t> words;
  std::vector<Bytes> buffers;
};

int64_t read_number(std::istream& in) {
  int64_t number = 0;
  in.read(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

Bytes read_bytes(std::istream& in) {
  Bytes bytes(read_number(in));
  in.read(bytes.data(), bytes.size());
  return bytes;
}

Record read_record(std::istream& in) {
  const Bytes name = read_bytes(in);
  Record record{op_of(std::string(name.begin(), name.end()).c_str()), read_number(in) != 0, {}, {}};
  for (int64_t n = read_number(in); n; --n) record.words.push_back(read_number(in));
  for (int64_t n = read_number(in); n; --n) record.buffers.push_back(read_bytes(in));
  return record;
}

Bytes run(const Record& record, const std::vector<int64_t>& words, int threads) {
  std::vector<Bytes> own = record.buffers;
  std::vector<Buffer> buffers;
  for (Bytes& bytes : own) buffers.push_back({bytes.data(), static_cast<int64_t>(bytes.size())});
  Bytes& result = own.back();
  std::fill(result.begin(), result.end(), 0x7b);
  if (record.in_place) {
    result = own[own.size() - 2];
    buffers[own.size() - 2] = buffers.back();
  }
  const Call call = decode_call(record.op, words.data(), words.size(), buffers);
  // A corrupted extent may be safe, with strides of zero, and yet take for ever.
  if (call.plan.rows > 1 << 22) throw std::invalid_argument("too slow");
  std::vector<std::thread> started;
  cpu::run(record.op, call, {threads, [&](auto task) { started.emplace_back(std::move(task)); }});
  for (std::thread& thread : started) thread.join();
  return result;
}

// Whether the decoder refuses a result that starts in the last byte of any one argument.
bool refuses_overlaps(Record record) {
  std::vector<Buffer> buffers;
  for (Bytes& bytes : record.buffers)
    buffers.push_back({bytes.data(), static_cast<int64_t>(bytes.size())});
  for (size_t b = 0; b + 1 < buffers.size(); ++b) {
    if (buffers[b].bytes < 2) continue;
    buffers.back().data = &record.buffers[b].back();
    try {
      decode_call(record.op, record.words.data(), record.words.size(), buffers);
      return false;
    } catch (const std::invalid_argument&) {
    }
  }
  return true;
}

}  // namespace

int main(int, char** argv) {
  std::ifstream in(argv[1], std::ios::binary);
  const int corruptions = std::atoi(argv[2]);
  std::mt19937_64 random(0);
  int64_t calls = 0, refused = 0;
  for (; in.peek() != EOF; ++calls) {
    const Record record = read_record(in);
    if (!refuses_overlaps(record)) {
      std::fprintf(stderr, "call %ld may overlap its result with an argument\n", calls);
      return 1;
    }
    std::vector<int64_t> words = record.words;
    for (const Tuning tuning : {Tuning::kDefault, Tuning::kGeneral, Tuning::kMiniature}) {
      words[0] = static_cast<int64_t>(tuning);
      if (run(record, words, tuning == Tuning::kMiniature ? 3 : 1) != record.buffers.back()) {
        std::fprintf(stderr, "call %ld gives another result in tuning %ld\n", calls, words[0]);
        return 1;
      }
    }
    for (int attempt = 0; attempt < corruptions; ++attempt) {
      std::vector<int64_t> broken = words;
      broken[0] = random() % 3;
      int64_t& word = broken[random() % broken.size()];
      const int64_t small = random() % 20;
      const int64_t choices[] = {
          0, -1, word ^ 1, word / 2, small, int64_t{1} << random() % 63, INT64_MIN};
      word = choices[random() % std::size(choices)];
      try {
        run(record, broken, 1);
      } catch (const std::invalid_argument&) {
        ++refused;
      }
    }
  }
  std::printf("%ld calls, %ld corrupt plans refused\n", calls, refused);
}
