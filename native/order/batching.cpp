#include "order/batching.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_map>

#include "core/errors.h"

namespace shardfeed {
namespace {

// A copy that is put off widens the batch that takes it, so copies spread over at most this many.
constexpr int64_t kSpread = 16;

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

}  // namespace

Batches batch_by_width(const int64_t* width, const int64_t* identity, int64_t count, int64_t budget,
                       int64_t most_rows) {
  require(most_rows >= 1, "a batch must be allowed a row");
  std::unordered_map<int64_t, Copies> samples(count);
  std::vector<Copies*> copies(count);
  for (int64_t item = 0; item < count; ++item) {
    require(width[item] >= 1 && width[item] <= budget, "a width is not from 1 to the budget");
    copies[item] = &samples[identity[item]];
    ++copies[item]->total;
  }

  std::vector<int64_t> sorted(count);
  std::iota(sorted.begin(), sorted.end(), 0);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [&](int64_t a, int64_t b) { return width[a] > width[b]; });

  Batches batches{{}, {0}};
  std::deque<int64_t> waiting(sorted.begin(), sorted.end());
  std::vector<int64_t> put_off;
  for (int64_t batch = 0; !waiting.empty(); ++batch) {
    int64_t room = std::min(most_rows, budget / width[waiting.front()]);
    for (; room > 0 && !waiting.empty(); waiting.pop_front()) {
      const int64_t item = waiting.front();
      const bool admitted = copies[item]->admit_to(batch);
      (admitted ? batches.items : put_off).push_back(item);
      room -= admitted;
    }
    waiting.insert(waiting.begin(), put_off.begin(), put_off.end());
    put_off.clear();
    batches.bounds.push_back(static_cast<int64_t>(batches.items.size()));
  }
  return batches;
}

}  // namespace shardfeed
