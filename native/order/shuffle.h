// Shuffles without tables. Every constant here is part of the stored order: changing one changes
// which samples a resumed run sees.
#pragma once

#include <cstdint>

namespace shardfeed {

// A key for one use of another key. Keys are hashed, never added, so that no two uses coincide.
uint64_t derive(uint64_t key, uint64_t use);

// A keyed permutation of [0, size): a Feistel network over the next power of two, applied again
// until the value falls below the size ("cycle walking").
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key);
  int64_t operator()(int64_t index) const;

 private:
  uint64_t size_, key_;
  int low_bits_, high_bits_;
};

// Successive indices of a local shuffle take turns among this many lanes.
constexpr int64_t kLanes = 64;

// A permutation of [0, size) under which each lane reads few blocks of neighbours at a time.
int64_t shuffle_locally(int64_t index, int64_t size, int64_t block, uint64_t key);

// How one source is shuffled.
struct Shuffled {
  int64_t size;
  int64_t block;  // 0 for a shuffle of the whole source
  uint64_t key;

  // The source's sample number `drawn`, counted over all passes. Each pass has its own order.
  int64_t sample(int64_t drawn) const;
};

}  // namespace shardfeed
