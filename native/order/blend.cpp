#include "order/blend.h"

#include <algorithm>

#include "core/errors.h"

namespace shardfeed {

Draw WeightTree::draw(int64_t position) const {
  using Wide = unsigned __int128;
  int64_t node = 2 * sources - 2;
  while (node >= sources) {
    const int64_t left = children[2 * (node - sources)], right = children[2 * (node - sources) + 1];
    require(std::min(left, right) >= 0 && std::max(left, right) < node,
            "a child is not numbered below its parent");
    require(weight[left] > 0 && weight[left] < weight[node], "a child outweighs its parent");
    const Wide step = Wide{2} * weight[left], whole = Wide{2} * weight[node];
    const Wide scaled = step * position + weight[node];
    const auto gone_left = static_cast<int64_t>(scaled / whole);
    const bool goes_left = scaled + step >= whole * (gone_left + 1);
    node = goes_left ? left : right;
    position = goes_left ? gone_left : position - gone_left;
  }
  return {node, position};
}

GreedyBlend::GreedyBlend(std::vector<double> shares, const std::vector<int64_t>& counts)
    : shares_(std::move(shares)), counts_(counts.begin(), counts.end()) {
  require(!shares_.empty() && counts.size() == shares_.size(), "each share needs one count");
  for (int64_t count : counts) {
    require(count >= 0 && count < (int64_t{1} << 53) - position_, "a count is out of range");
    position_ += count;
  }
}

Draw GreedyBlend::next() {
  const auto step = static_cast<double>(std::max<int64_t>(position_++, 1));
  size_t chosen = 0;
  double most = shares_[0] * step - counts_[0];
  for (size_t source = 1; source < shares_.size(); ++source) {
    const double lag = shares_[source] * step - counts_[source];
    if (lag > most) most = lag, chosen = source;
  }
  return {static_cast<int64_t>(chosen), static_cast<int64_t>(counts_[chosen]++)};
}

}  // namespace shardfeed
