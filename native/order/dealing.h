// Deals a step's samples to ranks by lane, as shuffle="local" does. Part of the stored order.
//
// A step's samples are sorted by lane and then by position, and each rank takes a slice. With
// thousands of ranks, sorting would cost each of them far more than reading its batch. This finds
// a slice by counting instead, in time that grows with the sources and not with the ranks.
#pragma once

#include <cstdint>
#include <vector>

#include "order/blend.h"

namespace shardfeed {

// The lane that comes `turn`-th in the sort: its bits reversed. So the lanes fall into 2, 4, 8 ...
// equal groups by their lowest bits. Any run of samples is spread evenly over such groups, so a
// rank keeps its lanes from step to step. The function is its own inverse.
int64_t lane_in_turn(int64_t turn);

class Dealer {
 public:
  // For each of the tree's sources: its size, and how far into a pass it is at position 0.
  Dealer(const WeightTree& tree, std::vector<int64_t> sizes, std::vector<int64_t> offsets);

  // Appends, in rising order, the positions that take the places [first, first + rows) when those
  // of [start, stop) are sorted.
  void deal(int64_t start, int64_t stop, int64_t first, int64_t rows, std::vector<int64_t>& out);

 private:
  // How many of a source's first `drawn` samples, and of those before position 0, are in a lane.
  int64_t in_lane(int64_t source, int64_t drawn, int64_t lane) const;
  int64_t in_lane_before(int64_t position, int64_t lane);
  // The position of the sample that `in_lane` would count as the `number`-th, from 0.
  int64_t position_in_lane(int64_t source, int64_t number, int64_t lane) const;
  // Appends the positions of a lane's next `rows` samples from `position` on.
  void take(int64_t position, int64_t lane, int64_t rows, std::vector<int64_t>& out);

  const WeightTree& tree_;
  std::vector<int64_t> sizes_, offsets_;
  std::vector<int64_t> given_;  // scratch space for the tree's counts
};

}  // namespace shardfeed
