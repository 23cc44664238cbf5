// Which source each sample of a mix comes from.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

struct Draw {
  int64_t source;
  int64_t drawn;  // how many samples that source gave before
};

// A binary tree of weights, with the sources as leaves. Of a node's first p samples, exactly
// round(p * the left child's share) go left.
struct WeightTree {
  int64_t sources;
  const int64_t* weight;    // of the sources, then of the inner nodes; the root is last
  const int64_t* children;  // two for each inner node, both numbered below it

  Draw draw(int64_t position) const;
};

// Megatron's rule: each sample goes to the source that lags most behind its share. It can only
// be followed a sample at a time.
class GreedyBlend {
 public:
  // Goes on from where the sources have given `counts`.
  GreedyBlend(std::vector<double> shares, const std::vector<int64_t>& counts);

  int64_t position() const { return position_; }
  std::vector<int64_t> counts() const { return {counts_.begin(), counts_.end()}; }
  Draw next();

 private:
  std::vector<double> shares_, counts_;
  int64_t position_ = 0;
};

}  // namespace shardfeed
