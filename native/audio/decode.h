// Decodes audio with libsndfile, and resamples it with soxr.
#pragma once

#include <cstdint>
#include <vector>

#include "audio/encoded.h"
#include "audio/libraries.h"

namespace shardfeed {

struct AudioInfo {
  int64_t rate;
  int64_t channels;
  int64_t samples;  // per channel
};

// The part of a recording to decode. Times are in seconds.
struct AudioPart {
  double start;
  double duration;  // negative: to the end
  int64_t channel;  // negative: the mean of all
  double longest;   // more audio than this is BadAudio
};

// These throw BadAudio or UnsupportedAudio, and pass on what reading the bytes throws.

AudioInfo probe_audio(const AudioLibraries& libraries, EncodedAudio& audio);

// Returns the sample rate.
int64_t decode_audio(const AudioLibraries& libraries, EncodedAudio& audio, const AudioPart& part,
                     std::vector<float>& samples);

void resample(const AudioLibraries& libraries, const std::vector<float>& samples, double from_rate,
              double to_rate, std::vector<float>& out);

// These throw BadAudio unless `count` samples are what `part` asked for, and are finite.
void check_length(int64_t count, int64_t rate, const AudioPart& part);
void check_values(const float* samples, int64_t count);

}  // namespace shardfeed
