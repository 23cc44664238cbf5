// Fills one batch of spectrograms or waveforms, from stored mels and encoded audio.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "audio/libraries.h"
#include "core/workers.h"
#include "speech/treatment.h"
#include "storage/files.h"

namespace shardfeed {

// A clip's `layout` is that of its stored spectrogram (see mel_shards.h), or one of these.
constexpr int64_t kEncodedAudio = 0;
constexpr int64_t kLeftToPython = -1;

// One utterance. A row of a batch is one or several, end to end: it has the treatment and the seed
// of the first, and the sums of `kept` and `counted`.
struct SpeechClip {
  int64_t layout;
  int64_t kept;     // at most this many frames, or samples of a waveform
  int64_t counted;  // what it adds to the job's `used`, unless it is bad: 0 for a filler row
  int64_t treatment;
  int64_t mask_seed;
};

// The audio in one range. All doubles, so that Python can hand many over as one array.
struct AudioToDecode {
  double start, duration, channel, longest;  // see AudioPart
  double rate;                               // to resample to
  // 0 if the range holds the whole audio file. Otherwise the range is empty, and marks the start of
  // a recording of this many bytes (negative: to the file's end), which is read only as needed.
  double recording_size;
  // For speech, its gain. For noise, its RMS over that of the speech. For noise and rooms, 0 is
  // none.
  double level;
};

// The rows of many batches.
struct SpeechRows {
  // A clip's ranges, in order. It has the first `stride` of them.
  enum Range { kPayload, kNoise, kRoom };

  const Ranges* ranges;
  const SpeechClip* clips;
  int64_t clip_count;
  std::vector<int64_t> starts;  // row i is the clips from starts[i] up to starts[i + 1]
  int64_t stride;
  std::vector<const Treatment*> treatments;
  const AudioLibraries* libraries;  // null if no clip is audio
  const AudioToDecode* audio;       // one a range; likewise

  // Throws std::invalid_argument unless the clips suit their rows, ranges and treatments.
  void check() const;
  int64_t range_of(int64_t clip) const { return stride * clip; }
  // The row as one clip. Its layout is kLeftToPython if that of any clip is.
  SpeechClip row(int64_t i) const;
};

struct SpeechBatch {
  const SpeechRows* rows;
  int64_t begin, end;
  int64_t bands, width;
  int64_t value_size;      // 2 or 4; 0 if only the preface is wanted
  std::string_view names;  // of its rows, separated by NULs, for messages
  // The batch's other arrays, ready made. They are copied to the output's start, and the
  // spectrograms or waveforms follow.
  const uint8_t* preface;
  int64_t preface_size;
  uint8_t* out;
  int64_t out_size;
};

// A row that it cannot make is written as zeros, with a length of 0. For a stored spectrogram that
// is a bad row. Audio is left to Python, which has another decoder, or else finds the cause.
class SpeechJob : public Job {
 public:
  // Throws std::invalid_argument unless the rows fit the output.
  explicit SpeechJob(const SpeechBatch& batch);

  const std::vector<int64_t>& lengths() const { return lengths_; }
  // Each clip's samples after its change of speed, or its stored frames. 0 if it was not read.
  const std::vector<int64_t>& clip_lengths() const { return clip_lengths_; }

 protected:
  void run() override;

 private:
  int64_t write_audio(RangeReader& reader, int64_t row, const PaddedRow& out);
  int64_t write_mels(RangeReader& reader, int64_t row, const PaddedRow& out);
  void report(int64_t row, int64_t clip);

  SpeechBatch batch_;
  std::vector<int64_t> lengths_, clip_lengths_;
};

// Cuts each of `lines` lines of `from` bytes down to `to`, in place, and closes the gaps.
void narrow_lines(uint8_t* values, int64_t lines, int64_t from, int64_t to);

}  // namespace shardfeed
