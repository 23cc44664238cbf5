#include "order/batching.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/errors.h"

namespace shardfeed {
namespace {

// A copy that is put off widens the batch that takes it, so copies spread over at most this many.
constexpr int64_t kSpread = 16;

// The copies of one sample.
struct Copies {
  int64_t total = 0;
  int64_t batch = -1;  // the last that took one
  int64_t in_batch = 0;

  bool admit_to(int64_t next_batch) {
    if (batch != next_batch) batch = next_batch, in_batch = 0;
    if (in_batch * kSpread >= total) return false;
    ++in_batch;
    return true;
  }
};

// Sorts items stably by `key(item)`, which is from 0 to `largest`: a radix sort.
template <class Key>
void sort_by(std::vector<int64_t>& items, int64_t largest, Key key) {
  constexpr int kBits = 12;
  std::vector<int64_t> sorted(items.size());
  for (int shift = 0; shift < 63 && largest >> shift; shift += kBits) {
    const auto digit = [&](int64_t item) { return key(item) >> shift & ((1 << kBits) - 1); };
    std::array<int64_t, (1 << kBits) + 1> starts{};
    for (const int64_t item : items) ++starts[digit(item) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const int64_t item : items) sorted[starts[digit(item)]++] = item;
    items.swap(sorted);
  }
}

// Fills `copies` with an entry for each identity, and returns each item's entry, or -1.
std::vector<int64_t> count_copies(const int64_t* identity, int64_t count,
                                  std::vector<Copies>& copies) {
  std::vector<int64_t> items, entry(count, -1);
  int64_t largest = 0;
  for (int64_t item = 0; item < count; ++item) {
    if (identity[item] >= 0) items.push_back(item);
    largest = std::max(largest, identity[item]);
  }
  sort_by(items, largest, [&](int64_t item) { return identity[item]; });
  for (size_t i = 0; i < items.size(); ++i) {
    if (i == 0 || identity[items[i]] != identity[items[i - 1]]) copies.emplace_back();
    ++copies.back().total;
    entry[items[i]] = static_cast<int64_t>(copies.size()) - 1;
  }
  return entry;
}

}  // namespace

Batches batch_by_width(const int64_t* width, const int64_t* room, const int64_t* identity,
                       int64_t count) {
  int64_t widest = 1;
  for (int64_t item = 0; item < count; ++item) {
    require(width[item] >= 1 && room[item] >= 1, "an item has no width, or is over the budget");
    widest = std::max(widest, width[item]);
  }
  std::vector<Copies> copies;
  const std::vector<int64_t> entry = count_copies(identity, count, copies);

  // The items before `filled` are in batches, and the rest wait, the widest first.
  Batches batches{std::vector<int64_t>(count), {0}};
  std::vector<int64_t>& items = batches.items;
  std::iota(items.begin(), items.end(), 0);
  sort_by(items, widest - 1, [&](int64_t item) { return widest - width[item]; });

  std::vector<int64_t> put_off;
  for (int64_t batch = 0, filled = 0; filled < count; ++batch) {
    for (int64_t next = filled, rows = 0, most = count; next < count; ++next) {
      const int64_t item = items[next];
      if (rows >= std::min(most, room[item])) break;
      if (copies.empty() || entry[item] < 0 || copies[entry[item]].admit_to(batch)) {
        items[filled++] = item;
        most = std::min(most, room[item]);
        ++rows;
      } else {
        put_off.push_back(item);
      }
    }
    std::copy(put_off.begin(), put_off.end(), items.begin() + filled);
    put_off.clear();
    batches.bounds.push_back(filled);
  }
  return batches;
}

}  // namespace shardfeed
