#include "speech/augment.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/simd.h"

namespace shardfeed {
namespace {

// Draws stretches with the SplitMix64 generator.
class Stretches {
 public:
  explicit Stretches(uint64_t seed) : state_(seed) {}

  // The start and the width of a stretch of `length`.
  std::pair<int64_t, int64_t> draw(int64_t length, int64_t widest) {
    const int64_t width = 1 + next() % std::clamp<int64_t>(widest, 1, length);
    return {next() % (length - width + 1), width};
  }

 private:
  uint64_t next() {
    uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t state_;
};

template <class T>
T mean_of(const T* values, int64_t bands, const PaddedRow& row) {
  double total = 0;
  for (const T* band = values; band < values + bands * row.width; band += row.width) {
    Lanes sum = {}, x;
    int64_t at = 0;
    for (; at + kFloats <= row.kept; at += kFloats) PortableLanes::load(band + at, x), sum += x;
    T last[kFloats] = {};
    std::copy(band + at, band + row.kept, last);
    PortableLanes::load(last, x);
    for (int i = 0; i < kFloats; ++i) total += sum[i] + x[i];
  }
  T mean[kFloats];
  PortableLanes::store(Lanes{} + float(total / (bands * row.kept)), mean);
  return mean[0];
}

template <class T>
void mask(const Masks& masks, Stretches stretches, bool with_mean, int64_t bands,
          const PaddedRow& row) {
  T* const values = reinterpret_cast<T*>(row.values);
  const T fill = with_mean ? mean_of(values, bands, row) : T{0};
  for (int64_t i = 0; i < masks.times; ++i) {
    const auto [first, count] = stretches.draw(row.kept, masks.most_time_share * row.kept);
    for (int64_t b = 0; b < bands; ++b) std::fill_n(values + b * row.width + first, count, fill);
  }
  for (int64_t i = 0; i < masks.bands; ++i) {
    const auto [first, count] = stretches.draw(bands, masks.most_bands);
    for (int64_t b = first; b < first + count; ++b)
      std::fill_n(values + b * row.width, row.kept, fill);
  }
}

}  // namespace

double sum_of_squares(const float* values, int64_t count) {
  double sums[4] = {};  // several, so that each addition need not wait for the last
  int64_t at = 0;
  for (; at + 4 <= count; at += 4)
    for (int i = 0; i < 4; ++i) sums[i] += double(values[at + i]) * values[at + i];
  for (; at < count; ++at) sums[0] += double(values[at]) * values[at];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void add_noise(float* samples, int64_t count, const float* noise, int64_t noise_count,
               double level) {
  if (noise_count == 0) return;
  double noise_energy = sum_of_squares(noise, count % noise_count);
  if (count >= noise_count)
    noise_energy += count / noise_count * sum_of_squares(noise, noise_count);
  const float gain = level * std::sqrt(sum_of_squares(samples, count) / noise_energy);
  if (!std::isfinite(gain)) return;  // the noise is silent here
  for (int64_t first = 0; first < count; first += noise_count) {
    const int64_t size = std::min(noise_count, count - first);
    for (int64_t i = 0; i < size; ++i) samples[first + i] += gain * noise[i];
  }
}

void apply_masks(const Masks& masks, uint64_t seed, bool with_mean, int64_t bands,
                 const PaddedRow& row) {
  if (masks.times == 0 && masks.bands == 0) return;
  if (row.value_size == 2) return mask<Half>(masks, Stretches(seed), with_mean, bands, row);
  mask<float>(masks, Stretches(seed), with_mean, bands, row);
}

}  // namespace shardfeed
