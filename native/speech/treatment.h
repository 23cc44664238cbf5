// From one utterance's samples or stored spectrogram to its row of a batch.
#pragma once

#include <cstdint>
#include <optional>

#include "audio/log_mel.h"
#include "speech/augment.h"
#include "speech/normalize.h"

namespace shardfeed {

// What one source's settings ask for. A waveform counts as a spectrogram of one band.
struct Treatment {
  int64_t bands;
  std::optional<LogMel> features;  // for audio; without them, rows are waveforms
  Normalization normalization;
  Masks masks;
  bool frame_major = false;  // whether a row is [width, bands]
  float padding = 0;         // but Whisper's normalisation pads with its own silence
  bool zero_tail = false;    // whether the padding begins with LogMel::frames_with_tail

  // These write at most row.kept values a band, and return how many. They return 0, with the row
  // undefined, if there is no frame or a value is NaN, infinite or too large for the row's type.
  int64_t write_mel(const Spectrogram& mel, uint64_t seed, PaddedRow row) const;
  int64_t write_audio(const float* samples, int64_t count, uint64_t seed, PaddedRow row) const;

 private:
  // The last `tail` frames of `mel` are written like the others, but count as padding.
  int64_t write(const Spectrogram& mel, int64_t tail, uint64_t seed, PaddedRow row) const;
};

}  // namespace shardfeed
