// Replays recorded calls on the CPU kernels, with no XLA in the process, so that sanitizers see
// only our code. Each call runs on buffers of exactly its sizes, on every kernel that can take it,
// in the default and in a miniature configuration, and must give the recorded result. Then its
// attributes are corrupted, and must be refused or stay inside the buffers.
//
//   replay CALLS CORRUPTIONS MINIATURE_CONFIG
#include <algorithm>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <thread>

#include "kernels/cpu/backend.h"
#include "tests/sanitized/records.h"

namespace {

using namespace jaxgather;

struct Outcome {
  std::vector<Bytes> results;
  int64_t heap_bytes;
};

Outcome run(Record record, int64_t workspace_bytes, int threads) {
  for (Bytes& result : record.results) std::fill(result.begin(), result.end(), 0x7b);
  if (record.base >= 0) record.results[0] = record.arguments[record.base];
  Buffers buffers = buffers_of(record);
  if (record.base >= 0) buffers.arguments[record.base] = buffers.results[0];
  Bytes workspace(workspace_bytes);
  if (workspace_bytes) {
    record.attributes.texts["results"] += " workspace";
    buffers.results.push_back(buffer_of(workspace));
  }
  const OwnedAttributes attributes = record.attributes.owned();
  const auto [call, request] = decode_call(record.op, attributes.all(), buffers);
  // A corrupted extent may be safe, with strides of zero, and yet take for ever.
  if (call.plan.rows > 1 << 22) throw std::invalid_argument("too slow");
  std::vector<std::thread> started;
  const int64_t heap_bytes =
      cpu::run(record.op, call, request,
               {threads, [&](auto task) { started.emplace_back(std::move(task)); }});
  for (std::thread& thread : started) thread.join();
  return {record.results, heap_bytes};
}

struct Variant {
  Record record;
  int64_t workspace_bytes;
};

// The call once for each kernel that can run it, with `changes` to the default settings.
std::vector<Variant> variants_of(const Record& record, const AttributeMaps& changes) {
  Record changed = record;
  changed.attributes.numbers.insert(changes.numbers.begin(), changes.numbers.end());
  const OwnedAttributes attributes = changed.attributes.owned();
  const auto [call, request] = decode_plan(record.op, attributes.all());
  std::vector<Variant> variants;
  for (const Candidate& candidate : cpu::candidates(record.op, call.plan, request.config)) {
    AttributeMaps& own =
        variants.emplace_back(Variant{record, candidate.workspace_bytes}).record.attributes;
    own.texts["kernel"] = candidate.kernel;
    for (const auto& [name, value] : candidate.config)
      own.numbers["config_" + std::string(name)] = {value};
  }
  return variants;
}

// Whether the decoder refuses a result that starts in the last byte of any one argument.
bool refuses_overlaps(Record record) {
  const OwnedAttributes attributes = record.attributes.owned();
  Buffers buffers = buffers_of(record);
  for (Bytes& argument : record.arguments) {
    if (argument.size() < 2) continue;
    buffers.results[0].data = &argument.back();
    try {
      decode_call(record.op, attributes.all(), buffers);
      return false;
    } catch (const std::invalid_argument&) {
    }
  }
  return true;
}

// Offsets that fall may give any result. They are a call's last argument.
bool has_falling_offsets(const Record& record) {
  if (record.attributes.texts.at("arguments").find("offsets") == std::string::npos) return false;
  const Bytes& bytes = record.arguments.back();
  const auto* offsets = reinterpret_cast<const int32_t*>(bytes.data());
  return !std::is_sorted(offsets, offsets + bytes.size() / sizeof(int32_t));
}

void corrupt(AttributeMaps& attributes, std::mt19937_64& random) {
  const auto any_of = [&](auto& items) -> auto& {
    return *std::next(std::begin(items), random() % std::size(items));
  };
  const char* types[] = {"table_type", "dense_type", "sum_type", "index_types"};
  const int kind = random() % 16;
  if (kind < 2) return void(attributes.texts[any_of(types)] = any_of(kTypeNames));
  if (kind < 3) return void(attributes.texts["bounds"] = any_of(kBoundsNames));
  if (kind < 4)
    return void(attributes.numbers.erase(std::string(any_of(attributes.numbers).first)));
  int64_t& number = any_of(any_of(attributes.numbers).second);
  const int64_t small = random() % 20;
  const int64_t choices[] = {
      0, -1, number ^ 1, number / 2, small, int64_t{1} << random() % 63, INT64_MIN};
  number = any_of(choices);
}

}  // namespace

int main(int, char** argv) {
  std::ifstream in(argv[1], std::ios::binary);
  const int corruptions = std::atoi(argv[2]);
  const AttributeMaps usual(""), miniature(argv[3]);
  std::mt19937_64 random(0);
  int64_t calls = 0, refused = 0;
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) std::fprintf(stderr, "call %ld %s\n", calls, otherwise), std::exit(1);
  };
  for (; in.peek() != EOF; ++calls) {
    const Record record = read_record(in);
    require(refuses_overlaps(record), "may overlap its result with an argument");
    const auto is_right = [&](const Outcome& outcome) {
      return outcome.results == record.results || has_falling_offsets(record);
    };
    std::vector<Variant> variants = variants_of(record, usual);
    for (const Variant& variant : variants) {
      require(is_right(run(variant.record, variant.workspace_bytes, 1)), "gives another result");
    }
    for (const Variant& variant : variants_of(record, miniature)) {
      // With no workspace, each piece of scratch is an allocation that the sanitizer guards.
      require(is_right(run(variant.record, 0, 3)), "gives another result in miniature");
      const Outcome outcome = run(variant.record, variant.workspace_bytes, 3);
      require(is_right(outcome), "gives another result in its workspace");
      require(outcome.heap_bytes == 0, "needs more workspace than it declares");
      variants.push_back(variant);
    }
    for (int attempt = 0; attempt < corruptions; ++attempt) {
      Variant broken = variants[random() % variants.size()];
      corrupt(broken.record.attributes, random);
      try {
        run(broken.record, broken.workspace_bytes, 1);
      } catch (const std::invalid_argument&) {
        ++refused;
      }
    }
  }
  std::printf("%ld calls, %ld corrupt plans refused\n", calls, refused);
}
