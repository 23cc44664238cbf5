#include "speech/normalize.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

#include "core/simd.h"
#include "speech/mel_shards.h"

namespace shardfeed {
namespace {

constexpr int64_t kAhead = 4096;  // bytes
constexpr int kToRead = 0, kToWrite = 1;
constexpr float kEpsilon = 1e-5f, kVarianceEpsilon = 1e-7f;
constexpr float kWhisperRange = 8, kWhisperSilence = -10;

// Neither a mapped spectrogram nor a batch is in the caches, and processors stop at a page's end.
template <int kPurpose>
SHARDFEED_INLINED inline void prefetch(const void* at) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(at) + kAhead), kPurpose);
}

float* aligned_floats(int64_t count) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (static_cast<int64_t>(lines.size()) <= count / 16) lines.resize(count / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

// The last eight values. Where there are fewer, the first fills the lanes before it.
template <class Io, class In>
SHARDFEED_INLINED inline void load_last(const In* values, int64_t count, Lanes& x) {
  if (count >= kFloats) return Io::load(values + count - kFloats, x);
  In padded[kFloats];
  for (int64_t i = 0; i < kFloats; ++i)
    padded[i] = values[std::max<int64_t>(0, count - kFloats + i)];
  Io::load(padded, x);
}

// Writes one band of a row: the first frames of `in`, each changed by `map`, and then padding.
template <class Io, class In, class Out, class Map>
SHARDFEED_INLINED inline void write_band(const In* in, Out* out, const PaddedRow& row, Out padding,
                                         Map map) {
  const int64_t kept = row.kept;
  Lanes x;
  const auto put = [&](int64_t at) SHARDFEED_INLINED {
    Io::load(in + at, x);
    map(x);
    Io::store(x, out + at);
  };
  int64_t at = 0;
  for (; at + 4 * kFloats <= kept; at += 4 * kFloats) {
    prefetch<kToWrite>(out + at);
    put(at), put(at + kFloats), put(at + 2 * kFloats), put(at + 3 * kFloats);
  }
  for (; at + kFloats < kept; at += kFloats) put(at);
  load_last<Io>(in, kept, x);
  map(x);
  if (kept >= kFloats) {
    Io::store(x, out + kept - kFloats);
  } else {
    Out padded[kFloats];
    Io::store(x, padded);
    std::copy_n(padded + kFloats - kept, kept, out);
  }
  std::fill(out + kept, out + row.width, padding);
}

SHARDFEED_INLINED inline float total(const Lanes& x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

struct Moments {
  float mean, variance;
};

// Writes a band's differences from `origin` to `out`, which has room for eight more before it, and
// sums them up in one fixed order.
template <class Io, class In>
SHARDFEED_INLINED inline Moments differences(const In* in, int64_t count, float origin,
                                             float* out) {
  Lanes sums[2] = {}, squares[2] = {}, x;
  const auto add = [&](int64_t at, int half) SHARDFEED_INLINED {
    Io::load(in + at, x);
    x -= origin;
    Io::store(x, out + at);
    sums[half] += x;
    squares[half] += x * x;
  };
  int64_t at = 0;
  for (; at + 2 * kFloats <= count; at += 2 * kFloats) {
    prefetch<kToRead>(in + at);
    add(at, 0), add(at + kFloats, 1);
  }
  if (at + kFloats <= count) add(at, 0), at += kFloats;

  load_last<Io>(in, count, x);
  x -= origin;
  Io::store(x, out + count - kFloats);
  const LaneBits unseen = (LaneBits{7, 6, 5, 4, 3, 2, 1, 0} - int32_t(count - at)) >> 31;
  x = Lanes(LaneBits(x) & unseen);
  const float share = 1.0f / count, mean = total(sums[0] + (sums[1] + x)) * share;
  return {mean, total(squares[0] + (squares[1] + x * x)) * share - mean * mean};
}

// What a band is divided by. Each recipe keeps it from 0 in its own way.
SHARDFEED_INLINED inline float divisor(Normalization::Kind kind, float variance, int64_t frames) {
  const bool unbiased = kind == Normalization::nemo || kind == Normalization::w2v_bert;
  variance = std::max(variance, 0.0f) * (unbiased && frames > 1 ? float(frames) / (frames - 1) : 1);
  if (kind == Normalization::per_bin) return std::max(std::sqrt(variance), kEpsilon);
  if (kind == Normalization::nemo) return std::sqrt(variance) + kEpsilon;
  return std::sqrt(variance + kVarianceEpsilon);
}

// One pass finds a band's mean and variance, if it sums differences from a value near the mean.
// That also keeps a constant band exact, and so at 0.
template <class Io, class In, class Out>
SHARDFEED_INLINED inline bool standardize(const In* in, const Spectrogram& mel,
                                          Normalization::Kind kind, Out* out,
                                          const PaddedRow& row) {
  const int64_t frames = mel.frames, stride = (frames / kFloats + 2) * kFloats;
  float* const scratch = aligned_floats(2 * stride) + kFloats;

  // A band is written only after the next is summed, which hides the wait for its square root.
  float shift = 0, scale = 0;
  for (int64_t b = 0; b <= mel.bands; ++b, in += frames) {
    const float last_shift = shift, last_scale = scale;
    if (b < mel.bands) {
      Lanes middle;
      load_last<Io>(in, (frames + 1) / 2, middle);
      float* const centred = scratch + b % 2 * stride;
      Moments found = differences<Io>(in, frames, middle[7], centred);
      if (found.mean * found.mean > 8 * found.variance)  // an outlier: too many digits cancel
        found = differences<Io>(in, frames, middle[7] + found.mean, centred);
      if (!std::isfinite(found.variance)) return false;
      shift = found.mean;
      scale = 1 / divisor(kind, found.variance, frames);
    }
    if (b > 0) {
      write_band<Io>(scratch + (b - 1) % 2 * stride, out + (b - 1) * row.width, row, Out{0},
                     [&](Lanes& x) SHARDFEED_INLINED { x = (x - last_shift) * last_scale; });
    }
  }
  return true;
}

// Keeps each lane's largest magnitude. As integers, these order as their values, with NaN last.
SHARDFEED_INLINED inline void keep_largest(const Lanes& x, LaneBits& most) {
  const LaneBits size = LaneBits(x) & INT32_MAX;
  most = size > most ? size : most;
}

template <class Out>
SHARDFEED_INLINED inline bool fits(const LaneBits& largest) {
  const float limit = std::is_same_v<Out, Half> ? 65504 : std::numeric_limits<float>::max();
  for (int64_t i = 0; i < kFloats; ++i)
    if (!(Lanes(largest)[i] <= limit)) return false;
  return true;
}

template <class Io, class In, class Out>
SHARDFEED_INLINED inline bool standardize_globally(const In* in, const Spectrogram& mel,
                                                   const Normalization& how, Out* out,
                                                   const PaddedRow& row) {
  LaneBits largest = {};
  for (int64_t b = 0; b < mel.bands; ++b, in += mel.frames, out += row.width) {
    const float mean = how.mean[b], deviation = how.deviation[b];
    write_band<Io>(in, out, row, Out{0}, [&](Lanes& x) SHARDFEED_INLINED {
      x = (x - mean) / deviation;
      keep_largest(x, largest);
    });
  }
  return fits<Out>(largest);
}

// For the normalisations that treat all bands alike.
template <class Io, class In, class Out>
SHARDFEED_INLINED inline bool rescale(const In* in, const Spectrogram& mel, bool whisper, Out* out,
                                      const PaddedRow& row) {
  const int64_t count = mel.bands * mel.frames;
  Lanes x, y, highest;
  LaneBits largest = {};
  load_last<Io>(in, count, highest);
  keep_largest(highest, largest);
  for (int64_t at = 0; at < count - kFloats; at += 2 * kFloats) {
    prefetch<kToRead>(in + at);
    Io::load(in + at, x);
    Io::load(in + std::min(at + kFloats, count - kFloats), y);
    LaneBits both = LaneBits(x) & INT32_MAX;
    keep_largest(y, both);
    largest = both > largest ? both : largest;
    x = x > y ? x : y;
    highest = x > highest ? x : highest;
  }
  if (!fits<Out>(largest)) return false;
  float peak = highest[0];
  for (int64_t i = 1; i < kFloats; ++i) peak = std::max(peak, highest[i]);

  const Lanes floor = Lanes{} + (peak - kWhisperRange);
  Out silence[kFloats];
  Io::store(Lanes{} + (std::max(floor[0], kWhisperSilence) + 4) / 4, silence);
  for (int64_t b = 0; b < mel.bands; ++b, in += mel.frames, out += row.width) {
    if (whisper) {
      write_band<Io>(in, out, row, silence[0],
                     [&](Lanes& z) SHARDFEED_INLINED { z = ((z > floor ? z : floor) + 4) / 4; });
    } else {
      write_band<Io>(in, out, row, Out{0}, [](Lanes&) SHARDFEED_INLINED {});
    }
  }
  return true;
}

template <class Io, class In, class Out>
SHARDFEED_INLINED inline bool apply(const In* in, const Spectrogram& mel, const Normalization& how,
                                    Out* out, const PaddedRow& row) {
  if (how.kind == Normalization::none || how.kind == Normalization::whisper)
    return rescale<Io>(in, mel, how.kind == Normalization::whisper, out, row);
  if (how.kind == Normalization::global) return standardize_globally<Io>(in, mel, how, out, row);
  return standardize<Io>(in, mel, how.kind, out, row);
}

// The rarer layouts are first copied to float32, band by band.
template <class Io, class In>
SHARDFEED_INLINED inline const float* rearranged(const Spectrogram& mel) {
  thread_local std::vector<float> copy;
  copy.resize(mel.bands * mel.frames);
  const In* const in = reinterpret_cast<const In*>(mel.values);
  float* const out = copy.data();
  const bool transposed = mel.layout > kFrameMajor;
  const int64_t band_step = transposed ? 1 : mel.frames, frame_step = transposed ? mel.bands : 1;
  for (int64_t first = 0; first < mel.frames; first += kFloats) {
    const int64_t count = std::min(kFloats, mel.frames - first);
    for (int64_t b = 0; b < mel.bands; ++b) {
      std::conditional_t<std::is_same_v<In, Half>, Half, float> picked[kFloats] = {};
      for (int64_t i = 0; i < count; ++i) picked[i] = in[b * band_step + (first + i) * frame_step];
      Lanes x;
      Io::load(picked, x);
      for (int64_t i = 0; i < count; ++i) out[b * mel.frames + first + i] = x[i];
    }
  }
  return out;
}

template <class Io, class Out>
SHARDFEED_INLINED inline bool from_layout(const Spectrogram& mel, const Normalization& how,
                                          const PaddedRow& row) {
  Out* const out = reinterpret_cast<Out*>(row.values);
  if (mel.layout == 2)
    return apply<Io>(reinterpret_cast<const Half*>(mel.values), mel, how, out, row);
  const float* in = reinterpret_cast<const float*>(mel.values);
  if (mel.layout == kFrameMajor + 2) in = rearranged<Io, Half>(mel);
  if (mel.layout == kFrameMajor + 4) in = rearranged<Io, float>(mel);
  if (value_size(mel.layout) == 8) in = rearranged<Io, double>(mel);
  return apply<Io>(in, mel, how, out, row);
}

template <class Io>
SHARDFEED_INLINED inline bool with(const Spectrogram& mel, const Normalization& how,
                                   const PaddedRow& row) {
  return row.value_size == 2 ? from_layout<Io, Half>(mel, how, row)
                             : from_layout<Io, float>(mel, how, row);
}

// One function an instruction set, each with every conversion inlined.
__attribute__((flatten)) bool with_portable(const Spectrogram& mel, const Normalization& how,
                                            const PaddedRow& row) {
  return with<PortableLanes>(mel, how, row);
}

#if defined(__x86_64__)
SHARDFEED_AVX2
__attribute__((flatten)) bool with_avx2(const Spectrogram& mel, const Normalization& how,
                                        const PaddedRow& row) {
  return with<Avx2Lanes>(mel, how, row);
}
#elif defined(__aarch64__)
__attribute__((flatten)) bool with_neon(const Spectrogram& mel, const Normalization& how,
                                        const PaddedRow& row) {
  return with<NeonLanes>(mel, how, row);
}
#endif

}  // namespace

bool normalize(const Spectrogram& mel, const Normalization& how, const PaddedRow& row) {
#if defined(__x86_64__)
  if (active_isa() == Isa::avx2) return with_avx2(mel, how, row);
#elif defined(__aarch64__)
  if (active_isa() == Isa::neon) return with_neon(mel, how, row);
#endif
  return with_portable(mel, how, row);
}

}  // namespace shardfeed
