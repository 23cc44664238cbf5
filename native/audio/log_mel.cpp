// Several frames are transformed at once, one in each lane of a vector type V. So the FFT is the
// textbook's scalar one with no shuffles, and no result depends on the vector's width.
#include "audio/log_mel.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "core/errors.h"
#include "core/simd.h"

namespace shardfeed {
namespace {

constexpr int64_t kWindow = LogMel::kWindow, kHop = LogMel::kHop;
constexpr int64_t kWhisperSamples = 30 * 16000;
constexpr int64_t kMostBands = 512;
constexpr float kPreemphasis = 0.97f;

constexpr int fft_size(MelStyle style) { return style == MelStyle::whisper ? 400 : 512; }
constexpr int radix_of(int size) { return size % 4 == 0 ? 4 : size % 5 == 0 ? 5 : 2; }

using Rotation = MelTables::Rotation;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(float);
template <class V>
using Bits = decltype(V{} < V{});  // int32 lanes

template <class V>
struct Complex {
  V re, im;
};

template <class V>
SHARDFEED_INLINED inline void rotate(Complex<V>& z, Rotation by) {
  z = {z.re * by.re - z.im * by.im, z.re * by.im + z.im * by.re};
}

// Replaces x and y with a + b and a - b.
template <class V>
SHARDFEED_INLINED inline void sum_and_difference(const Complex<V>& a, const Complex<V>& b,
                                                 Complex<V>& x, Complex<V>& y) {
  const Complex<V> sum{a.re + b.re, a.im + b.im}, difference{a.re - b.re, a.im - b.im};
  x = sum, y = difference;
}

// Replaces x and y with a - ib and a + ib.
template <class V>
SHARDFEED_INLINED inline void quarter_turns(const Complex<V>& a, const Complex<V>& b, Complex<V>& x,
                                            Complex<V>& y) {
  x = {a.re + b.im, a.im - b.re};
  y = {a.re - b.im, a.im + b.re};
}

// The discrete Fourier transforms of 2, 4 and 5 points.
template <class V>
SHARDFEED_INLINED inline void butterfly(Complex<V> (&z)[2]) {
  sum_and_difference(z[0], z[1], z[0], z[1]);
}

template <class V>
SHARDFEED_INLINED inline void butterfly(Complex<V> (&z)[4]) {
  Complex<V> a, b, c, d;
  sum_and_difference(z[0], z[2], a, b);
  sum_and_difference(z[1], z[3], c, d);
  sum_and_difference(a, c, z[0], z[2]);
  quarter_turns(b, d, z[1], z[3]);
}

template <class V>
SHARDFEED_INLINED inline void butterfly(Complex<V> (&z)[5]) {
  constexpr float cos1 = 0.309016994f, cos2 = -0.809016994f;  // of a fifth and two fifths of a turn
  constexpr float sin1 = 0.951056516f, sin2 = 0.587785252f;
  Complex<V> a, b, c, d;
  sum_and_difference(z[1], z[4], a, b);
  sum_and_difference(z[2], z[3], c, d);
  const Complex<V> o = z[0];
  z[0] = {o.re + (a.re + c.re), o.im + (a.im + c.im)};
  quarter_turns({o.re + (a.re * cos1 + c.re * cos2), o.im + (a.im * cos1 + c.im * cos2)},
                {b.re * sin1 + d.re * sin2, b.im * sin1 + d.im * sin2}, z[1], z[4]);
  quarter_turns({o.re + (a.re * cos2 + c.re * cos1), o.im + (a.im * cos2 + c.im * cos1)},
                {b.re * sin2 - d.re * sin1, b.im * sin2 - d.im * sin1}, z[2], z[3]);
}

// An FFT of kPoints in place, by decimation in frequency. This pass splits each stretch of kSize.
template <int kPoints, int kSize = kPoints, class V>
SHARDFEED_INLINED inline void transform(Complex<V>* values, const Rotation* rotations) {
  constexpr int kRadix = radix_of(kSize), kStride = kSize / kRadix;
  for (int k = 0; k < kStride; ++k) {
    for (int first = k; first < kPoints; first += kSize) {
      Complex<V>* const at = values + first;
      Complex<V> z[kRadix];
#pragma GCC unroll 5
      for (int j = 0; j < kRadix; ++j) z[j] = at[j * kStride];
      butterfly(z);
#pragma GCC unroll 5
      for (int j = 0; j < kRadix; ++j) {
        if (j > 0 && k > 0) rotate(z[j], rotations[j * k * (2 * kPoints / kSize)]);
        at[j * kStride] = z[j];
      }
    }
  }
  if constexpr (kStride > 1) transform<kPoints, kStride>(values, rotations);
}

// Where `transform` leaves a frequency: its digits come out reversed.
int32_t place_of(int frequency, int size) {
  if (size == 1) return 0;
  const int radix = radix_of(size), stride = size / radix;
  return frequency % radix * stride + place_of(frequency / radix, stride);
}

// The FFT took even samples as real parts and odd ones as imaginary. This separates the two.
template <int kPoints, class V>
SHARDFEED_INLINED inline void power_spectrum(const Complex<V>* values, const MelTables& tables,
                                             V* power) {
  for (int k = 0; k <= kPoints / 2; ++k) {
    const Complex<V>&a = values[tables.places[k]], &b = values[tables.places[kPoints - k]];
    Complex<V> even{a.re + b.re, a.im - b.im}, odd{a.im + b.im, b.re - a.re}, low, high;
    rotate(odd, tables.rotations[k]);
    sum_and_difference(even, odd, low, high);
    power[k] = low.re * low.re + low.im * low.im;
    power[kPoints - k] = high.re * high.re + high.im * high.im;
  }
}

// Of positive normal numbers, to within float32's rounding.
template <class V>
SHARDFEED_INLINED inline void natural_log(V& x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Bits<V> shifted = Bits<V>(x) - kRootHalf;
  const V exponent = __builtin_convertvector(shifted >> 23, V);
  const V mantissa = V((shifted & 0x7fffff) + kRootHalf);
  const V s = (mantissa - 1) / (mantissa + 1), q = s * s;  // the series of 2 atanh(s)
  x = exponent * 0.693147181f + s * (2 + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7))));
}

template <MelStyle kStyle, class V>
SHARDFEED_INLINED inline void to_log_scale(V& energy) {
  if constexpr (kStyle == MelStyle::nemo) {
    energy += 0x1p-24f;
  } else {
    const V floor = V{} + (kStyle == MelStyle::whisper ? 1e-10f : FLT_EPSILON);
    const Bits<V> below = (Bits<V>(energy) - Bits<V>(floor)) >> 31;
    energy = V((below & Bits<V>(floor)) | (~below & Bits<V>(energy)));
  }
  natural_log(energy);
  if constexpr (kStyle == MelStyle::whisper) energy *= 0.434294482f;
}

// Puts sample n of each lane's frame in out[n], ready for the FFT.
template <MelStyle kStyle, class V>
SHARDFEED_INLINED inline void load_frames(const float* samples, const float* window, V* out) {
  V sum = {};
  for (int n = 0; n < kWindow; n += kLanes<V>) {
    V block[kLanes<V>];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes<V>; ++i) {
      V loaded;
      std::memcpy(&loaded, samples + i * kHop + n, sizeof loaded);
      block[i] = loaded;
    }
    transpose(block);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes<V>; ++i)
      out[n + i] = kStyle == MelStyle::kaldi ? block[i] : block[i] * window[n + i];
#pragma GCC unroll 2
    for (int i = 0; i < kLanes<V>; i += 4)
      sum += (block[i] + block[i + 1]) + (block[i + 2] + block[i + 3]);
  }
  if constexpr (kStyle == MelStyle::kaldi) {  // it centres and pre-emphasises frame by frame
    const V mean = sum / float(kWindow);
    V last = out[0] - mean;
    for (int n = 0; n < kWindow; ++n) {
      const V centred = out[n] - mean;
      out[n] = (centred - last * kPreemphasis) * window[n];
      last = centred;
    }
  }
  // Where the window lies in a longer FFT changes only the phases.
  std::fill(out + kWindow, out + fft_size(kStyle), V{});
}

template <MelStyle kStyle, class V>
SHARDFEED_INLINED inline void log_mels(const MelTables& tables, const float* padded, int64_t frames,
                                       float* out) {
  constexpr int kPoints = fft_size(kStyle) / 2;
  union alignas(64) {
    V samples[2 * kPoints];
    Complex<V> values[kPoints];
  } buffer;
  alignas(64) V power[kPoints + 1], energies[kMostBands];
  const int64_t bands = tables.filters.size();
  for (int64_t first = 0; first < frames; first += kLanes<V>) {
    load_frames<kStyle>(padded + first * kHop, tables.window.data(), buffer.samples);
    transform<kPoints>(buffer.values, tables.rotations.data());
    power_spectrum<kPoints>(buffer.values, tables, power);

    // Two loops, as the filters' uneven lengths would keep the logarithms from overlapping.
    const float* weight = tables.weights.data();
    float* to = out + first;
    for (int64_t band = 0; band < bands; ++band) {
      const auto [first_bin, count] = tables.filters[band];
      V energy = {};
      for (int i = 0; i < count; ++i) energy += power[first_bin + i] * *weight++;
      energies[band] = energy;
    }
    for (int64_t band = 0; band < bands; ++band) {
      V energy = energies[band];
      to_log_scale<kStyle>(energy);
      if (first + kLanes<V> <= frames) {
        std::memcpy(to, &energy, sizeof energy);
      } else {
        float last[kLanes<V>];
        std::memcpy(last, &energy, sizeof energy);
        std::copy_n(last, frames - first, to);
      }
      to += frames;
    }
  }
}

constexpr int kTwisterWords = 624;

// Values from 0 up to 1, from the low 24 bits of the Mersenne Twister, in whole blocks of its
// words. These loops vectorise; with std::mt19937 the dither took four times as long as the
// spectrogram.
SHARDFEED_INLINED inline void fill_uniform(uint32_t seed, float* out, int64_t count) {
  constexpr int kReach = 397;
  uint32_t words[2 * kTwisterWords] = {seed};
  for (int i = 1; i < kTwisterWords; ++i)
    words[i] = 1812433253u * (words[i - 1] ^ words[i - 1] >> 30) + i;
  for (const float* const end = out + count; out < end; out += kTwisterWords) {
    for (int i = 0; i < kTwisterWords; ++i) {
      const uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7fffffff);
      uint32_t word = words[i + kReach] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
      words[i + kTwisterWords] = word;
      word ^= word >> 11, word ^= word << 7 & 0x9d2c5680, word ^= word << 15 & 0xefc60000;
      out[i] = int32_t((word ^ word >> 18) & 0xffffff) * 0x1p-24f;
    }
    std::copy_n(words + kTwisterWords, kTwisterWords, words);
  }
}

// Box and Muller's transform of eight pairs of uniform values, in place.
template <class V>
SHARDFEED_INLINED inline void to_normal(float* values) {
  for (float* at = values; at < values + 8; at += kLanes<V>) {
    V radius, turn;
    std::memcpy(&radius, at, sizeof radius), std::memcpy(&turn, at + 8, sizeof turn);
    radius = 1 - radius;
    natural_log(radius);
    for (int i = 0; i < kLanes<V>; ++i) radius[i] = std::sqrt(std::fabs(2 * radius[i]));
    // The series converge on half of the angle less pi, which is then doubled.
    const V x = (turn - 0.5f) * float(M_PI), q = x * x;
    V sine = V{} + 1, cosine = sine;
#pragma GCC unroll 6
    for (int n = 12; n > 0; n -= 2) {
      sine = 1 - sine * q * (1.0f / (n * (n + 1)));
      cosine = 1 - cosine * q * (1.0f / (n * (n - 1)));
    }
    sine *= x;
    const V first = radius * (sine * sine - cosine * cosine), second = radius * sine * cosine * -2;
    std::memcpy(at, &first, sizeof first), std::memcpy(at + 8, &second, sizeof second);
  }
}

// The samples plus the noise of Cohere's extractor, which is torch.randn seeded with their number.
// That draws 16 values at a time, and then the last 16 again if some are left over.
template <class V>
SHARDFEED_INLINED inline const float* dithered(const float* samples, int64_t count, float level) {
  thread_local std::vector<float> noisy;
  noisy.resize(count + 16 + kTwisterWords);
  float* const out = noisy.data();
  fill_uniform(count, out, count + 16);
  for (int64_t i = 0; i + 16 <= count; i += 16) to_normal<V>(out + i);
  if (count % 16) std::copy_n(out + count, 16, out + count - 16), to_normal<V>(out + count - 16);
  for (int64_t i = 0; i < count; ++i) out[i] = samples[i] + level * out[i];
  return out;
}

// The samples with the recipe's edges, such that frame f starts at f * kHop. Whole vectors of
// frames can be read.
SHARDFEED_INLINED inline void pad(MelStyle style, const float* samples, int64_t count,
                                  float* padded, int64_t size) {
  const int64_t margin = style == MelStyle::kaldi ? 0 : kWindow / 2;
  float* const own = padded + margin;
  std::fill(padded, own, 0.0f);
  std::fill(own + count, padded + size, 0.0f);
  if (style == MelStyle::nemo) {
    own[0] = samples[0];
    for (int64_t i = 1; i < count; ++i) own[i] = samples[i] - kPreemphasis * samples[i - 1];
  } else {
    std::copy_n(samples, count, own);
  }
  if (style == MelStyle::whisper) {  // it fills a clip up to 30 s with silence, and then reflects
    const int64_t last = std::clamp(kWhisperSamples, count, count + kWindow) - 1;
    for (int64_t i = 1; i <= margin; ++i) own[-i] = own[i], own[last + i] = own[last - i];
  }
}

template <class V>
SHARDFEED_INLINED inline void compute(const MelTables& tables, const float* samples, int64_t count,
                                      int64_t frames, float* out) {
  thread_local std::vector<float> scratch;
  const int64_t size = count + 2 * kWindow + kFloats * kHop;
  if (static_cast<int64_t>(scratch.size()) < size) scratch.resize(size);
  float* const padded = scratch.data();
  if (tables.dither) samples = dithered<V>(samples, count, tables.dither);
  pad(tables.style, samples, count, padded, size);
  if (tables.style == MelStyle::whisper)
    log_mels<MelStyle::whisper, V>(tables, padded, frames, out);
  if (tables.style == MelStyle::nemo) log_mels<MelStyle::nemo, V>(tables, padded, frames, out);
  if (tables.style == MelStyle::kaldi) log_mels<MelStyle::kaldi, V>(tables, padded, frames, out);
}

#if defined(__x86_64__)
SHARDFEED_AVX2 void compute_avx2(const MelTables& tables, const float* samples, int64_t count,
                                 int64_t frames, float* out) {
  compute<Lanes>(tables, samples, count, frames, out);
}
#endif

}  // namespace

LogMel::LogMel(MelStyle style, std::vector<float> window, const float* filters, int64_t bands,
               int64_t bins, float dither)
    : tables_{style, dither, std::move(window), {}, {}, {}, {}} {
  const int size = fft_size(style), points = size / 2;
  require(tables_.window.size() == kWindow, "the window has 400 samples");
  require(bands > 0 && bands <= kMostBands, "there are too many bands, or none");
  require(bins == points + 1, "the filters do not suit the FFT");
  for (float& value : tables_.window) value /= 2;  // power_spectrum() leaves out its halves
  for (int k = 0; k < size; ++k) {
    const double angle = -2 * M_PI * k / size;
    tables_.rotations.push_back({float(std::cos(angle)), float(std::sin(angle))});
  }
  for (int k = 0; k <= points; ++k) tables_.places.push_back(place_of(k % points, points));
  for (const float* row = filters; row < filters + bands * bins; row += bins) {
    int32_t first = 0, end = bins;
    while (first < end && row[first] == 0) ++first;
    while (end > first && row[end - 1] == 0) --end;
    tables_.filters.push_back({first, end - first});
    tables_.weights.insert(tables_.weights.end(), row + first, row + end);
  }
}

int64_t LogMel::frames(int64_t samples) const {
  if (tables_.style != MelStyle::kaldi) return samples / kHop;
  return samples < kWindow ? 0 : 1 + (samples - kWindow) / kHop;
}

int64_t LogMel::frames_with_tail(int64_t samples) const {
  const int64_t own = frames(samples);
  if (tables_.style != MelStyle::whisper || own == 0) return own;
  return std::max(own, std::min(samples + kWindow / 2 + kHop - 1, kWhisperSamples) / kHop);
}

void LogMel::operator()(const float* samples, int64_t count, int64_t frames, float* out) const {
  if (frames == 0) return;
#if defined(__x86_64__)
  if (active_isa() == Isa::avx2) return compute_avx2(tables_, samples, count, frames, out);
#endif
  compute<FourLanes>(tables_, samples, count, frames, out);  // SSE2 or NEON
}

}  // namespace shardfeed
