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

template <int kWidth>
void Permutation::encrypt(uint64_t* values) const {
  uint64_t high[kWidth], low[kWidth], round_key = key_;
  for (int i = 0; i < kWidth; ++i) {
    high[i] = values[i] >> low_bits_;
    low[i] = values[i] - (high[i] << low_bits_);
  }
  for (int pair = 0; pair < kRoundPairs; ++pair) {
    round_key += kGolden;
    for (int i = 0; i < kWidth; ++i) high[i] ^= scramble(low[i] ^ round_key) >> (64 - high_bits_);
    round_key += kGolden;
    for (int i = 0; i < kWidth; ++i) low[i] ^= scramble(high[i] ^ round_key) >> (64 - low_bits_);
  }
  for (int i = 0; i < kWidth; ++i) values[i] = high[i] << low_bits_ | low[i];
}

int64_t Permutation::operator()(int64_t index) const {
  if (size_ == 1) return 0;
  uint64_t value = index;
  do encrypt<1>(&value);
  while (value >= size_);
  return static_cast<int64_t>(value);
}

void Permutation::apply(int64_t* values, int64_t count) const {
  constexpr int kWidth = 4;
  uint64_t walking[kWidth];
  int64_t places[kWidth], next = 0;
  int busy = 0;
  while (size_ > 1 && count - next >= kWidth - busy) {
    for (; busy < kWidth; ++busy, ++next) walking[busy] = values[next], places[busy] = next;
    encrypt<kWidth>(walking);
    busy = 0;
    for (int i = 0; i < kWidth; ++i) {  // those that are not yet below the size walk on
      values[places[i]] = static_cast<int64_t>(walking[i]);
      walking[busy] = walking[i], places[busy] = places[i];
      busy += walking[i] >= size_;
    }
  }
  for (int i = 0; i < busy; ++i) values[places[i]] = (*this)(values[places[i]]);
  for (; next < count; ++next) values[next] = (*this)(values[next]);
}

int64_t Permutation::inverse(int64_t index) const {
  if (size_ == 1) return 0;
  uint64_t value = index;
  do {
    uint64_t high = value >> low_bits_, low = value - (high << low_bits_);
    uint64_t round_key = key_ + (2 * kRoundPairs + 1) * kGolden;
    for (int pair = 0; pair < kRoundPairs; ++pair) {
      low ^= scramble(high ^ (round_key -= kGolden)) >> (64 - low_bits_);
      high ^= scramble(low ^ (round_key -= kGolden)) >> (64 - high_bits_);
    }
    value = high << low_bits_ | low;
  } while (value >= size_);
  return static_cast<int64_t>(value);
}

LocalPermutation::LocalPermutation(int64_t size, int64_t block, uint64_t key)
    : size_(size),
      block_(std::clamp<int64_t>(size / kShuffleLanes, 1, block)),  // many, even in a small source
      blocks_(size / block_),
      window_(kWindowBlocks * block_),
      // It gives each pass other blocks, and another short one at the line's end.
      rotation_(static_cast<int64_t>(derive(key, kRotation) % size)),
      key_(key) {}

int64_t LocalPermutation::lane_start(int64_t lane) const {
  return lane * (size_ / kShuffleLanes) + std::min(lane, size_ % kShuffleLanes);
}

Permutation LocalPermutation::window_order(int64_t lane, int64_t behind) const {
  const int64_t start = lane_start(lane) + behind;
  return {std::min(window_, lane_start(lane + 1) - start), derive(derive(key_, kWindows), start)};
}

int64_t LocalPermutation::operator()(int64_t index) const {
  const int64_t lane = index % kShuffleLanes, along = index / kShuffleLanes;
  const int64_t behind = along - along % window_;
  int64_t place = lane_start(lane) + behind + window_order(lane, behind)(along - behind);
  if (place / block_ < blocks_)
    place = Permutation(blocks_, derive(key_, kBlocks))(place / block_) * block_ + place % block_;
  return (place + rotation_) % size_;
}

int64_t LocalPermutation::inverse(int64_t value) const {
  int64_t place = (value - rotation_ + size_) % size_;
  if (place / block_ < blocks_) {
    const Permutation blocks(blocks_, derive(key_, kBlocks));
    place = blocks.inverse(place / block_) * block_ + place % block_;
  }
  int64_t lane = 0;
  while (lane_start(lane + 1) <= place) ++lane;
  const int64_t shuffled = place - lane_start(lane), behind = shuffled - shuffled % window_;
  return (behind + window_order(lane, behind).inverse(shuffled - behind)) * kShuffleLanes + lane;
}

void Shuffled::samples(int64_t* drawn, int64_t count) const {
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const int64_t pass = drawn[first] / size, start = pass * size;
    while (end < count && drawn[end] >= start && drawn[end] - start < size) drawn[end++] -= start;
    if (block) {
      const LocalPermutation order(size, block, derive(key, pass));
      std::transform(drawn + first, drawn + end, drawn + first, order);
    } else {
      Permutation(size, derive(key, pass)).apply(drawn + first, end - first);
    }
  }
}

int64_t Shuffled::drawn(int64_t sample, int64_t pass) const {
  const uint64_t pass_key = derive(key, pass);
  return pass * size + (block ? LocalPermutation(size, block, pass_key).inverse(sample)
                              : Permutation(size, pass_key).inverse(sample));
}

}  // namespace shardfeed
