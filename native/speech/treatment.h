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

  // These write at most row.kept values a band, and return how many. They return 0, with the row
  // undefined, if there is no frame or a value is NaN, infinite or too large for the row's type.
  int64_t write_mel(const Spectrogram& mel, uint64_t seed, PaddedRow row) const;
  int64_t write_audio(const float* samples, int64_t count, uint64_t seed, PaddedRow row) const;
};

}  // namespace shardfeed
