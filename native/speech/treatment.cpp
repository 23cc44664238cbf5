#include "speech/treatment.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/simd.h"

namespace shardfeed {
namespace {

using shardfeed::transpose;
using EightHalves = Half __attribute__((vector_size(16)));

SHARDFEED_INLINED inline void transpose(EightHalves (&rows)[8]) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    EightHalves zipped[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      pick<0, 8, 1, 9, 2, 10, 3, 11>(rows[i], rows[i + 4], zipped[2 * i]);
      pick<4, 12, 5, 13, 6, 14, 7, 15>(rows[i], rows[i + 4], zipped[2 * i + 1]);
    }
    std::copy_n(zipped, 8, rows);
  }
}

// From [bands, width] to [width, bands], in squares as wide as the vector type V.
template <class V, class T>
void to_frame_major(const T* in, int64_t bands, int64_t width, T* out) {
  constexpr int kSide = sizeof(V) / sizeof(T);
  for (int64_t first = 0; first < width; first += kSide) {
    const int64_t end = std::min(first + kSide, width);
    int64_t band = 0;
    for (; end - first == kSide && band + kSide <= bands; band += kSide) {
      V square[kSide];
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i)
        std::memcpy(&square[i], in + (band + i) * width + first, sizeof(V));
      transpose(square);
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i)
        std::memcpy(out + (first + i) * bands + band, &square[i], sizeof(V));
    }
    for (; band < bands; ++band)
      for (int64_t at = first; at < end; ++at) out[at * bands + band] = in[band * width + at];
  }
}

// Pads a row that was written to `row`, and moves it to `out` as [width, bands] unless it is there.
template <class V, class T>
void finish(const PaddedRow& row, int64_t bands, float padding, uint8_t* out) {
  T* const values = reinterpret_cast<T*>(row.values);
  T converted[kFloats];
  PortableLanes::store(Lanes{} + padding, converted);
  for (T* band = values; padding != 0 && band < values + bands * row.width; band += row.width)
    std::fill(band + row.kept, band + row.width, converted[0]);
  if (out != row.values) to_frame_major<V>(values, bands, row.width, reinterpret_cast<T*>(out));
}

}  // namespace

int64_t Treatment::write(const Spectrogram& mel, int64_t tail, uint64_t seed, PaddedRow row) const {
  uint8_t* const out = row.values;
  if (frame_major) {
    thread_local std::vector<uint8_t> band_major;
    band_major.resize(std::max<size_t>(band_major.size(), bands * row.width * row.value_size));
    row.values = band_major.data();
  }
  PaddedRow written = row;
  written.kept = row.kept < mel.frames - tail ? row.kept : std::min(mel.frames, row.width);
  row.kept = std::min(row.kept, mel.frames - tail);
  if (row.kept == 0 || !normalize(mel, normalization, written)) return 0;
  // After any normalisation, 0 is about the mean.
  apply_masks(masks, seed, normalization.kind == Normalization::none, bands, row);
  const float fill = normalization.kind == Normalization::whisper ? 0 : padding;
  const auto finish_as = row.value_size == 2 ? finish<EightHalves, Half> : finish<FourLanes, float>;
  finish_as(written, bands, fill, out);
  return row.kept;
}

int64_t Treatment::write_mel(const Spectrogram& mel, uint64_t seed, PaddedRow row) const {
  return write(mel, 0, seed, row);
}

int64_t Treatment::write_audio(const float* samples, int64_t count, uint64_t seed,
                               PaddedRow row) const {
  int64_t tail = 0;
  if (features) {
    thread_local std::vector<float> mel;
    const int64_t frames = zero_tail ? features->frames_with_tail(count) : features->frames(count);
    if (static_cast<int64_t>(mel.size()) < bands * frames) mel.resize(bands * frames);
    (*features)(samples, count, frames, mel.data());
    tail = frames - features->frames(count), samples = mel.data(), count = frames;
  }
  const Spectrogram mel{reinterpret_cast<const uint8_t*>(samples), sizeof(float), bands, count};
  return write(mel, tail, seed, row);
}

}  // namespace shardfeed
