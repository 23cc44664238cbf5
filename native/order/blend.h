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
class WeightTree {
 public:
  // `weight` lists the sources, then the inner nodes; the root is last. `children` has two entries
  // for each inner node, both numbered below it.
  WeightTree(std::vector<int64_t> weight, std::vector<int64_t> children);

  int64_t sources() const { return sources_; }
  Draw draw(int64_t position) const;
  // The inverse of `draw`, or kNever if that is beyond all positions.
  int64_t position(Draw draw) const;
  // Sets `given[s]` to how many of the first `position` samples source s gives. The entries after
  // the sources' are scratch space.
  void count(int64_t position, std::vector<int64_t>& given) const;

  static constexpr int64_t kNever = INT64_MAX;

 private:
  int64_t root() const { return 2 * sources_ - 2; }
  int64_t left(int64_t node) const { return children_[2 * (node - sources_)]; }
  int64_t right(int64_t node) const { return children_[2 * (node - sources_) + 1]; }

  std::vector<int64_t> weight_, children_, parent_;
  int64_t sources_;
};

// A source's lag is what it is due less what it has given, in units of 2^-kLagBits samples.
constexpr int kLagBits = 32;

// Raises `counts` until they add up to `total`, a sample at a time to the source that lags most and
// is below its limit. A source is due its lag plus its weight's share of `total`.
void share_out(const std::vector<int64_t>& weights, const std::vector<int64_t>& lags,
               const std::vector<int64_t>& limits, int64_t total, std::vector<int64_t>& counts);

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
