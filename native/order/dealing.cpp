#include "order/dealing.h"

#include <algorithm>
#include <array>
#include <functional>
#include <tuple>

#include "core/errors.h"
#include "order/shuffle.h"

namespace shardfeed {
namespace {

// How many of the first `count` indices of a pass are in a lane.
int64_t of_lane(int64_t count, int64_t lane) {
  return (count + kShuffleLanes - 1 - lane) / kShuffleLanes;
}

}  // namespace

int64_t lane_in_turn(int64_t turn) {
  int64_t lane = 0;
  for (int64_t bit = 1; bit < kShuffleLanes; bit *= 2) lane = 2 * lane + (turn & bit ? 1 : 0);
  return lane;
}

Dealer::Dealer(const WeightTree& tree, std::vector<int64_t> sizes, std::vector<int64_t> offsets)
    : tree_(tree), sizes_(std::move(sizes)), offsets_(std::move(offsets)) {
  require(static_cast<int64_t>(sizes_.size()) == tree.sources() && offsets_.size() == sizes_.size(),
          "each source needs a size and an offset");
  for (size_t source = 0; source < sizes_.size(); ++source) {
    require(offsets_[source] >= 0 && offsets_[source] < sizes_[source] &&
                sizes_[source] < int64_t{1} << 62,
            "a size or an offset is out of range");
  }
}

int64_t Dealer::in_lane(int64_t source, int64_t drawn, int64_t lane) const {
  const int64_t size = sizes_[source], count = offsets_[source] + drawn;
  return count / size * of_lane(size, lane) + of_lane(count % size, lane);
}

int64_t Dealer::in_lane_before(int64_t position, int64_t lane) {
  tree_.count(position, given_);
  int64_t total = 0;
  for (int64_t source = 0; source < tree_.sources(); ++source)
    total += in_lane(source, given_[source], lane) - in_lane(source, 0, lane);
  return total;
}

int64_t Dealer::position_in_lane(int64_t source, int64_t number, int64_t lane) const {
  const int64_t size = sizes_[source], per_pass = of_lane(size, lane);
  if (per_pass == 0) return WeightTree::kNever;
  const int64_t into_pass = number % per_pass * kShuffleLanes + lane;
  return tree_.position({source, number / per_pass * size - offsets_[source] + into_pass});
}

void Dealer::take(int64_t position, int64_t lane, int64_t rows, std::vector<int64_t>& out) {
  std::vector<std::tuple<int64_t, int64_t, int64_t>> next;  // a heap of position, source, number
  tree_.count(position, given_);
  for (int64_t source = 0; source < tree_.sources(); ++source) {
    const int64_t number = in_lane(source, given_[source], lane);
    next.emplace_back(position_in_lane(source, number, lane), source, number);
  }
  std::make_heap(next.begin(), next.end(), std::greater<>());
  for (; rows > 0; --rows) {
    std::pop_heap(next.begin(), next.end(), std::greater<>());
    auto& [at, source, number] = next.back();
    out.push_back(at);
    at = position_in_lane(source, ++number, lane);
    std::push_heap(next.begin(), next.end(), std::greater<>());
  }
}

void Dealer::deal(int64_t start, int64_t stop, int64_t first, int64_t rows,
                  std::vector<int64_t>& out) {
  require(start >= 0 && start <= stop && stop <= int64_t{1} << 62, "a step is out of range");
  require(first >= 0 && rows >= 0 && first <= stop - start - rows, "the slice is not in the step");
  std::array<int64_t, kShuffleLanes> in_step{};
  for (const auto& [position, sign] : {std::pair{start, -1}, std::pair{stop, 1}}) {
    tree_.count(position, given_);
    for (int64_t source = 0; source < tree_.sources(); ++source) {
      const int64_t size = sizes_[source], count = offsets_[source] + given_[source];
      const int64_t passes = count / size, rest = count % size;
      for (int64_t lane = 0; lane < kShuffleLanes; ++lane)
        in_step[lane] += sign * (passes * of_lane(size, lane) + of_lane(rest, lane));
    }
  }

  const auto begin = static_cast<std::ptrdiff_t>(out.size());
  for (int64_t turn = 0; rows > 0; ++turn) {
    const int64_t lane = lane_in_turn(turn), taken = std::min(rows, in_step[lane] - first);
    if (taken > 0) {
      // Bisect for a position before which the step has had exactly `first` of this lane.
      const int64_t wanted = in_lane_before(start, lane) + first;
      int64_t position = start;
      for (int64_t low = start, high = stop, found = wanted - first; found != wanted;) {
        position = low + (high - low) / 2;
        found = in_lane_before(position, lane);
        (found < wanted ? low : high) = position;
      }
      take(position, lane, taken, out);
      rows -= taken;
    }
    first = std::max<int64_t>(0, first - in_step[lane]);
  }
  std::sort(out.begin() + begin, out.end());
}

}  // namespace shardfeed
