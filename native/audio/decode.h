// Decodes audio with libsndfile or flac.h, and resamples it with soxr.
#pragma once

#include <cstdint>
#include <optional>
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
  int64_t channel;  // see Mixer
  double longest;   // more audio than this is BadAudio
};

// Makes one channel of several. `channel` is the number of one, kAllChannels for the mean of all,
// or else minus the bit mask of those to average.
class Mixer {
 public:
  static constexpr int64_t kAllChannels = -1;

  explicit Mixer(int64_t channel) : channel_(channel) {}

  // Replaces `count` interleaved samples with the mix. Throws BadAudio if a channel is not there.
  void mix(float* values, int64_t count, int64_t channels);

  // The channel to decode instead, if the averaged ones have cancelled each other: the loudest.
  std::optional<int64_t> replacement() const;

 private:
  struct Moments {
    double count = 0, sum = 0, squares = 0;

    void add(double value) { count += 1, sum += value, squares += value * value; }
    double variance() const { return count ? (squares - sum * sum / count) / count : 0; }
  };

  int64_t channel_;
  Moments mixed_;
  std::vector<Moments> each_;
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
