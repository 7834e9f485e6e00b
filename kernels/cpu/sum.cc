// Sums of gathered rows, and their gradient by the weights. Rows go from the table to registers.
#include "kernels/cpu/level.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/strategy.h"
#include "kernels/cpu/vectors.h"

JG_DECLARE_LEVEL(JG_LEVEL)

namespace jaxgather::cpu::JG_LEVEL {
namespace {

// Whole bags, as `f(first row, last row, scratch memory for `room` sums)`.
template <class Sum, class F>
void for_each_task(const Plan& plan, const Pool& pool, int64_t room, F f) {
  const int64_t cost = plan.bag * greater<int64_t>(plan.run * plan.item_bytes, 16);
  const int64_t rows = ceil_div(4 * thresholds_of(plan).task_bytes, cost) * plan.bag;
  const int64_t tasks = ceil_div(plan.rows, rows);
  std::vector<Scratch> scratch(worker_count(pool, tasks));
  for (Scratch& own : scratch) own = Scratch(room * sizeof(Sum));
  parallel_for(pool, tasks, [&](int64_t task, int worker) {
    f(task * rows, lesser((task + 1) * rows, plan.rows), scratch[worker].template as<Sum>());
  });
}

// The rows of a block that are read, without gaps, so that the loops over them have no branch.
template <class Sum>
struct Terms {
  static constexpr int kMostAhead = 32;
  int64_t offsets[kBlockRows + kMostAhead];
  Sum weights[kBlockRows];
  int before[kBlockRows + 1];  // how many terms come before each row of the block

  explicit Terms(const Block& block) {
    const int n = block.count;
    int count = 0;
    if (block.weights) std::memcpy(weights, block.weights, n * sizeof(Sum));
    if (!block.weights) std::fill_n(weights, n, Sum{1});
    if (block.clean) {
      std::copy_n(block.offsets, count = n, offsets);
      for (int t = 0; t < n; ++t) before[t] = t;
    } else {
      for (int t = 0; t < n; ++t) {
        before[t] = count;
        offsets[count] = block.offsets[t];
        weights[count] = weights[t];
        count += block.offsets[t] >= 0;
      }
    }
    before[n] = count;
    std::fill_n(offsets + count, kMostAhead, count ? offsets[count - 1] : 0);
  }
};

// Calls `f(bag, first, last, begins the bag, ends the bag)` for the part of each bag in a block.
template <class F>
JG_INLINE void for_each_bag(const Plan& plan, const Block& block, F f) {
  int64_t bag = block.first / plan.bag, done = block.first % plan.bag;
  for (int t = 0; t < block.count; ++bag, done = 0) {
    const int count = lesser<int64_t>(plan.bag - done, block.count - t);
    f(bag, t, t + count, done == 0, done + count == plan.bag);
    t += count;
  }
}

// Running sums of `kWidth` consecutive columns.
template <class Table, int kColumns>
struct Pack {
  using Sum = typename Table::Sum;
  static constexpr int kWidth = kColumns, kRegisters = 1;
  static constexpr bool kRounds = false;
  Vector<Sum, kWidth> sums;

  JG_INLINE void add(Table table, int64_t at, Sum weight) {
    sums += load_sums<kWidth>(table, at) * weight;
  }
  JG_INLINE void write(Sum* to) const { store(to, sums); }
};

// A vector of bfloat16 is two of floats, after one shift and one mask.
struct BFloat16Pack {
  using Words = Vector<uint32_t>;
  static constexpr int kWidth = 2 * kLanes<float>, kRegisters = 2;
  static constexpr bool kRounds = true;
  Vector<float> even, odd;

  JG_INLINE void add(Numbers<BFloat16, float> table, int64_t at, float weight) {
    const Words pairs = load<Words>(table.typed() + at);
    even += (Vector<float>)(pairs << 16) * weight;
    odd += (Vector<float>)(pairs & 0xffff0000) * weight;
  }
  JG_INLINE void write(float* to) const {
    for (int i = 0; i < kLanes<float>; ++i) to[2 * i] = even[i], to[2 * i + 1] = odd[i];
  }
  JG_INLINE void write(BFloat16* to) const {
    store(to, round_to_bfloat16(even) >> 16 | (round_to_bfloat16(odd) & 0xffff0000));
  }
};

// A bag is summed in passes over as many columns as the registers hold. The last pass, or the last
// pack of a short row, moves back to end with the row, so there is no loop over a remainder.
template <class Table>
class BagSums {
  using Sum = typename Table::Sum;
  static constexpr int kRegisters = Table::kTyped ? 12 : 2;

 public:
  BagSums(const Call& call, Table table) : call_(call), plan_(call.plan), table_(table) {
    if constexpr (std::is_same_v<typename Table::Stored, BFloat16>) {
      if (plan_.run >= BFloat16Pack::kWidth) {
        use<BFloat16Pack>();
        return;
      }
    }
    use_widest<kLanes<Sum>>();
  }

  void run(const Pool& pool) const {
    const Rows rows(call_);
    const int64_t room = passes_ * kRegisters * kLanes<Sum> + plan_.run;
    for_each_task<Sum>(plan_, pool, room, [&](int64_t first, int64_t last, Sum* scratch) {
      rows.for_each_block(first, last, [&](const Block& block) {
        const Terms<Sum> terms(block);
        for (int t = 0; t < ahead_; ++t)
          prefetch(table_.address(terms.offsets[t]), lesser<int64_t>(row_bytes_, 4 * kCacheLine));
        prefetch(reinterpret_cast<const void*>(block.upcoming), block.upcoming_bytes);
        (this->*add_block_)(block, terms, scratch);
      });
    });
  }

 private:
  template <int kWidth>
  void use_widest() {
    if constexpr (kWidth > 1) {
      if (plan_.run < kWidth) return use_widest<kWidth / 2>();
    }
    constexpr int kMost = kWidth == kLanes<Sum> ? kRegisters : 2;
    use<Pack<Table, kWidth>, kMost>();
  }

  template <class Sums, int kMost = kRegisters / Sums::kRegisters>
  void use() {
    const int64_t packs = ceil_div(plan_.run, Sums::kWidth);
    passes_ = ceil_div(packs, kMost);
    add_block_ = kernel<Sums, kMost>(ceil_div(packs, passes_));
  }

  template <class Sums, int kPacks>
  static auto kernel(int packs) {
    if constexpr (kPacks > 1) {
      if (packs < kPacks) return kernel<Sums, kPacks - 1>(packs);
    }
    return &BagSums::add_block<Sums, kPacks>;
  }

  // `scratch` holds the registers of a bag that goes on in the next block, and then a row of sums.
  template <class Sums, int kPacks>
  void add_block(const Block& block, const Terms<Sum>& terms, Sum* scratch) const {
    constexpr int kWidth = Sums::kWidth, kPass = kPacks * kWidth;
    constexpr int kPerLine = kCacheLine / sizeof(typename Table::Stored);
    const Table table = table_;
    const int64_t run = plan_.run, last = lesser<int64_t>(kPass, run) - kWidth;
    const int64_t dense_bytes = size_of(plan_.dense_type), passes = passes_;
    const bool in_place = dense_bytes == sizeof(Sum);
    const bool rounds = Sums::kRounds && plan_.dense_type == Type::kBF16;
    const bool straddles = kCacheLine % row_bytes_ && row_bytes_ % kCacheLine;
    const int64_t* ahead = terms.offsets + ahead_;
    const auto add_bag = [&](int64_t bag, int begin, int end, bool begins, bool ends) JG_INLINED {
      char* result = static_cast<char*>(call_.dense) + bag * run * dense_bytes;
      Sum* row = in_place ? reinterpret_cast<Sum*>(result) : scratch + passes * kPass;
      for (int64_t pass = 0; pass < passes; ++pass) {
        const int64_t column = lesser(pass * kPass, run - kWidth - last);
        Sums sums[kPacks];
        const auto for_each_pack = [&](auto f) JG_INLINED {
#pragma GCC unroll 12
          for (int p = 0; p < kPacks; ++p)
            f(sums[p], p + 1 < kPacks ? p * kWidth : last, scratch + pass * kPass + p * kWidth);
        };
        if (begins) {
          for_each_pack([](Sums& own, int64_t, Sum*) { own = Sums{}; });
        } else {
          for_each_pack([](Sums& own, int64_t, Sum* kept) { own = load<Sums>(kept); });
        }
        const Table part = table.from(column);
        for (int64_t t = terms.before[begin], stop = terms.before[end]; t < stop; ++t) {
          for (int i = 0; i < kPass; i += kPerLine) __builtin_prefetch(part.address(ahead[t] + i));
          if (straddles) __builtin_prefetch(part.address(ahead[t] + last + kWidth - 1));
          const Table from = part.from(terms.offsets[t]);
          const Sum weight = terms.weights[t];
          for_each_pack([&](Sums& own, int64_t at, Sum*) { own.add(from, at, weight); });
        }
        if (!ends) {
          for_each_pack([](Sums& own, int64_t, Sum* kept) { store(kept, own); });
        } else if (!rounds) {
          for_each_pack([&](Sums& own, int64_t at, Sum*) { own.write(row + column + at); });
        } else if constexpr (Sums::kRounds) {
          BFloat16* to = reinterpret_cast<BFloat16*>(result) + column;
          for_each_pack([&](Sums& own, int64_t at, Sum*) { own.write(to + at); });
        }
      }
      if (ends && !in_place && !rounds) narrow(row, plan_.dense_type, result, 0, run);
    };
    for_each_bag(plan_, block, add_bag);
  }

  const Call& call_;
  const Plan& plan_;
  const Table table_;
  const int64_t row_bytes_ = plan_.run * plan_.item_bytes;
  const int ahead_ = std::clamp<int64_t>(4096 / row_bytes_, 8, Terms<Sum>::kMostAhead);  // rows
  int64_t passes_;
  void (BagSums::*add_block_)(const Block&, const Terms<Sum>&, Sum*) const;
};

template <class Table, class Sum = typename Table::Sum>
JG_INLINE Sum dot_row(Table table, int64_t at, int64_t upcoming, const Sum* dense, int64_t count) {
  constexpr int kStep = 2 * kLanes<Sum>;
  Vector<Sum> even{}, odd{};
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    __builtin_prefetch(table.address(upcoming + i));
    even += load_sums(table, at + i) * load<Vector<Sum>>(dense + i);
    odd += load_sums(table, at + i + kLanes<Sum>) * load<Vector<Sum>>(dense + i + kLanes<Sum>);
  }
  __builtin_prefetch(table.address(upcoming + count - 1));
  Sum total = 0;
  even += odd;
  for (int lane = 0; i && lane < kLanes<Sum>; ++lane) total += even[lane];
  for (; i < count; ++i) total += table[at + i] * dense[i];
  return total;
}

template <class Table, class Sum = typename Table::Sum>
void dot_rows(const Call& call, const Pool& pool, Table table) {
  const Plan& plan = call.plan;
  const Rows rows(call);
  const int lead = greater<int64_t>(32 / ceil_div(plan.run * plan.item_bytes, kCacheLine), 2);
  for_each_task<Sum>(plan, pool, plan.run, [&](int64_t first, int64_t last, Sum* dense) {
    rows.for_each_block(first, last, [&](const Block& block) {
      Sum* products = static_cast<Sum*>(call.products) + block.first;
      for_each_bag(plan, block, [&](int64_t bag, int begin, int end, bool begins, bool) {
        if (begins) widen(plan.dense_type, call.dense, bag * plan.run, dense, plan.run);
        for (int t = begin; t < end; ++t) {
          const int64_t at = block.offsets[t];
          const int64_t upcoming =
              greater<int64_t>(block.offsets[lesser(t + lead, block.count - 1)], 0);
          products[t] = at < 0 ? Sum{0} : dot_row(table, at, upcoming, dense, plan.run);
        }
      });
    });
  });
}

}  // namespace

void sum(const Call& call, const Pool& pool) {
  const Plan& plan = call.plan;
  advise_huge_pages(call.dense, plan.rows / plan.bag * plan.run * size_of(plan.dense_type));
  with_numbers(plan.sum_type, plan.table_type, call.table,
               [&](auto table) { BagSums<decltype(table)>(call, table).run(pool); });
}

void dot(const Call& call, const Pool& pool) {
  with_numbers(call.plan.sum_type, call.plan.table_type, call.table,
               [&](auto table) { dot_rows(call, pool, table); });
}

}  // namespace jaxgather::cpu::JG_LEVEL
