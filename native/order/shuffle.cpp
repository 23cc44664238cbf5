#include "order/shuffle.h"

#include <algorithm>

namespace shardfeed {
namespace {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// A network over very few bits reaches its permutations unevenly, however many its rounds.
constexpr int kLeastBits = 8;
constexpr int kRoundPairs = 6;

constexpr int64_t kWindowBlocks = 4;

enum Use : uint64_t { kBlocks, kWindows, kRotation };

// The finaliser of SplitMix64.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

uint64_t derive(uint64_t key, uint64_t use) { return scramble(key ^ scramble(use + kGolden)); }

Permutation::Permutation(int64_t size, uint64_t key) : size_(size), key_(key) {
  const int bits = std::max(kLeastBits, 64 - __builtin_clzll((size_ - 1) | 1));
  low_bits_ = bits / 2;
  high_bits_ = bits - low_bits_;
}

int64_t Permutation::operator()(int64_t index) const {
  if (size_ == 1) return 0;
  uint64_t value = index;
  do {
    uint64_t high = value >> low_bits_, low = value - (high << low_bits_), round_key = key_;
    for (int pair = 0; pair < kRoundPairs; ++pair) {
      high ^= scramble(low ^ (round_key += kGolden)) >> (64 - high_bits_);
      low ^= scramble(high ^ (round_key += kGolden)) >> (64 - low_bits_);
    }
    value = high << low_bits_ | low;
  } while (value >= size_);
  return static_cast<int64_t>(value);
}

// Picture the blocks laid end to end in a shuffled order. Each lane owns an equal stretch of that
// line and goes along it a window at a time, shuffling inside the window.
int64_t shuffle_locally(int64_t index, int64_t size, int64_t block, uint64_t key) {
  block = std::clamp<int64_t>(size / kLanes, 1, block);  // a small source still has many blocks
  const int64_t lane = index % kLanes, along = index / kLanes;
  const int64_t lane_start = lane * (size / kLanes) + std::min(lane, size % kLanes);
  const int64_t lane_size = size / kLanes + (lane < size % kLanes);

  const int64_t window = kWindowBlocks * block, behind = along - along % window;
  const Permutation inside(std::min(window, lane_size - behind),
                           derive(derive(key, kWindows), lane_start + behind));
  int64_t place = lane_start + behind + inside(along - behind);

  const int64_t blocks = size / block;
  if (place / block < blocks)
    place = Permutation(blocks, derive(key, kBlocks))(place / block) * block + place % block;
  // The rotation gives each pass other blocks, and another short one at the line's end.
  return static_cast<int64_t>((place + derive(key, kRotation) % size) % size);
}

int64_t Shuffled::sample(int64_t drawn) const {
  const uint64_t pass_key = derive(key, drawn / size);
  return block ? shuffle_locally(drawn % size, size, block, pass_key)
               : Permutation(size, pass_key)(drawn % size);
}

}  // namespace shardfeed
