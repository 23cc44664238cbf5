#include "order/blend.h"

#include <algorithm>

#include "core/errors.h"

namespace shardfeed {

using Wide = unsigned __int128;

WeightTree::WeightTree(std::vector<int64_t> weight, std::vector<int64_t> children)
    : weight_(std::move(weight)),
      children_(std::move(children)),
      parent_(weight_.size(), -1),
      sources_(static_cast<int64_t>(weight_.size() + 1) / 2) {
  require(weight_.size() % 2 == 1 && children_.size() + 1 == weight_.size(),
          "weights and children do not make a tree");
  for (int64_t node = sources_; node <= root(); ++node) {
    require(weight_[node] <= int64_t{1} << 62, "a weight is out of range");
    for (const int64_t child : {left(node), right(node)}) {
      require(child >= 0 && child < node, "a child is not numbered below its parent");
      require(parent_[child] < 0, "a child has two parents");
      require(weight_[child] > 0 && weight_[child] < weight_[node], "a child outweighs its parent");
      parent_[child] = node;
    }
  }
}

Draw WeightTree::draw(int64_t position) const {
  int64_t node = root();
  while (node >= sources_) {
    const Wide step = Wide{2} * weight_[left(node)], whole = Wide{2} * weight_[node];
    const Wide scaled = step * position + weight_[node];
    const auto gone_left = static_cast<int64_t>(scaled / whole);
    const bool goes_left = scaled + step >= whole * (gone_left + 1);
    node = goes_left ? left(node) : right(node);
    position = goes_left ? gone_left : position - gone_left;
  }
  return {node, position};
}

int64_t WeightTree::position(Draw draw) const {
  Wide position = draw.drawn;
  for (int64_t node = draw.source; node != root(); node = parent_[node]) {
    const bool is_left = node == left(parent_[node]);  // which wins a tie
    position = ((2 * position + 1) * weight_[parent_[node]] - is_left) / (Wide{2} * weight_[node]);
    if (position >= static_cast<Wide>(kNever)) return kNever;
  }
  return static_cast<int64_t>(position);
}

void WeightTree::count(int64_t position, std::vector<int64_t>& given) const {
  given.resize(weight_.size());
  given[root()] = position;
  for (int64_t node = root(); node >= sources_; --node) {
    const Wide scaled = Wide{2} * weight_[left(node)] * given[node] + weight_[node];
    given[left(node)] = static_cast<int64_t>(scaled / (Wide{2} * weight_[node]));
    given[right(node)] = given[node] - given[left(node)];
  }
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
