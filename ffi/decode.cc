// The word order read here is the one that jaxgather/_encoding.py writes.
#include "ffi/decode.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "kernels/cuda/sorted_layout.h"

namespace jaxgather {
namespace {

// No array is this large, and sums of a few such numbers, in bytes, do not overflow.
constexpr int64_t kLargest = int64_t{1} << 52;

[[noreturn]] void fail(const std::string& what) { throw std::invalid_argument(what); }

// Out of line, so that a valid plan, which every small call pays to read, builds no strings.
[[noreturn]] __attribute__((noinline)) void fail(const char* what) { fail(std::string(what)); }

[[noreturn]] __attribute__((noinline)) void fail_range(const char* field, int64_t value,
                                                       int64_t low, int64_t high) {
  fail(std::string("the plan's ") + field + " is " + std::to_string(value) + ", outside [" +
       std::to_string(low) + ", " + std::to_string(high) + "]");
}

int64_t product(int64_t a, int64_t b) {
  int64_t result;
  if (__builtin_mul_overflow(a, b, &result) || result > kLargest) fail("the plan's sizes overflow");
  return result;
}

class Words {
 public:
  Words(const int64_t* words, size_t count) : next_(words), end_(words + count) {}

  int64_t any() {
    if (next_ == end_) fail("the plan is cut short");
    return *next_++;
  }

  int64_t within(const char* field, int64_t low, int64_t high = kLargest) {
    const int64_t value = any();
    if (value < low || value > high) fail_range(field, value, low, high);
    return value;
  }

  template <class Enum>
  Enum up_to(const char* field, Enum last) {
    return static_cast<Enum>(within(field, 0, static_cast<int64_t>(last)));
  }

  void strides(const char* field, int rank, Strides& into) {
    for (int loop = 0; loop < rank; ++loop) into.of[loop] = within(field, 0);
  }

  Pattern pattern() { return {{static_cast<uint64_t>(any()), static_cast<uint64_t>(any())}}; }

  void finish() const {
    if (next_ != end_) fail("the plan has words left over");
  }

 private:
  const int64_t* next_;
  const int64_t* end_;
};

int64_t last_offset(const Plan& plan, const Strides& strides) {
  int64_t offset = 0;
  for (int loop = 0; loop < plan.rank; ++loop) {
    offset += product(plan.extent[loop] - 1, strides.of[loop]);
  }
  return offset;
}

// Where each component's indices start.
struct IndexSources {
  int buffer_count;
  int buffer[kMaxComponents];
  int64_t offset[kMaxComponents];
};

void read_plan(Words words, Plan& plan, IndexSources& sources) {
  plan.tuning = words.up_to("tuning", Tuning::kMiniature);
  plan.bounds = words.up_to("bounds rule", Bounds::kWrap);
  plan.wrap_negative = words.up_to("wrap flag", true);
  plan.has_mask = words.up_to("mask flag", true);
  plan.has_weights = words.up_to("weights flag", true);
  plan.has_base = words.up_to("base flag", true);
  plan.item_bytes = words.within("item size", 1, 16);
  plan.table_type = words.up_to("table type", Type::kE4M3B11FNUZ);
  plan.dense_type = words.up_to("dense type", Type::kE4M3B11FNUZ);
  plan.sum_type = words.up_to("sum type", Type::kF64);
  plan.outside_fill = words.pattern();
  plan.masked_fill = words.pattern();
  plan.table_size = words.within("table size", 1);
  plan.run = words.within("run", 1);
  plan.bag = words.within("bag size", 1);
  plan.rank = words.within("loop count", 1, kMaxLoops);
  plan.component_count = words.within("component count", 0, kMaxComponents);
  sources.buffer_count = words.within("index buffer count", 0, kMaxComponents);

  plan.rows = 1;
  for (int loop = 0; loop < plan.rank; ++loop) {
    plan.extent[loop] = words.within("loop extent", 1);
    plan.rows = product(plan.rows, plan.extent[loop]);
  }
  words.strides("table stride", plan.rank, plan.table);
  words.strides("mask stride", plan.rank, plan.mask);
  words.strides("weight stride", plan.rank, plan.weight);
  for (int c = 0; c < plan.component_count; ++c) {
    Component& component = plan.components[c];
    sources.buffer[c] = words.within("index buffer", 0, sources.buffer_count - 1);
    sources.offset[c] = words.within("index offset", 0);
    component.type = words.up_to("index type", Type::kU64);
    component.window_loop = words.within("window loop", -1, plan.rank - 1);
    component.size = words.within("axis size", 1, plan.table_size);
    const int64_t end = component.size - 1;
    const bool by_element = plan.bounds == Bounds::kWrap || component.window_loop >= 0;
    component.last = words.within("last start", by_element ? end : 0, end);
    component.stride = words.within("axis stride", 1, plan.table_size / component.size);
    words.strides("index stride", plan.rank, component.steps);
  }
  words.finish();
}

void check_loops(const Plan& plan) {
  int64_t reach = last_offset(plan, plan.table) + plan.run;
  last_offset(plan, plan.mask);  // for its overflow check
  last_offset(plan, plan.weight);
  for (int c = 0; c < plan.component_count; ++c) {
    const Component& component = plan.components[c];
    reach += component.last * component.stride;
    const int loop = component.window_loop;
    if (loop < 0) continue;
    bool moves_more = plan.table.of[loop] || plan.mask.of[loop] || plan.weight.of[loop];
    for (int other = 0; other < plan.component_count; ++other) {
      moves_more |= plan.components[other].steps.of[loop] != 0;
      moves_more |= other != c && plan.components[other].window_loop == loop;
    }
    if (moves_more) fail("a window loop of the plan moves more than its own coordinate");
    if (plan.bag != 1 || plan.has_weights) fail("the plan has both a padded window and a sum");
  }
  if (reach > plan.table_size) {
    fail("the plan reaches " + std::to_string(reach) + " elements of a table of " +
         std::to_string(plan.table_size));
  }
  if (plan.rows % plan.bag) fail("the plan's rows do not make whole bags");
  product(plan.rows, plan.run);
}

void check_types(Op op, const Plan& plan) {
  if (op == Op::kGather) {
    if (plan.item_bytes & (plan.item_bytes - 1)) fail("the plan's item size is no power of two");
    if (plan.has_weights || plan.bag != 1) fail("the plan of a gather has weights or bags");
    return;
  }
  if (plan.item_bytes != size_of(plan.table_type)) fail("the plan's item size and type disagree");
  const bool integers = is_integer(plan.sum_type);
  if (integers && plan.sum_type != Type::kU32 && plan.sum_type != Type::kU64) {
    fail("the plan's sum type is not one of f32, f64, u32 and u64");
  }
  if (integers && op == Op::kDot) fail("the plan asks for dot products of integers");
  const bool reads_table = op == Op::kSum || op == Op::kDot;
  const Type read = reads_table ? plan.table_type : plan.dense_type;
  const Type written = reads_table ? plan.dense_type : plan.table_type;
  if (is_integer(written) != integers || (integers && !is_integer(read))) {
    fail("the plan mixes integer and floating-point types");
  }
  for (int c = 0; reads_table && c < plan.component_count; ++c) {
    if (plan.components[c].window_loop >= 0) fail("the plan has both a padded window and a sum");
  }
}

void read_checked(Op op, Words words, Plan& plan, IndexSources& sources) {
  read_plan(words, plan, sources);
  check_loops(plan);
  check_types(op, plan);
}

// Hands out a call's buffers in order, each checked for size.
class Buffers {
 public:
  explicit Buffers(const std::vector<Buffer>& buffers) : buffers_(buffers) {}

  const Buffer& next(const char* role) {
    if (used_ == buffers_.size()) fail(std::string("the call has no ") + role + " buffer");
    return buffers_[used_++];
  }

  static void* holding(const Buffer& buffer, const char* role, int64_t count, int item_bytes) {
    if (buffer.bytes / item_bytes < count) {
      fail(std::string("the plan needs ") + std::to_string(count) + " elements of the " + role +
           " buffer, which has " + std::to_string(buffer.bytes / item_bytes));
    }
    return buffer.data;
  }

  void* at_least(const char* role, int64_t count, int item_bytes) {
    return holding(next(role), role, count, item_bytes);
  }

  void* exactly(const char* role, int64_t count, int item_bytes) {
    const Buffer& buffer = next(role);
    if (buffer.bytes != count * item_bytes) {
      fail(std::string("the plan expects ") + std::to_string(count * item_bytes) +
           " bytes in the " + role + " buffer, which has " + std::to_string(buffer.bytes));
    }
    return buffer.data;
  }

  void finish() const {
    if (used_ != buffers_.size()) fail("the call has more buffers than its plan uses");
  }

 private:
  const std::vector<Buffer>& buffers_;
  size_t used_ = 0;
};

void take_selectors(Call& call, const IndexSources& sources, Buffers& buffers) {
  Plan& plan = call.plan;
  Buffer indices[kMaxComponents];
  for (int b = 0; b < sources.buffer_count; ++b) indices[b] = buffers.next("index");
  for (int c = 0; c < plan.component_count; ++c) {
    Component& component = plan.components[c];
    const int bytes = size_of(component.type);
    const int64_t count = sources.offset[c] + last_offset(plan, component.steps) + 1;
    void* data = Buffers::holding(indices[sources.buffer[c]], "index", count, bytes);
    component.data = static_cast<const char*>(data) + sources.offset[c] * bytes;
  }
  if (plan.has_mask) {
    call.mask =
        static_cast<uint8_t*>(buffers.at_least("mask", last_offset(plan, plan.mask) + 1, 1));
  }
  if (plan.has_weights) {
    call.weights =
        buffers.at_least("weights", last_offset(plan, plan.weight) + 1, size_of(plan.sum_type));
  }
}

void take_data(Op op, Call& call, Buffers& buffers) {
  const Plan& plan = call.plan;
  const auto table = [&] { return buffers.exactly("table", plan.table_size, plan.item_bytes); };
  const auto dense = [&] {
    const int bytes = op == Op::kGather ? plan.item_bytes : size_of(plan.dense_type);
    return buffers.exactly("dense", plan.rows / plan.bag * plan.run, bytes);
  };
  const auto words = [&](const char* role, int64_t count) {
    return static_cast<uint32_t*>(buffers.exactly(role, count, 4));
  };
  const auto updates_and_table = [&] {
    call.dense = dense();
    void* base = plan.has_base ? table() : nullptr;
    call.table = table();
    call.base = base == call.table ? nullptr : base;
  };

  if (op == Op::kScatterAdd) return updates_and_table();
  if (op == Op::kScatterKeys || op == Op::kScatterSorted) {
    const cuda::SortedLayout layout(plan);
    if (!layout.fits(plan)) fail("the plan has too many rows or cells to sort");
    call.keys = words("keys", layout.entries);
    call.phases = words("phases", layout.phases);
    if (op == Op::kScatterKeys) return;
    call.order = words("order", layout.entries);
    updates_and_table();
    call.workspace = buffers.at_least("workspace", layout.workspace_bytes(plan), 1);
    return;
  }
  call.table = table();
  call.dense = dense();
  if (op == Op::kDot) call.products = buffers.exactly("result", plan.rows, size_of(plan.sum_type));
}

bool overlap(const Buffer& a, const Buffer& b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return a.bytes && b.bytes && first < second + b.bytes && second < first + a.bytes;
}

// Kernels read their arguments while they write their results, so shared memory would give wrong
// values. The one exception is a scatter in place: its last argument is then its first result.
void check_disjoint(Op op, const Plan& plan, const std::vector<Buffer>& buffers) {
  const size_t first_result = buffers.size() - result_count(op);
  const bool may_be_in_place = plan.has_base && (op == Op::kScatterAdd || op == Op::kScatterSorted);
  for (size_t result = first_result; result < buffers.size(); ++result) {
    for (size_t other = 0; other < result; ++other) {
      if (!overlap(buffers[other], buffers[result])) continue;
      const bool is_base_and_table = result == first_result && other + 1 == first_result;
      if (may_be_in_place && is_base_and_table && buffers[other].data == buffers[result].data) {
        continue;
      }
      fail("result " + std::to_string(result - first_result) + " overlaps " +
           (other < first_result ? "argument " + std::to_string(other) : "another result") +
           " in memory, which would give wrong values. If the program was exported, export it "
           "again with this jaxgather, or compile it with "
           "XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
    }
  }
}

}  // namespace

Op op_of(const char* target) {
  for (const Target& known : kTargets) {
    if (std::strcmp(known.name, target) == 0) return known.op;
  }
  fail(std::string("unknown target ") + target);
}

Plan decode_plan(Op op, const int64_t* words, size_t count) {
  Plan plan{};
  IndexSources sources;
  read_checked(op, Words(words, count), plan, sources);
  return plan;
}

Call decode_call(Op op, const int64_t* words, size_t count, const std::vector<Buffer>& all) {
  Call call{};
  IndexSources sources;
  read_checked(op, Words(words, count), call.plan, sources);
  Buffers buffers(all);
  take_selectors(call, sources, buffers);
  take_data(op, call, buffers);
  buffers.finish();
  check_disjoint(op, call.plan, all);
  return call;
}

}  // namespace jaxgather
