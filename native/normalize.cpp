#include "normalize.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

#include "lanes.h"
#include "mel_shards.h"

// The loops must be compiled inside their caller, which names the instruction set.
#define INLINED __attribute__((always_inline))

namespace shardfeed {
namespace {

constexpr float kEpsilon = 1e-5f;
constexpr float kWhisperRange = 8, kWhisperSilence = -10;

// One band's frames, and passes over them. They stay in the first-level cache between passes.
template <class Io, class In>
class Band {
 public:
  INLINED Band(const In* values, int64_t count) : values_(values), count_(count) {
    if (count >= kLanes) {
      Io::load(values + count - kLanes, last_);
    } else {
      In padded[kLanes];
      for (int64_t i = 0; i < kLanes; ++i)
        padded[i] = values[std::max<int64_t>(0, count - kLanes + i)];
      Io::load(padded, last_);
    }
  }

  INLINED float last() const { return last_[kLanes - 1]; }

  // The sum of the frames, each changed by `term`, in one fixed order.
  template <class Term>
  INLINED float sum(Term term) const {
    Lanes a = {}, b = {}, c = {}, d = {}, x;
    const auto add = [&](int64_t at, Lanes& total) INLINED {
      Io::load(values_ + at, x);
      term(x);
      total += x;
    };
    int64_t at = 0;
    for (; at + 4 * kLanes <= count_; at += 4 * kLanes) {
      add(at, a);
      add(at + kLanes, b);
      add(at + 2 * kLanes, c);
      add(at + 3 * kLanes, d);
    }
    for (; at + kLanes <= count_; at += kLanes) add(at, a);
    x = last_;
    term(x);
    const LaneBits unseen = (LaneBits{7, 6, 5, 4, 3, 2, 1, 0} - int32_t(count_ - at)) >> 31;
    x = (a + (b + Lanes(LaneBits(x) & unseen))) + (c + d);
    return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
  }

  // Writes the first `kept` frames, each changed by `map`.
  template <class Out, class Map>
  INLINED void write(Out* out, int64_t kept, Map map) const {
    Lanes x;
    const auto put = [&](int64_t at) INLINED {
      Io::load(values_ + at, x);
      map(x);
      Io::store(x, out + at);
    };
    if (kept >= kLanes) {
#pragma GCC unroll 4
      for (int64_t at = 0; at < kept - kLanes; at += kLanes) put(at);
      put(kept - kLanes);
    } else {
      Out padded[kLanes];
      x = Band(values_, kept).last_;
      map(x);
      Io::store(x, padded);
      std::copy_n(padded + kLanes - kept, kept, out);
    }
  }

 private:
  const In* values_;
  int64_t count_;
  Lanes last_;  // the last eight frames
};

template <class Io, class In, class Out>
INLINED inline bool standardize(const In* in, const Spectrogram& mel, bool nemo, Out* out,
                                const PaddedRow& row) {
  const float count = mel.frames, freedom = std::max<int64_t>(1, mel.frames - nemo);
  for (int64_t b = 0; b < mel.bands; ++b, in += mel.frames, out += row.width) {
    const Band<Io, In> band(in, mel.frames);
    // Summing differences from one frame keeps a constant band exact, and so at 0.
    const float origin = band.last();
    const float shift = band.sum([&](Lanes& x) INLINED { x -= origin; }) / count;
    const float variance = band.sum([&](Lanes& x) INLINED {
      x = x - origin - shift;
      x *= x;
    }) / freedom;
    if (!std::isfinite(variance)) return false;
    const float deviation = std::sqrt(variance);
    const float scale = 1 / (nemo ? deviation + kEpsilon : std::max(deviation, kEpsilon));
    band.write(out, row.kept, [&](Lanes& x) INLINED { x = (x - origin - shift) * scale; });
    std::fill(out + row.kept, out + row.width, Out{0});
  }
  return true;
}

// For the normalisations that treat all bands alike.
template <class Io, class In, class Out>
INLINED inline bool rescale(const In* in, const Spectrogram& mel, bool whisper, Out* out,
                            const PaddedRow& row) {
  // Magnitudes order as their bits do, with infinity and NaN last.
  LaneBits largest = {};
  Lanes highest = Lanes{} + std::numeric_limits<float>::lowest();
  Band<Io, In>(in, mel.bands * mel.frames).sum([&](Lanes& x) INLINED {
    const LaneBits size = LaneBits(x) & INT32_MAX;
    largest = size > largest ? size : largest;
    highest = x > highest ? x : highest;
  });
  const float limit = std::is_same_v<Out, Half> ? 65504 : std::numeric_limits<float>::max();
  float peak = highest[0];
  for (int64_t i = 0; i < kLanes; ++i) {
    if (!(Lanes(largest)[i] <= limit)) return false;
    peak = std::max(peak, highest[i]);
  }

  const Lanes floor = Lanes{} + (peak - kWhisperRange);
  const float padding = whisper ? (std::max(floor[0], kWhisperSilence) + 4) / 4 : 0;
  Out paddings[kLanes];
  Io::store(Lanes{} + padding, paddings);
  for (int64_t b = 0; b < mel.bands; ++b, in += mel.frames, out += row.width) {
    const Band<Io, In> band(in, mel.frames);
    if (whisper) {
      band.write(out, row.kept, [&](Lanes& x) INLINED { x = ((x > floor ? x : floor) + 4) / 4; });
    } else {
      band.write(out, row.kept, [](Lanes&) INLINED {});
    }
    std::fill(out + row.kept, out + row.width, Out{paddings[0]});
  }
  return true;
}

template <class Io, class In, class Out>
INLINED inline bool apply(const In* in, const Spectrogram& mel, Normalization how, Out* out,
                          const PaddedRow& row) {
  if (how == Normalization::per_bin || how == Normalization::nemo)
    return standardize<Io>(in, mel, how == Normalization::nemo, out, row);
  return rescale<Io>(in, mel, how == Normalization::whisper, out, row);
}

// The rarer layouts are first copied to float32, band by band.
template <class Io, class In>
INLINED inline const float* rearranged(const Spectrogram& mel) {
  thread_local std::vector<float> copy;
  copy.resize(mel.bands * mel.frames);
  const In* const in = reinterpret_cast<const In*>(mel.values);
  float* const out = copy.data();
  const bool transposed = mel.layout > kFrameMajor;
  const int64_t band_step = transposed ? 1 : mel.frames, frame_step = transposed ? mel.bands : 1;
  for (int64_t first = 0; first < mel.frames; first += kLanes) {
    const int64_t count = std::min(kLanes, mel.frames - first);
    for (int64_t b = 0; b < mel.bands; ++b) {
      std::conditional_t<std::is_same_v<In, Half>, Half, float> picked[kLanes] = {};
      for (int64_t i = 0; i < count; ++i) picked[i] = in[b * band_step + (first + i) * frame_step];
      Lanes x;
      Io::load(picked, x);
      for (int64_t i = 0; i < count; ++i) out[b * mel.frames + first + i] = x[i];
    }
  }
  return out;
}

template <class Io, class Out>
INLINED inline bool from_layout(const Spectrogram& mel, Normalization how, const PaddedRow& row) {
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
INLINED inline bool with(const Spectrogram& mel, Normalization how, const PaddedRow& row) {
  return row.value_size == 2 ? from_layout<Io, Half>(mel, how, row)
                             : from_layout<Io, float>(mel, how, row);
}

#if defined(__x86_64__)
SHARDFEED_AVX2 __attribute__((flatten)) bool with_avx2(const Spectrogram& mel, Normalization how,
                                                       const PaddedRow& row) {
  return with<Avx2Lanes>(mel, how, row);
}
#endif

}  // namespace

__attribute__((flatten)) bool normalize(const Spectrogram& mel, Normalization how,
                                        const PaddedRow& row) {
#if defined(__x86_64__)
  if (active_isa() == Isa::avx2) return with_avx2(mel, how, row);
#elif defined(__aarch64__)
  if (active_isa() == Isa::neon) return with<NeonLanes>(mel, how, row);
#endif
  return with<PortableLanes>(mel, how, row);
}

}  // namespace shardfeed
