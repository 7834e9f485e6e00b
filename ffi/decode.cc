#include "ffi/decode.h"

#include "ffi/attribute_reader.h"
#include "kernels/cuda/scatter/sorted_layout.h"

namespace jaxgather {
namespace {

int64_t product(int64_t a, int64_t b) {
  int64_t result;
  if (__builtin_mul_overflow(a, b, &result) || result > kLargest) fail("the plan's sizes overflow");
  return result;
}

int64_t last_offset(const Plan& plan, const Strides& strides) {
  int64_t offset = 0;
  for (int loop = 0; loop < plan.rank; ++loop) {
    offset += product(plan.extent[loop] - 1, strides.of[loop]);
  }
  return offset;
}

// The role of each argument or of each result, in order.
class Roles {
 public:
  explicit Roles(std::string_view text) {
    while (!text.empty()) {
      if (count_ == kMost) fail("the call has too many buffers");
      names_[count_++] = next_word(text);
    }
  }

  static constexpr size_t kMost = 32;
  size_t size() const { return count_; }
  std::string_view operator[](size_t i) const { return names_[i]; }
  int count(std::string_view role) const { return std::count(names_, names_ + count_, role); }

 private:
  std::string_view names_[kMost];
  size_t count_ = 0;
};

// What the attributes say about the buffers, beyond the plan.
struct BufferRoles {
  Roles arguments, results;
  int64_t index_buffers[kMaxComponents] = {};  // for each component, among those of role "indices"
  int64_t index_offsets[kMaxComponents] = {};
};

void read_types(Op op, AttributeReader& reader, Plan& plan) {
  plan.item_bytes = reader.number("item_bytes", 0, 1, 16);
  const auto type = [&](std::string_view name) {
    const std::string_view text = reader.text(name);
    return op == Op::kGather ? Type{} : named<Type>(name, text, kTypeNames);
  };
  plan.table_type = type("table_type");
  plan.dense_type = type("dense_type");
  plan.sum_type = type("sum_type");
  const auto fill = [&](std::string_view name) {
    int64_t halves[2] = {};
    reader.numbers(name, 2, halves, INT64_MIN, INT64_MAX);
    return FillValue{{static_cast<uint64_t>(halves[0]), static_cast<uint64_t>(halves[1])}};
  };
  plan.outside_fill = fill("outside_fill");
  plan.masked_fill = fill("masked_fill");
}

void read_loops(AttributeReader& reader, Plan& plan) {
  plan.table_size = reader.number("table_size", 0, 1);
  plan.run = reader.number("run", 1, 1);
  plan.bag = reader.number("bag", 1, 1);
  plan.rank = in_range("the loop count", reader.required("extents").count, 1, kMaxLoops);
  reader.numbers("extents", plan.rank, plan.extent, 1);
  reader.numbers("table_strides", plan.rank, plan.table.of, 0);
  reader.numbers("mask_strides", plan.rank, plan.mask.of, 0);
  reader.numbers("weight_strides", plan.rank, plan.weight.of, 0);
  plan.rows = 1;
  for (int loop = 0; loop < plan.rank; ++loop) plan.rows = product(plan.rows, plan.extent[loop]);
}

void read_segments(Op op, AttributeReader& reader, Plan& plan, const BufferRoles& roles) {
  const std::string_view reduction = reader.text("reduction");
  if (!reduction.empty())
    plan.reduction = named<Reduction>("reduction", reduction, kReductionNames);
  const std::string_view match = reader.text("match");
  if (!match.empty()) plan.match = named<Match>("match", match, kMatchNames);
  plan.segments = reader.number("segments", 0, 0, INT32_MAX - 1);
  plan.parts = reader.number("parts", 1, 1);
  plan.capacity = reader.number("capacity", 0, 0, INT32_MAX - 1);
  if (plan.capacity && (op != Op::kScatterAdd || !plan.segments || plan.has_base))
    fail("only a ragged scatter with no base can have a capacity");
  product(plan.capacity, plan.run);
  plan.has_offsets = roles.arguments.count("offsets");
  reader.numbers("segment_strides", plan.rank, plan.segment.of, 0);
  last_offset(plan, plan.segment);  // for its overflow check

  const bool is_sum = plan.reduction == Reduction::kSum;
  if (!is_sum && op != Op::kReduce) fail("only a call that reduces can have a reduction");
  if (!plan.segments) {
    if (!is_sum || plan.parts != 1) fail("the plan has parts or a reduction, but no segments");
    return;
  }
  if (op == Op::kGather || op == Op::kSortKeys) fail("this target takes no segments");
  if (plan.run % plan.parts) fail("the plan's run does not make whole parts");
  product(product(plan.rows / plan.bag, plan.segments), plan.run);
}

void read_components(AttributeReader& reader, Plan& plan, BufferRoles& roles) {
  int count = 0;
  for (std::string_view types = reader.text("index_types"); !types.empty(); ++count) {
    in_range("the component count", count + 1, 0, kMaxComponents);
    plan.components[count].type = named<Type>("an index type", next_word(types), kTypeNames);
    if (!is_integer(plan.components[count].type)) fail("an index type is not an integer type");
  }
  plan.component_count = count;

  int64_t loops[kMaxComponents], sizes[kMaxComponents] = {}, lasts[kMaxComponents] = {};
  int64_t strides[kMaxComponents] = {}, steps[kMaxComponents * kMaxLoops];
  std::fill_n(loops, count, -1);
  std::fill_n(steps, count * plan.rank, 0);
  reader.numbers("index_buffers", count, roles.index_buffers, 0);
  reader.numbers("index_offsets", count, roles.index_offsets, 0);
  reader.numbers("window_loops", count, loops, -1, plan.rank - 1);
  reader.numbers("axis_sizes", count, sizes, 0);
  reader.numbers("last_starts", count, lasts, 0);
  reader.numbers("axis_strides", count, strides, 0);
  reader.numbers("index_strides", count * plan.rank, steps, 0);

  const int buffers =
      in_range("the index buffer count", roles.arguments.count("indices"), 0, kMaxComponents);
  for (int c = 0; c < count; ++c) {
    Component& component = plan.components[c];
    in_range("index_buffers", roles.index_buffers[c], 0, buffers - 1);
    component.window_loop = loops[c];
    component.size = in_range("axis_sizes", sizes[c], 1, plan.table_size);
    const int64_t end = component.size - 1;
    const bool by_element = plan.bounds == Bounds::kWrap || component.window_loop >= 0;
    component.last = in_range("last_starts", lasts[c], by_element ? end : 0, end);
    component.stride = in_range("axis_strides", strides[c], 1, plan.table_size / component.size);
    std::copy_n(steps + c * plan.rank, plan.rank, component.steps.of);
  }
}

// Reads the kernel's name and the attributes that are still unread. An attribute that we do not
// know may change the call's meaning, so it is an error, unless it is a setting.
KernelRequest read_request(AttributeReader& reader) {
  constexpr std::string_view kPrefix = "config_";
  KernelRequest request{reader.text("kernel"), {}};
  request.config.reserve(16);
  reader.for_each_unread([&](const Attribute& attribute) {
    if (attribute.name.substr(0, kPrefix.size()) != kPrefix || attribute.count != 1) {
      fail("this jaxgather does not know the attribute ", attribute.name,
           "; if a later one made the program, upgrade");
    }
    request.config.push_back({attribute.name.substr(kPrefix.size()), attribute.numbers[0]});
  });
  return request;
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
    fail("the plan reaches ", reach, " elements of a table of ", plan.table_size);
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
  const Type sum = plan.sum_type;
  if (sum != Type::kF32 && sum != Type::kF64 && sum != Type::kU32 && sum != Type::kU64) {
    fail("the plan's sum type is not one of float32, float64, uint32 and uint64");
  }
  if (integers && op == Op::kDot && !plan.segments) {
    fail("the plan asks for dot products of integers");
  }
  const bool reads_table = op == Op::kReduce || op == Op::kDot;
  const Type read = reads_table ? plan.table_type : plan.dense_type;
  const Type written = reads_table ? plan.dense_type : plan.table_type;
  if (gives_positions(plan)) {
    if (integers || written != Type::kS32) fail("positions must be int32, and compare floats");
  } else if (is_integer(written) != integers || (integers && !is_integer(read))) {
    fail("the plan mixes integer and floating-point types");
  }
  for (int c = 0; reads_table && c < plan.component_count; ++c) {
    if (plan.components[c].window_loop >= 0) fail("the plan has both a padded window and a sum");
  }
}

void check_match(Op op, const Plan& plan) {
  if (plan.match == Match::kNone) return;
  const bool adds = op == Op::kReduce || (op == Op::kScatterAdd && plan.match != Match::kCount);
  if (!adds || !plan.segments || plan.reduction != Reduction::kSum || plan.has_weights ||
      plan.capacity) {
    fail("only a ragged sum with no weights and no capacity can have a match");
  }
  if (is_integer(plan.sum_type) || plan.table_type != plan.sum_type ||
      plan.dense_type != plan.sum_type) {
    fail("all the arrays of a match must be float32, or all float64");
  }
}

BufferRoles read_checked(Op op, const Attributes& attributes, Decoded& decoded) {
  AttributeReader reader(attributes);
  Plan& plan = decoded.call.plan;
  BufferRoles roles{Roles(reader.required("arguments").text),
                    Roles(reader.required("results").text)};
  plan.has_mask = roles.arguments.count("mask");
  plan.has_weights = roles.arguments.count("weights");
  plan.has_base = roles.arguments.count("base");
  plan.bounds = named<Bounds>("bounds", reader.text("bounds"), kBoundsNames);
  plan.wrap_negative = reader.number("wrap_negative", 0, 0, 1);
  read_types(op, reader, plan);
  read_loops(reader, plan);
  read_segments(op, reader, plan, roles);
  read_components(reader, plan, roles);
  decoded.request = read_request(reader);
  check_loops(plan);
  check_types(op, plan);
  check_match(op, plan);
  return roles;
}

// Hands out a call's arguments, or its results, by role. Each is checked for size.
class BufferReader {
 public:
  BufferReader(const char* side, const Roles& roles, const std::vector<Buffer>& buffers)
      : side_(side), roles_(roles), buffers_(buffers) {
    if (roles.size() != buffers.size()) {
      fail("the call has ", buffers.size(), " ", side, " buffers, and roles for ", roles.size());
    }
  }

  const Buffer& next(const char* role) {
    for (size_t b = 0; b < roles_.size(); ++b) {
      if (!used_[b] && roles_[b] == role) return used_[b] = true, buffers_[b];
    }
    fail("the call has no ", role, " buffer among its ", side_, "s");
  }

  static void* holding(const Buffer& buffer, const char* role, int64_t count, int item_bytes) {
    if (buffer.bytes / item_bytes < count) {
      fail("the plan needs ", count, " elements of the ", role, " buffer, which has ",
           buffer.bytes / item_bytes);
    }
    return buffer.data;
  }

  void* at_least(const char* role, int64_t count, int item_bytes) {
    return holding(next(role), role, count, item_bytes);
  }

  void* exactly(const char* role, int64_t count, int item_bytes) {
    const Buffer& buffer = next(role);
    if (buffer.bytes != count * item_bytes) {
      fail("the plan expects ", count * item_bytes, " bytes in the ", role, " buffer, which has ",
           buffer.bytes);
    }
    return buffer.data;
  }

  void finish() const {
    for (size_t b = 0; b < roles_.size(); ++b) {
      if (!used_[b]) fail("this jaxgather has no use for the call's ", roles_[b], " buffer");
    }
  }

 private:
  const char* side_;
  const Roles& roles_;
  const std::vector<Buffer>& buffers_;
  bool used_[Roles::kMost] = {};
};

// The indices, the mask, the weights and the segments.
void take_selectors(Call& call, const BufferRoles& roles, BufferReader& arguments) {
  Plan& plan = call.plan;
  Buffer indices[kMaxComponents];
  for (int b = 0, n = roles.arguments.count("indices"); b < n; ++b)
    indices[b] = arguments.next("indices");
  for (int c = 0; c < plan.component_count; ++c) {
    Component& component = plan.components[c];
    const int bytes = size_of(component.type);
    const int64_t offset = roles.index_offsets[c];
    const int64_t count = offset + last_offset(plan, component.steps) + 1;
    void* data = BufferReader::holding(indices[roles.index_buffers[c]], "indices", count, bytes);
    component.data = static_cast<const char*>(data) + offset * bytes;
  }
  if (plan.has_mask) {
    call.mask =
        static_cast<uint8_t*>(arguments.at_least("mask", last_offset(plan, plan.mask) + 1, 1));
  }
  if (plan.has_weights) {
    const int64_t count = last_offset(plan, plan.weight) + plan.parts;
    call.weights = arguments.at_least("weights", count, size_of(plan.sum_type));
  }
  if (plan.segments) {
    const int64_t count = last_offset(plan, plan.segment) + 1 + plan.has_offsets * plan.segments;
    const char* role = plan.has_offsets ? "offsets" : "segment_ids";
    call.segments = static_cast<int32_t*>(arguments.at_least(role, count, 4));
  }
}

// The keys and phases are results of a `kSortKeys` call and arguments of the scatter that follows.
// `keys_side` is the reader for whichever applies.
void take_sorted(Op op, Call& call, BufferReader& keys_side) {
  const cuda::SortedLayout layout(call.plan);
  if (!layout.fits(call.plan)) fail("the plan has too many rows or cells to sort");
  call.keys = static_cast<uint32_t*>(keys_side.exactly("keys", layout.entries, 4));
  call.phases = static_cast<uint32_t*>(keys_side.exactly("phases", layout.phases, 4));
  if (op == Op::kSortKeys) return;
  call.order = static_cast<uint32_t*>(keys_side.exactly("order", layout.entries, 4));
  BufferReader::holding({call.workspace, call.workspace_bytes}, "workspace",
                        layout.workspace_bytes(call.plan), 1);
}

void take_data(Op op, Call& call, const BufferRoles& roles, BufferReader& arguments,
               BufferReader& results) {
  const Plan& plan = call.plan;
  if (roles.results.count("workspace")) {
    const Buffer& workspace = results.next("workspace");
    call.workspace = workspace.data, call.workspace_bytes = workspace.bytes;
  }
  if (op == Op::kSortKeys) return take_sorted(op, call, results);

  const bool makes_table = op == Op::kScatterAdd,
             makes_dense = op == Op::kGather || op == Op::kReduce;
  const int dense_bytes = op == Op::kGather ? plan.item_bytes : size_of(plan.dense_type);
  const int64_t table_size = plan.capacity ? plan.capacity * plan.run : plan.table_size;
  call.table = (makes_table ? results : arguments).exactly("table", table_size, plan.item_bytes);
  if (plan.capacity)
    call.distinct = static_cast<int32_t*>(results.exactly("distinct", plan.capacity, 4));
  call.dense = (makes_dense ? results : arguments)
                   .exactly("dense", dense_rows(plan) * plan.run, dense_bytes);
  if (op == Op::kDot)
    call.products = results.exactly("products", plan.rows * plan.parts, size_of(plan.sum_type));
  if (plan.match != Match::kNone) {
    call.dense_keys = arguments.exactly("dense_keys", dense_rows(plan) * plan.run, dense_bytes);
    call.table_keys = plan.match == Match::kCount
                          ? call.table
                          : arguments.exactly("table_keys", plan.table_size, plan.item_bytes);
  }
  if (makes_table && plan.has_base) {
    void* base = arguments.exactly("base", plan.table_size, plan.item_bytes);
    call.base = base == call.table ? nullptr : base;
  }
  if (op == Op::kDot || !roles.arguments.count("keys")) return;
  if (!plan.segments) return makes_table ? take_sorted(op, call, arguments) : void();
  call.keys = static_cast<uint32_t*>(arguments.exactly("keys", plan.rows, 4));
  if (roles.arguments.count("order"))
    call.order = static_cast<uint32_t*>(arguments.exactly("order", plan.rows, 4));
}

// Kernels read their arguments while they write their results, so overlapping buffers would give
// wrong values. The one exception is a scatter in place, whose base is its table.
void check_disjoint(const BufferRoles& roles, const Buffers& buffers) {
  const auto refuse = [&](size_t result, std::string_view other) {
    fail("the ", roles.results[result], " buffer overlaps the ", other,
         " buffer in memory, which would give wrong values. If the program was exported, export it "
         "again with this jaxgather, or compile it with "
         "XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
  };
  for (size_t r = 0; r < buffers.results.size(); ++r) {
    const Buffer& result = buffers.results[r];
    for (size_t a = 0; a < buffers.arguments.size(); ++a) {
      if (!overlap(result, buffers.arguments[a])) continue;
      const bool is_base_and_table = roles.arguments[a] == "base" && roles.results[r] == "table";
      if (!is_base_and_table || result.data != buffers.arguments[a].data)
        refuse(r, roles.arguments[a]);
    }
    for (size_t other = 0; other < r; ++other) {
      if (overlap(result, buffers.results[other])) refuse(r, roles.results[other]);
    }
  }
}

}  // namespace

const Target& target_named(std::string_view name) {
  for (const Target& known : kTargets) {
    if (known.name == name) return known;
  }
  fail("unknown target ", name);
}

Decoded decode_plan(Op op, const Attributes& attributes) {
  Decoded decoded{};
  read_checked(op, attributes, decoded);
  return decoded;
}

Decoded decode_call(Op op, const Attributes& attributes, const Buffers& buffers) {
  Decoded decoded{};
  const BufferRoles roles = read_checked(op, attributes, decoded);
  BufferReader arguments("argument", roles.arguments, buffers.arguments);
  BufferReader results("result", roles.results, buffers.results);
  take_selectors(decoded.call, roles, arguments);
  take_data(op, decoded.call, roles, arguments, results);
  arguments.finish();
  results.finish();
  check_disjoint(roles, buffers);
  return decoded;
}

}  // namespace jaxgather
