// A scatter that adds the rows as they come, because leading loops already divide them by
// destination, or because sorting them would cost more than the cache misses it saves.
//
// With a few threads to spare, each section is cut into *ranges*, and each range looks through all
// the section's rows for its own. For short rows, a sample sets the ranges so that each has about
// the same work. With many threads the looking would dominate, so the rows are bucketed after all.
// An element gets its updates in the same order in every case.
#pragma once

#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/scatter/buckets.h"
#include "kernels/cpu/scatter/crowding.h"
#include "kernels/cpu/scatter/tiles.h"
#include "kernels/cpu/scatter/updates.h"

namespace jaxgather::cpu::JG_LEVEL {

template <class Updates>
class SectionScatter {
  using Sum = typename Updates::Sum;
  template <int kValue>
  using Constant = std::integral_constant<int, kValue>;

 public:
  SectionScatter(const Call& call, const Context& context, Updates updates)
      : call_(call),
        plan_(call.plan),
        context_(context),
        updates_(updates),
        rows_(call, context.config) {}

  void run() const {
    const bool is_sampled =
        rows_.length * int64_t{sizeof(Sum)} <= config_.short_row_bytes &&
        2 * sections_.count * shares_ <= kSampledParts &&
        rows_.count * kShortRowCost >= kLeastTasks * kLeastTasks * config_.task_bytes;
    is_sampled ? run_by_work() : run_evenly();
  }

  void run(const std::vector<Cut>& cuts) {
    has_foreign_rows_ = false, ahead_ = 0;
    const auto tile = [&](int64_t t) {
      const Cut from = cuts[t], to = cuts[t + 1];
      return Tile{from.element, to.element - from.element, from.row, to.row, 1};
    };
    const auto add = [&](const Tile& tile, Sum* sums) { scan(tile.first, tile.last, tile, sums); };
    const int64_t tiles = cuts.size() - 1;
    TileSums<Sum>(call_, context_, {tiles, plan_.table_size, true, cost_, tile, add}).run();
  }

 private:
  int64_t wanted_ranges() const {
    const int64_t wanted = lesser(context_.pool.threads, kMostRanges);
    const int64_t tasks = lesser(wanted, cost_ / (kLeastTasks * config_.task_bytes));
    const int64_t ranges = tasks / (sections_.count * shares_);
    const bool pay = !rows_are_quick_ || (!is_cached_ && ranges >= kLeastQuickRanges);
    return pay ? greater<int64_t>(ranges, 1) : 1;
  }

  void run_evenly() const {
    const int64_t grain = config_.range_grain, rows = section_rows_;
    const int64_t range =
        lesser(ceil_div(sections_.size, wanted_ranges() * grain) * grain, sections_.size);
    const int64_t ranges = ceil_div(sections_.size, range);
    const int64_t bytes = greater(sections_.size, rows * rows_.length) * sizeof(Sum);
    const int64_t most = shares_ * ranges > 1 ? 1 : grouped_section_bytes(config_) / bytes;
    const int64_t group = std::clamp<int64_t>(most, 1, sections_.count);  // sections in a tile
    const auto tile = [&](int64_t t) {
      const int64_t first = t / ranges * group, count = lesser(group, sections_.count - first);
      const int64_t at = t % ranges * range, size = count * lesser(range, sections_.size - at);
      return Tile{first * sections_.size + at, size, first * rows, (first + count) * rows, shares_};
    };
    const auto add = [&](const Tile& tile, Sum* sums) { scan(tile.first, tile.last, tile, sums); };
    const int64_t tiles = ceil_div(sections_.count, group) * ranges;
    TileSums<Sum>(call_, context_, {tiles, group * range, false, cost_, tile, add}).run();
  }

  void run_by_work() const {
    const int64_t size = sections_.size, rows = section_rows_, step = ceil_div(rows, shares_);
    const int64_t share_count = sections_.count * shares_, wanted = wanted_ranges();
    const double cleared = plan_.has_base && !is_widened(plan_) ? 0 : size * sizeof(Sum);
    const double added = rows * greater<int64_t>(rows_.length * sizeof(Sum), kShortRowCost);
    std::vector<Crowding> crowdings;
    std::vector<Tile> whole, in_ranges;
    double scanning = 0;
    for (int64_t s = 0; s < sections_.count; ++s) {
      std::vector<int64_t> places;
      for (int64_t share = 0; share < shares_; ++share) {
        const auto& own = crowdings.emplace_back(
            rows_, s * rows + lesser(share * step, rows),
            s * rows + lesser((share + 1) * step, rows), kSampledParts / share_count, s * size,
            size, config_.tile_bytes / sizeof(Sum), greater<int64_t>(config_.range_grain, 2));
        places.insert(places.end(), own.places.begin(), own.places.end());
      }
      const Ranges ranges(places, cleared / added, size, config_.range_grain, wanted);
      scanning =
          greater(scanning, scanning_cost(wanted, ranges.busiest, is_cached_ && rows_are_quick_));
      whole.push_back({s * size, size, s * rows, (s + 1) * rows, shares_});
      for (size_t r = 1; r < ranges.edges.size(); ++r) {
        in_ranges.push_back(whole.back());
        in_ranges.back().begin += ranges.edges[r - 1];
        in_ranges.back().size = ranges.edges[r] - ranges.edges[r - 1];
      }
    }

    const int64_t tasks =
        lesser<int64_t>(rows_.count * kShortRowCost / config_.task_bytes, kSampledParts);
    const int threads = worker_count(context_.pool, tasks) / share_count;
    const bool buckets = threads > 1 && config_.bucketing_cost < scanning * threads;
    const std::vector<Tile>& tiles = buckets ? whole : in_ranges;
    const auto add = [&](const Tile& tile, Sum* sums) {
      if (tile.first == tile.last) return;
      const Crowding& crowding = crowdings[tile.first / rows * shares_ + tile.first % rows / step];
      buckets ? add_by_bucket(crowding, sums, threads) : scan_in_spells(crowding, tile, sums);
    };
    int64_t largest = 0;
    for (const Tile& tile : tiles) largest = greater(largest, tile.size);
    TileSums<Sum>(call_, context_,
                  {static_cast<int64_t>(tiles.size()),
                   largest,
                   true,
                   cost_,
                   [&](int64_t t) { return tiles[t]; },
                   add,
                   {},
                   buckets ? threads : 1})
        .run();
  }

  // Lowering cannot know the thread count, and so declares no workspace for this.
  void add_by_bucket(const Crowding& crowding, Sum* sums, int threads) const {
    Call into = call_;
    into.table = sums, into.plan.table_size = sections_.size, into.plan.has_base = true;
    into.plan.table_type = plan_.sum_type, into.plan.item_bytes = sizeof(Sum);
    Config config = config_;
    config.tile_bytes = sizeof(Sum) << crowding.shift;
    const Pool pool{threads, context_.pool.schedule};
    Workspace heap(nullptr, 0);
    BucketScatter(into, {context_.op, config, pool, heap}, updates_, rows_, &crowding).run();
  }

  // Each spell of a hot tile is summed where the tile lies, while its total so far is kept aside.
  void scan_in_spells(const Crowding& crowding, const Tile& range, Sum* sums) const {
    struct Aside {
      const int* spell_end;
      Sum* spell;
      std::vector<Sum> total;
    };
    std::vector<Aside> hot;
    for (const Crowding::HotTile& one : crowding.hot) {
      const int64_t at = crowding.origin + (one.tile << crowding.shift) - range.begin;
      const int64_t begin = greater<int64_t>(at, 0),
                    end = lesser(at + (int64_t{1} << crowding.shift), range.size);
      if (begin >= end) continue;
      hot.push_back({&one.bounds[1], sums + begin, {sums + begin, sums + end}});
      std::fill(sums + begin, sums + end, TileSums<Sum>::kNothing);
    }
    if (hot.empty()) return scan(range.first, range.last, range, sums);
    for (int part = 0; part < crowding.parts; ++part) {
      scan(crowding.start(part), crowding.start(part + 1), range, sums);
      for (auto& [spell_end, spell, total] : hot) {
        if (*spell_end != part + 1) continue;
        ++spell_end;
        TileSums<Sum>::add_share(total.data(), spell, total.size());
        std::fill_n(spell, total.size(), TileSums<Sum>::kNothing);
      }
    }
    for (const Aside& one : hot) std::copy(one.total.begin(), one.total.end(), one.spell);
  }

  __attribute__((noinline)) void scan(int64_t first, int64_t last, const Tile& tile,
                                      Sum* sums) const {
    rows_.for_each_block<true>(first, last,
                               [&](const RowBlock& block) { add_block(block, tile, sums); });
  }

  void add_block(const RowBlock& block, const Tile& tile, Sum* sums) const {
    if constexpr (Updates::kTyped) {
      if (block.relative && !block.may_overhang && plan_.bag == 1 && !plan_.has_weights) {
        if (rows_.length == 1) return add_relative(block, tile, Constant<1>(), sums);
        if (rows_.length == 2) return add_relative(block, tile, Constant<2>(), sums);
        if (rows_.length == 3) return add_relative(block, tile, Constant<3>(), sums);
        if (rows_.length == 4) return add_relative(block, tile, Constant<4>(), sums);
        return add_relative(block, tile, rows_.length, sums);
      }
    }
    add_any(block, tile, sums);
  }

  JG_INLINE static void fetch(const Sum* row, int64_t length) {
    if (length <= kTinyRowLength) return __builtin_prefetch(row);
    prefetch_row(row, length * sizeof(Sum));
  }

  // For unweighted rows, in a block that has `relative` in place of `offsets`.
  template <class Length>
  void add_relative(const RowBlock& block, const Tile& tile, Length length, Sum* sums) const {
    const Updates updates = updates_.from(block.first * length);
    const int32_t* relative = block.relative;
    const int64_t origin = block.origin - tile.begin, scale = block.scale;
    const auto place = [=](int64_t t) JG_INLINED { return origin + relative[t] * scale; };
    const auto add = [=](int64_t t, int64_t at)
                         JG_INLINED { add_run(sums + at, updates, t * length, length, Sum{1}); };

    if ((has_foreign_rows_ && tile.size < sections_.size) || !block.clean) {
      int32_t own[kBlockRows];
      const int64_t low = origin + length > 0 ? 0 : -(origin + length) / scale + 1;
      const int64_t end = tile.size > origin ? ceil_div(tile.size - origin, scale) : 0;
      const int64_t last = tile.size - length;
      return for_each_fetched(
          find_within(relative, block.count, low, end, own), ahead_,
          [&](int64_t i) JG_INLINED { fetch(sums + greater<int64_t>(place(own[i]), 0), length); },
          [&](int64_t i) JG_INLINED {
            const int64_t t = own[i], at = place(t);
            if (__builtin_expect(at >= 0 && at <= last, 1)) return add(t, at);
            add_overlap(tile, sums, tile.begin + at, (block.first + t) * length, length, Sum{1});
          });
    }
    if constexpr (std::is_same_v<Length, Constant<1>>) {
      if (!ahead_ && scale == 1) {
        const char* end = updates.address(block.count);
        return for_each_row(
            block.count, [=](int64_t t) JG_INLINED { add(t, origin + relative[t]); },
            Lookahead(reinterpret_cast<std::uintptr_t>(end), end - updates.address(0), block),
            Lookahead(block.upcoming[0], block));
      }
    }
    for_each_fetched(
        block.count, ahead_, [=](int64_t t) JG_INLINED { fetch(sums + place(t), length); },
        [=](int64_t t) JG_INLINED { add(t, place(t)); });
  }

  // For any block. It first lists the rows that may touch the tile, so that the loop which adds
  // them has no branch that depends on masks or ranges.
  void add_any(const RowBlock& block, const Tile& tile, Sum* sums) const {
    struct Update {
      int64_t offset, source;
      Sum weight;
      int t;
    } own[kBlockRows];
    const int64_t length = rows_.length, end = tile.begin + tile.size;
    const int64_t low = greater<int64_t>(tile.begin - length + 1, 0);
    int64_t count = 0;
    for_each_update<Sum>(plan_, rows_, block,
                         [&](int t, int64_t offset, int64_t source, Sum weight) JG_INLINED {
                           own[count] = {offset, source, weight, t};
                           count += ((offset >= low) & (offset < end)) | (offset <= kOverhangs);
                         });
    for_each_fetched(
        count, ahead_,
        [&](int64_t i)
            JG_INLINED { fetch(sums + greater<int64_t>(own[i].offset - tile.begin, 0), length); },
        [&, updates = updates_, begin = tile.begin](int64_t i) JG_INLINED {
          const auto [offset, source, weight, t] = own[i];
          if (offset >= begin && offset + length <= end) {
            return add_run(sums + (offset - begin), updates, source, length, weight);
          }
          for_each_piece(rows_, block, t, offset, source, [&, weight = weight](auto... piece) {
            add_overlap(tile, sums, piece..., weight);
          });
        });
  }

  __attribute__((noinline)) void add_overlap(const Tile& tile, Sum* sums, int64_t to,
                                             int64_t source, int64_t count, Sum weight) const {
    const int64_t begin = greater(to, tile.begin), end = lesser(to + count, tile.begin + tile.size);
    if (begin >= end) return;
    add_run(sums + (begin - tile.begin), updates_, source + begin - to, end - begin, weight);
  }

  const Call& call_;
  const Plan& plan_;
  const Context& context_;
  const Updates updates_;
  const Rows rows_;
  const Config& config_ = context_.config;
  const Sections sections_ = sections_of(plan_);
  const int64_t shares_ = shares_per_section(plan_, config_, sections_);
  const int64_t section_rows_ = rows_.count / sections_.count;
  const int64_t cost_ = scatter_cost<Sum>(plan_, rows_);
  const bool is_cached_ = stays_cached(sections_.size * sizeof(Sum), config_);
  const bool rows_are_quick_ =
      rows_.length <= kTinyRowLength &&
      !fetching_pays(sections_.size * sizeof(Sum), rows_.length * sizeof(Sum), config_);
  bool has_foreign_rows_ = true;  // a part of a section may be given rows that land outside it
  int ahead_ =
      is_cached_ || rows_are_quick_ ? 0 : rows_ahead(kAddedLinesAhead, rows_.length * sizeof(Sum));
};

}  // namespace jaxgather::cpu::JG_LEVEL
