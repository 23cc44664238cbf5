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

// A row's `layout` is that of its stored spectrogram (see mel_shards.h), or one of these.
constexpr int64_t kEncodedAudio = 0;
constexpr int64_t kLeftToPython = -1;

struct SpeechRow {
  int64_t layout;
  int64_t kept;     // at most this many frames, or samples of a waveform
  int64_t counted;  // what it adds to the job's `used`, unless it is bad: 0 for a filler row
  int64_t treatment;
  int64_t mask_seed;
};

// The audio in one range. All doubles, so that Python can hand many over as one array.
struct ClipToDecode {
  double start, duration, channel, longest;  // see AudioPart
  double rate;                               // to resample to
  // 0 if the range holds the whole audio file. Otherwise the range is empty, and marks the start of
  // a recording of this many bytes (negative: to the file's end), which is read only as needed.
  double recording_size;
  double level;  // of noise, relative to the speech; 0 for no noise
};

// The rows of many batches. Each has a range for its payload, and then one for noise if `noisy`.
struct SpeechRows {
  const Ranges* ranges;
  const SpeechRow* rows;
  int64_t count;
  bool noisy;
  std::vector<const Treatment*> treatments;
  const AudioLibraries* libraries;  // null if no row is audio
  const ClipToDecode* clips;        // one a range; likewise

  // Throws std::invalid_argument unless the rows suit their ranges and treatments.
  void check() const;
  int64_t range_of(int64_t row) const { return noisy ? 2 * row : row; }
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

 protected:
  void run() override;

 private:
  int64_t write_audio(RangeReader& reader, int64_t row, const PaddedRow& out) const;
  void report(int64_t row);

  SpeechBatch batch_;
  std::vector<int64_t> lengths_;
};

// Cuts each of `lines` lines of `from` bytes down to `to`, in place, and closes the gaps.
void narrow_lines(uint8_t* values, int64_t lines, int64_t from, int64_t to);

}  // namespace shardfeed
