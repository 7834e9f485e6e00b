// Where the rows of one share of a section land, as estimated from a sample.
//
// The rows are cut into equal parts, and the section into tiles. A tile that gets two parts' worth
// of rows is *hot*. Its rows are summed in *spells* of consecutive parts, each from zero, and the
// spells are then added in order, so that several threads can work on it. All this follows from the
// inputs alone, and so does the order of the additions.
#pragma once

#include "kernels/cpu/rows.h"

namespace jaxgather::cpu::JG_LEVEL {

class Crowding {
 public:
  struct HotTile {
    int64_t tile;
    std::vector<int> bounds;  // spell `s` has the parts [bounds[s], bounds[s + 1])
  };

  // Rows [first, last) land in the `size` elements from `origin`.
  Crowding(const Rows& rows, int64_t first, int64_t last, int parts, int64_t origin, int64_t size,
           int64_t largest_tile, int64_t smallest_tile)
      : parts(parts),
        origin(origin),
        first_(first),
        last_(last),
        part_rows_(ceil_div(last - first, parts)) {
    const int64_t wanted = greater(size / (kTilesPerPart * parts), smallest_tile);
    shift = 63 - __builtin_clzll(lesser(wanted, largest_tile));
    const int64_t quota = lesser<int64_t>(kSampledRows, part_rows_);
    std::vector<size_t> ends;  // of each part's sample
    places.reserve(parts * quota);
    for (int part = 0; part < parts; ++part) {
      rows.for_each_block(start(part), lesser(start(part) + quota, last),
                          [&](const RowBlock& block) {
                            for (int t = 0; t < block.count; ++t) {
                              if (block.offsets[t] >= 0)
                                places.push_back(block.offsets[t] - origin);
                            }
                          });
      ends.push_back(places.size());
    }
    // Each spell costs a pass over its tile, which a few rows would not repay.
    if (8 * part_rows_ * rows.length >= int64_t{1} << shift) find_hot_tiles(size, quota, ends);
  }

  // The first row of a part.
  int64_t start(int64_t part) const { return lesser(first_ + part * part_rows_, last_); }

  const HotTile* find_hot(int64_t tile) const {
    const auto is_it = [=](const HotTile& one) { return one.tile == tile; };
    const auto found = std::find_if(hot.begin(), hot.end(), is_it);
    return found == hot.end() ? nullptr : &*found;
  }

  int parts;
  int64_t origin;
  int shift;                    // a tile has `1 << shift` elements
  std::vector<int64_t> places;  // of the sampled rows, in the section
  std::vector<HotTile> hot;

 private:
  void find_hot_tiles(int64_t size, int64_t quota, const std::vector<size_t>& ends) {
    std::vector<uint16_t> counts((size >> shift) + 1);
    for (const int64_t place : places) {
      if (++counts[place >> shift] == 2 * quota) hot.push_back({place >> shift, {0}});
    }
    for (HotTile& one : hot) {
      int64_t count = 0;
      size_t at = 0;
      for (int part = 0; part + 1 < parts; ++part) {
        for (; at < ends[part]; ++at) count += places[at] >> shift == one.tile;
        // A little under the quota, or a tile that gets most rows would have half the spells.
        if (4 * count >= 3 * quota) one.bounds.push_back(part + 1), count = 0;
      }
      one.bounds.push_back(parts);
    }
    const auto has_one_spell = [](const HotTile& one) { return one.bounds.size() == 2; };
    hot.erase(std::remove_if(hot.begin(), hot.end(), has_one_spell), hot.end());
  }

  int64_t first_, last_, part_rows_;
};

// A section cut into ranges of about equal work.
struct Ranges {
  std::vector<int64_t> edges{0};
  double busiest = 0;  // the largest fraction of the rows that one range gets

  // `places` is a sample of the rows. Clearing the section costs `clearing` times adding them all.
  Ranges(const std::vector<int64_t>& places, double clearing, int64_t size, int64_t grain,
         int64_t count) {
    const auto rows_below = [&](int64_t edge) {
      const auto below =
          std::count_if(places.begin(), places.end(), [=](int64_t at) { return at < edge; });
      return static_cast<double>(below) / greater<size_t>(places.size(), 1);
    };
    const auto work_below = [&](int64_t edge) { return rows_below(edge) + clearing * edge / size; };
    const double each = work_below(size) / count;
    for (int64_t r = 1; r <= count && edges.back() < size; ++r) {
      int64_t low = edges.back() / grain, high = ceil_div(size, grain);
      while (r < count && high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (work_below(middle * grain) < r * each ? low : high) = middle;
      }
      const int64_t edge = lesser(high * grain, size);
      busiest = greater(busiest, rows_below(edge) - rows_below(edges.back()));
      edges.push_back(edge);
    }
  }
};

}  // namespace jaxgather::cpu::JG_LEVEL
