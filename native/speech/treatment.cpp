#include "speech/treatment.h"

#include <algorithm>
#include <vector>

namespace shardfeed {

int64_t Treatment::write_mel(const Spectrogram& mel, uint64_t seed, PaddedRow row) const {
  row.kept = std::min(row.kept, mel.frames);
  if (row.kept == 0 || !normalize(mel, normalization, row)) return 0;
  // After any normalisation, 0 is about the mean.
  apply_masks(masks, seed, normalization.kind == Normalization::none, bands, row);
  return row.kept;
}

int64_t Treatment::write_audio(const float* samples, int64_t count, uint64_t seed,
                               PaddedRow row) const {
  if (features) {
    thread_local std::vector<float> mel;
    const int64_t frames = features->frames(count);
    if (static_cast<int64_t>(mel.size()) < bands * frames) mel.resize(bands * frames);
    (*features)(samples, count, mel.data());
    samples = mel.data(), count = frames;
  }
  return write_mel({reinterpret_cast<const uint8_t*>(samples), sizeof(float), bands, count}, seed,
                   row);
}

}  // namespace shardfeed
