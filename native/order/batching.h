// Groups samples of like length into batches that fit a budget. Part of the stored order.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

struct Batches {
  std::vector<int64_t> items;   // places in the input
  std::vector<int64_t> bounds;  // batch i has items[bounds[i]] to items[bounds[i + 1] - 1]
};

// Fills batches from the widest item down. A batch has no more rows than the `room` of any item in
// it. Items of one `identity` are copies of one sample, which sorting would put side by side: they
// are dealt to different batches. An identity of -1 says that the item has no copy, which saves
// looking for one.
Batches batch_by_width(const int64_t* width, const int64_t* room, const int64_t* identity,
                       int64_t count);

}  // namespace shardfeed
