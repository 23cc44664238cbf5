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
  int64_t inverse(int64_t value) const;
  // Permutes `count` values in place. Each round waits for the last, so several go side by side.
  void apply(int64_t* values, int64_t count) const;

 private:
  template <int kWidth>
  void encrypt(uint64_t* values) const;

  uint64_t size_, key_;
  int low_bits_, high_bits_;
};

// Successive indices of a local shuffle take turns among this many lanes.
constexpr int64_t kShuffleLanes = 64;

// A permutation of [0, size) under which each lane reads few blocks of neighbours at a time.
// Picture the blocks laid end to end in a shuffled order. Each lane owns an equal stretch of that
// line and goes along it a shuffle window at a time, shuffling inside the window.
class LocalPermutation {
 public:
  LocalPermutation(int64_t size, int64_t block, uint64_t key);
  int64_t operator()(int64_t index) const;
  int64_t inverse(int64_t value) const;

 private:
  int64_t lane_start(int64_t lane) const;
  // The order inside the shuffle window that begins `behind` samples into a lane.
  Permutation window_order(int64_t lane, int64_t behind) const;

  int64_t size_, block_, blocks_, window_, rotation_;
  uint64_t key_;
};

// How one source is shuffled.
struct Shuffled {
  int64_t size;
  int64_t block;  // 0 for a shuffle of the whole source
  uint64_t key;

  // Replaces each value of `drawn`, which counts over all passes, with the source's sample there.
  // Each pass has its own order. It is quickest if the values of a pass come together.
  void samples(int64_t* drawn, int64_t count) const;
  // The inverse: the count at which the source gives `sample` in that pass.
  int64_t drawn(int64_t sample, int64_t pass) const;
};

}  // namespace shardfeed
