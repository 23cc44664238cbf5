#include "speech/room.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "speech/augment.h"

namespace shardfeed {
namespace {

// Complex numbers as two arrays, so that loops over them vectorise.
struct Signal {
  std::vector<float> re, im;

  void zero(int64_t size) { re.assign(size, 0), im.assign(size, 0); }
};

// Entry half + k is exp(-pi i k / half), for each power of two `half` below `size`.
const Signal& rotations(int64_t size) {
  thread_local Signal table{{0}, {0}};
  for (int64_t half = table.re.size(); half < size; half *= 2) {
    for (int64_t k = 0; k < half; ++k) {
      table.re.push_back(std::cos(-M_PI * k / half));
      table.im.push_back(std::sin(-M_PI * k / half));
    }
  }
  return table;
}

// Joins or splits the two halves of a stretch. The pointers tell the compiler that none overlap.
template <bool kInverse>
inline void butterflies(float* __restrict a_re, float* __restrict a_im, float* __restrict b_re,
                        float* __restrict b_im, const float* w_re, const float* w_im,
                        int64_t half) {
  for (int64_t k = 0; k < half; ++k) {
    if constexpr (kInverse) {
      const float re = b_re[k] * w_re[k] + b_im[k] * w_im[k];
      const float im = b_im[k] * w_re[k] - b_re[k] * w_im[k];
      b_re[k] = a_re[k] - re, b_im[k] = a_im[k] - im;
      a_re[k] += re, a_im[k] += im;
    } else {
      const float re = a_re[k] - b_re[k], im = a_im[k] - b_im[k];
      a_re[k] += b_re[k], a_im[k] += b_im[k];
      b_re[k] = re * w_re[k] - im * w_im[k], b_im[k] = re * w_im[k] + im * w_re[k];
    }
  }
}

// One pass of an FFT. With a constant kHalf, short stretches need no loop of their own.
template <bool kInverse, int64_t kHalf = 0>
void pass(Signal& z, const Signal& w, int64_t half = kHalf) {
  if constexpr (kHalf != 0) half = kHalf;
  float *const re = z.re.data(), *const im = z.im.data();
  for (int64_t at = 0, size = z.re.size(); at < size; at += 2 * half) {
    butterflies<kInverse>(re + at, im + at, re + at + half, im + at + half, &w.re[half],
                          &w.im[half], half);
  }
}

// The frequencies come out in bit-reversed order, which `inverse` takes. Neither scales.
void forward(Signal& z) {
  const Signal& w = rotations(z.re.size());
  for (int64_t half = z.re.size() / 2; half > 4; half /= 2) pass<false>(z, w, half);
  pass<false, 4>(z, w), pass<false, 2>(z, w), pass<false, 1>(z, w);
}

void inverse(Signal& z) {
  const Signal& w = rotations(z.re.size());
  pass<true, 1>(z, w), pass<true, 2>(z, w), pass<true, 4>(z, w);
  for (int64_t half = 8; half < int64_t(z.re.size()); half *= 2) pass<true>(z, w, half);
}

}  // namespace

void add_room(float* samples, int64_t count, const float* response, int64_t response_count) {
  const auto quieter = [](float a, float b) { return std::fabs(a) < std::fabs(b); };
  const int64_t peak = std::max_element(response, response + response_count, quieter) - response;
  if (count == 0 || response_count == 0 || response[peak] == 0) return;
  const int64_t taps = std::min(response_count, peak + count);  // later ones are never heard
  int64_t size = 1024;
  while (size < 2 * taps) size *= 2;

  thread_local Signal room, blocks;
  room.zero(size);
  for (int64_t i = 0; i < taps; ++i) room.re[i] = response[i] / std::fabs(response[peak]) / size;
  forward(room);

  // Overlap and add. The response is real, so the two parts of one transform carry a block each.
  const int64_t step = size - taps + 1;
  thread_local std::vector<float> wet;
  wet.assign(count + step + size, 0);
  for (int64_t first = 0; first < count; first += 2 * step) {
    const int64_t second = std::min(first + step, count), end = std::min(second + step, count);
    blocks.zero(size);
    float *const re = blocks.re.data(), *const im = blocks.im.data();
    std::copy(samples + first, samples + second, re);
    std::copy(samples + second, samples + end, im);
    forward(blocks);
    for (int64_t i = 0; i < size; ++i) {
      const float product = re[i] * room.re[i] - im[i] * room.im[i];
      im[i] = re[i] * room.im[i] + im[i] * room.re[i], re[i] = product;
    }
    inverse(blocks);
    for (int64_t i = 0; i < size; ++i) wet[first + i] += re[i];
    for (int64_t i = 0; i < size; ++i) wet[first + step + i] += im[i];
  }
  const float* const heard = wet.data() + peak;
  const float gain = std::sqrt(sum_of_squares(samples, count) / sum_of_squares(heard, count));
  if (!std::isfinite(gain)) return;  // the samples are silent
  for (int64_t i = 0; i < count; ++i) samples[i] = gain * heard[i];
}

}  // namespace shardfeed
