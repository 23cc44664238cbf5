#include "order/blend.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "core/errors.h"
#include "order/shuffle.h"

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

void share_out(const std::vector<int64_t>& weights, const std::vector<int64_t>& lags,
               const std::vector<int64_t>& limits, int64_t total, std::vector<int64_t>& counts) {
  using Signed = __int128;
  const size_t sources = weights.size();
  require(lags.size() == sources && limits.size() == sources && counts.size() == sources,
          "each weight needs a lag, a limit and a count");
  Signed weight = 0, least = 0, most = 0;
  for (size_t s = 0; s < sources; ++s) {
    require(weights[s] >= 0 && counts[s] >= 0 && counts[s] <= limits[s], "a count is out of range");
    weight += weights[s], least += counts[s], most += limits[s];
  }
  require(weight > 0 && weight <= INT64_MAX, "the weights are out of range");
  require(least <= total && total <= most, "the total is out of range");

  std::vector<Signed> whole(sources);  // each source's due, in samples and a fraction
  std::vector<uint32_t> fraction(sources);
  for (size_t s = 0; s < sources; ++s) {
    const Signed scaled = Signed{weights[s]} * total, share = scaled / weight;
    const Signed rest = ((scaled - share * weight) << kLagBits) / weight + lags[s];
    whole[s] = share + (rest >> kLagBits), fraction[s] = static_cast<uint32_t>(rest);
  }

  // Bisect for the lowest whole lag that `total` can bring every source down to.
  const auto count_at = [&](size_t s, Signed lag) {
    return static_cast<int64_t>(std::clamp<Signed>(whole[s] - lag, counts[s], limits[s]));
  };
  const auto [smallest, largest] = std::minmax_element(whole.begin(), whole.end());
  Signed low = *smallest - total - 1, lag = *largest;
  for (int probe = 0; lag - low > 1; ++probe) {  // it is nearly always 0, which two probes show
    const Signed middle =
        probe < 2 ? std::clamp<Signed>(-probe, low + 1, lag - 1) : (low + lag) >> 1;
    Signed needed = 0;
    for (size_t s = 0; s < sources; ++s) needed += count_at(s, middle);
    (needed <= total ? lag : low) = middle;
  }

  // The samples left over go to the largest fractions, and among equals to the largest weights.
  // Ties are scattered: taken in order, they would favour the very sources that a schedule retires
  // first, and the others' lags would pile up.
  std::vector<std::tuple<uint32_t, int64_t, uint64_t, size_t>> next;
  for (size_t s = 0; s < sources; ++s) {
    if (count_at(s, lag - 1) > count_at(s, lag))
      next.emplace_back(fraction[s], weights[s], derive(fraction[s], s), s);
    total -= counts[s] = count_at(s, lag);
  }
  std::nth_element(next.begin(), next.begin() + total, next.end(), std::greater<>());
  for (int64_t i = 0; i < total; ++i) ++counts[std::get<3>(next[i])];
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
