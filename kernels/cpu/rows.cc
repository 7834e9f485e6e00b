#include "kernels/cpu/rows.h"

namespace jaxgather::cpu::JG_LEVEL {
namespace {

template <class Int>
bool all_within(const Int* values, int count, int64_t last) {
  std::make_unsigned_t<Int> largest = 0;
  for (int t = 0; t < count; ++t) largest = greater<decltype(largest)>(largest, values[t]);
  return last >= 0 && largest <= static_cast<uint64_t>(last);
}

}  // namespace

// The slots of a block, as the components are applied to them one by one.
struct Rows::Slots {
  Buffers& buffers;
  const Position& position;
  int first, count;
  int64_t base;
  bool clean = true, has_offsets = false;
  const int32_t* picks = nullptr;  // a term not yet added to the offsets
  int64_t scale = 0;

  std::int8_t* states() {
    if (clean) std::fill_n(buffers.states, count, 0);
    clean = false;
    return buffers.states;
  }

  template <class Int, class Stride>
  JG_INLINE void add(const Int* __restrict places, Stride stride) {
    int64_t* __restrict offsets = buffers.slot_offsets;
    const int n = count;
    if (has_offsets) {
      for (int t = 0; t < n; ++t) offsets[t] += int64_t{places[t]} * stride;
    } else {
      for (int t = 0; t < n; ++t) offsets[t] = int64_t{places[t]} * stride;
    }
    has_offsets = true;
  }

  void add_picks() {
    if (!picks) return;
    // Unsigned 32-bit factors make this one multiplication for a vector of rows.
    const auto* places = reinterpret_cast<const uint32_t*>(picks);
    scale <= UINT32_MAX ? add(places, static_cast<uint32_t>(scale)) : add(places, scale);
    picks = nullptr;
  }
};

Rows::Rows(const Call& call) : call_(call), plan_(call.plan) {
  general_ = plan_.tuning == Tuning::kGeneral;
  if (!general_) span_ = span_of(plan_);
  const int rank = plan_.rank - (span_.component >= 0);
  count = plan_.rows / span_.cells;
  length = plan_.run * span_.cells;

  const int64_t most = plan_.tuning == Tuning::kMiniature ? 12 : kBlockRows;
  int64_t inner = 1;
  for (cut_ = rank - 1; cut_ > 0 && inner * plan_.extent[cut_] <= most; --cut_) {
    inner *= plan_.extent[cut_];
  }
  cut_steps_ = lesser(plan_.extent[cut_], most / inner);
  tile_rows_ = static_cast<int>(cut_steps_ * inner);
  line_rows_ = plan_.extent[cut_] * inner;

  int slot_rank = rank;
  while (slot_rank - 1 > cut_ && !selects(slot_rank - 1)) repeat_ *= plan_.extent[--slot_rank];
  for (int t = 0; repeat_ > 1 && t < tile_rows_; ++t) slot_of_.push_back(t / repeat_);

  table_ = walk_of(plan_.table, rank);
  if (plan_.has_weights) weight_ = walk_of(plan_.weight, rank);
  if (plan_.has_mask) mask_ = walk_of(plan_.mask, slot_rank);
  for (int c = 0; c < plan_.component_count; ++c) {
    const Component& component = plan_.components[c];
    indices_[c] = walk_of(component.steps, slot_rank);
    if (component.window_loop < cut_ || c == span_.component) continue;
    Strides along{};
    along.of[component.window_loop] = 1;
    shifts_[c] = walk_of(along, slot_rank);
  }
}

bool Rows::selects(int loop) const {
  bool moves = plan_.mask.of[loop] != 0;
  for (int c = 0; c < plan_.component_count; ++c) {
    moves |= plan_.components[c].steps.of[loop] != 0 || plan_.components[c].window_loop == loop;
  }
  return moves;
}

Rows::Walk Rows::walk_of(const Strides& strides, int rank) const {
  bool linear = true;
  for (int loop = cut_; loop + 1 < rank; ++loop) {
    linear &= strides.of[loop] == strides.of[loop + 1] * plan_.extent[loop + 1];
  }
  if (linear) return {strides.of[rank - 1], {}};
  std::vector<int64_t> pattern{0};
  pattern.reserve(tile_rows_);
  for (int loop = rank - 1; loop >= cut_; --loop) {
    const size_t inner = pattern.size();
    pattern.resize(inner * (loop == cut_ ? cut_steps_ : plan_.extent[loop]));
    for (size_t t = inner; t < pattern.size(); ++t) {
      pattern[t] = pattern[t - inner] + strides.of[loop];
    }
  }
  return {0, std::move(pattern)};
}

template <class Int>
void Rows::load_coordinates(int c, const Slots& slots, int count, Int* __restrict values) const {
  const Component& component = plan_.components[c];
  const int64_t origin = slots.position.offset(component.steps);
  with_index_type(component.type, [&](auto* type) {
    const auto* indices = static_cast<decltype(type)>(component.data) + origin;
    Axis<Int> axis(plan_, component);
    const auto load = [&]() __attribute__((always_inline)) {
      indices_[c].for_each(slots.first, count,
                           [&](int t, int64_t at) { values[t] = axis.start(indices[at]); });
    };
    if (axis.bounds == Bounds::kWrap) return load();
    axis.bounds = Bounds::kClip;  // all but wrap start alike
    load();
  });
  const int loop = component.window_loop;
  if (loop < 0 || c == span_.component) return;
  const int64_t shift = loop <= cut_ ? slots.position.in[loop] : 0;
  shifts_[c].for_each(slots.first, count,
                      [&](int t, int64_t at) { values[t] += static_cast<Int>(shift + at); });
}

template <class Int>
void Rows::apply_component(int c, Slots& slots, Int* __restrict values) const {
  const Component& component = plan_.components[c];
  const Axis<Int> axis(plan_, component);
  const bool is_span = c == span_.component;
  const int64_t last = is_span ? component.size - span_.cells : component.last;
  const int n = slots.count;

  if (indices_[c].is_constant() && shifts_[c].is_constant() && !is_span) {
    Int coordinate;
    load_coordinates(c, slots, 1, &coordinate);
    const Int place = axis.place(coordinate);
    if (place != kOutside) slots.base += place * component.stride;
    if (place == kOutside) std::fill_n(slots.states(), n, kOutside);
    return;
  }

  slots.add_picks();
  if (component.type == Type::kS32 && indices_[c].step == 1 && component.window_loop < 0) {
    const int32_t* indices = static_cast<const int32_t*>(component.data) +
                             slots.position.offset(component.steps) + slots.first;
    if (all_within(indices, n, lesser<int64_t>(last, INT32_MAX))) {
      slots.picks = indices, slots.scale = component.stride;
      return;
    }
  }

  load_coordinates(c, slots, n, values);
  if (all_within(values, n, last)) {
    // Nothing to bound.
  } else if (is_span) {
    std::int8_t* states = slots.states();
    for (int t = 0; t < n; ++t) {
      if (values[t] >= 0 && values[t] <= last) continue;
      slots.buffers.slot_starts[t] = values[t];
      values[t] = 0;
      if (!states[t]) states[t] = kSplit;
    }
  } else {
    std::int8_t* __restrict states = axis.bounds == Bounds::kDrop ? slots.states() : nullptr;
    axis.with_rule([&](const Axis<Int> ruled) __attribute__((always_inline)) {
      for (int t = 0; t < n; ++t) {
        const Int place = ruled.place(values[t]);
        if (ruled.bounds == Bounds::kDrop) states[t] = place < 0 ? kOutside : states[t];
        values[t] = greater(place, Int{0});
      }
    });
  }
  if constexpr (sizeof(Int) == 4) {
    slots.picks = values, slots.scale = component.stride;
  } else {
    slots.add(values, component.stride);
  }
}

Block Rows::resolve(int64_t first, int64_t last, bool allow_picks, Buffers& buffers) const {
  const int64_t line = first / line_rows_, within = first % line_rows_;
  const int64_t tile = within / tile_rows_;
  const int skip = static_cast<int>(within % tile_rows_);
  const int n = std::min({int64_t{tile_rows_ - skip}, line_rows_ - within, last - first});
  const Position position(plan_, line * plan_.extent[cut_] + tile * cut_steps_, cut_ + 1);

  Block block{first, n, false, buffers.offsets, nullptr, 0, 0, buffers.starts, nullptr};
  if (plan_.has_weights) {
    const int64_t origin = position.offset(plan_.weight);
    weight_.for_each(skip, n, [&](int t, int64_t at) { buffers.weights[t] = origin + at; });
    block.weight_offsets = buffers.weights;
  }
  if (general_) {
    for (int t = 0; t < n; ++t) buffers.offsets[t] = locate(call_, first + t);
    return block;
  }

  const int first_slot = skip / repeat_;
  const int slot_count = (skip + n + repeat_ - 1) / repeat_ - first_slot;
  Slots slots{buffers, position, first_slot, slot_count, position.offset(plan_.table)};
  for (int c = 0; c < plan_.component_count; ++c) {
    is_narrow(plan_, plan_.components[c]) ? apply_component(c, slots, buffers.narrow)
                                          : apply_component(c, slots, buffers.wide);
  }
  if (plan_.has_mask) {
    const uint8_t* mask = call_.mask + position.offset(plan_.mask);
    std::int8_t* __restrict states = slots.states();
    mask_.for_each(first_slot, slot_count,
                   [&](int t, int64_t at) { states[t] = mask[at] ? states[t] : kMasked; });
  }

  if (plan_.component_count) {
    const int c = plan_.component_count - 1, bytes = size_of(plan_.components[c].type);
    const int64_t step = lesser<int64_t>(indices_[c].step, 4);
    const int64_t next =
        position.offset(plan_.components[c].steps) + (first_slot + slot_count) * step;
    block.upcoming = reinterpret_cast<std::uintptr_t>(plan_.components[c].data) + next * bytes;
    block.upcoming_bytes = slot_count * step * bytes;
  }
  block.clean = slots.clean;
  if (allow_picks && slots.picks && slots.clean && !slots.has_offsets && repeat_ == 1 &&
      table_.is_constant()) {
    block.offsets = nullptr;
    block.picks = slots.picks, block.base = slots.base, block.scale = slots.scale;
    return block;
  }
  spread(slots, skip, n);
  return block;
}

// From the slots' offsets and states to those of the block's rows.
void Rows::spread(Slots& slots, int skip, int n) const {
  Buffers& buffers = slots.buffers;
  slots.add_picks();
  if (!slots.has_offsets) std::fill_n(buffers.slot_offsets, slots.count, 0);
  int64_t* __restrict offsets = buffers.offsets;
  const int64_t* __restrict slot_offsets = buffers.slot_offsets;
  const int64_t base = slots.base;
  const int first = slots.first;
  const auto finish = [&](auto slot) __attribute__((always_inline)) {
    table_.for_each(skip, n,
                    [&](int t, int64_t at) { offsets[t] = base + at + slot_offsets[slot(t)]; });
    if (slots.clean) return;
    for (int t = 0; span_.component >= 0 && t < n; ++t) {
      if (buffers.states[slot(t)] == kSplit) buffers.starts[t] = buffers.slot_starts[slot(t)];
    }
    for (int t = 0; t < n; ++t) {
      const int64_t state = buffers.states[slot(t)];
      offsets[t] = state == 0 ? offsets[t] : state == kSplit ? kSplit - offsets[t] : state;
    }
  };
  if (slots.clean && repeat_ > 1 && skip % repeat_ == 0 && n % repeat_ == 0 &&
      !table_.pattern.empty()) {
    const int64_t* __restrict pattern = table_.pattern.data() + skip;
    const auto by_slot = [&](auto repeat) __attribute__((always_inline)) {
      for (int64_t s = 0, count = slots.count; s < count; ++s) {
        const int64_t start = base + slot_offsets[s];
        for (int64_t r = 0; r < repeat; ++r)
          offsets[s * repeat + r] = start + pattern[s * repeat + r];
      }
    };
    if (repeat_ == 2) return by_slot(std::integral_constant<int, 2>());
    if (repeat_ >= 8) return by_slot(repeat_);
  }
  if (repeat_ == 1) return finish([](int t) { return t; });
  finish([slot_of = slot_of_.data() + skip, first](int t) { return slot_of[t] - first; });
}

}  // namespace jaxgather::cpu::JG_LEVEL
