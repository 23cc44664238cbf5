// Normalises one spectrogram into its row of a batch.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

struct Normalization {
  enum Kind { none, per_bin, nemo, whisper, global, wav2vec2, w2v_bert, kLast = w2v_bert };

  Kind kind;
  std::vector<float> mean, deviation;  // of each band, for `global`
};

struct Spectrogram {
  const uint8_t* values;
  int64_t layout;  // see mel_shards.h
  int64_t bands;
  int64_t frames;
};

struct PaddedRow {
  uint8_t* values;     // [bands, width]
  int64_t value_size;  // 2 or 4
  int64_t width;
  int64_t kept;  // frames to write; statistics take in all of them
};

// Every instruction set gives the same bits. Returns false, with the row undefined, if a value is
// NaN, infinite, or too large for the row's type.
bool normalize(const Spectrogram& mel, const Normalization& how, const PaddedRow& row);

}  // namespace shardfeed
