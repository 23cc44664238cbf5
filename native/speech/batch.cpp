#include "speech/batch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "audio/decode.h"
#include "core/errors.h"
#include "speech/mel_shards.h"

namespace shardfeed {
namespace {

std::string_view bytes_of(RangeReader& reader, int64_t range, int64_t size) {
  return {reinterpret_cast<const char*>(reader.read(range)), static_cast<size_t>(size)};
}

const uint8_t* aligned(const uint8_t* bytes, int64_t size, int64_t alignment) {
  if (reinterpret_cast<uintptr_t>(bytes) % alignment == 0) return bytes;
  thread_local std::vector<uint8_t> copy;
  copy.assign(bytes, bytes + size);
  return copy.data();
}

// Decodes a segment of a local recording, of which it reads only what the decoder asks for.
int64_t decode_in_place(const SpeechRows& rows, int64_t range, const AudioPart& part,
                        std::vector<float>& samples) {
  const Ranges& ranges = *rows.ranges;
  if (ranges.is_staged(range)) throw UnsupportedAudio("only Python can read the recording");
  const int64_t file = ranges.file[range], start = ranges.offset[range];
  const double rest = (*ranges.files)[file].size - start, stated = rows.clips[range].recording_size;
  int64_t offset = 0, size = 0;
  const Ranges piece{ranges.files, 1, &file, &offset, &size};
  EncodedAudio audio(stated < 0 ? rest : std::min(stated, rest), [&](int64_t from, int64_t count) {
    offset = start + from, size = count;
    thread_local std::string buffer;
    RangeReader reader(piece, 0, 1);
    buffer = bytes_of(reader, 0, size);
    reader.finish();
    return std::string_view(buffer);
  });
  return decode_audio(*rows.libraries, audio, part, samples);
}

void decode_clip(const SpeechRows& rows, RangeReader& reader, int64_t range,
                 std::vector<float>& samples) {
  const ClipToDecode& clip = rows.clips[range];
  const AudioPart part{clip.start, clip.duration, int64_t(clip.channel), clip.longest};
  int64_t rate;
  if (clip.recording_size != 0) {
    rate = decode_in_place(rows, range, part, samples);
  } else {
    const int64_t size = rows.ranges->size[range];
    if (size == 0) throw UnsupportedAudio("it is empty or missing");
    EncodedAudio audio(bytes_of(reader, range, size));
    rate = decode_audio(*rows.libraries, audio, part, samples);
  }
  if (rate == clip.rate) return;
  thread_local std::vector<float> resampled;
  resample(*rows.libraries, samples, rate, clip.rate, resampled);
  samples.swap(resampled);
}

}  // namespace

void SpeechRows::check() const {
  for (int64_t i = 0; i < count; ++i) {
    const SpeechRow& row = rows[i];
    require(row.kept > 0, "a row keeps no frames");
    if (row.layout == kLeftToPython) continue;
    require(range_of(i + 1) <= ranges->count, "a row has no range");
    require(row.treatment >= 0 && row.treatment < int64_t(treatments.size()), "no such treatment");
    const int64_t size = value_size(row.layout), bands = treatments[row.treatment]->bands;
    if (row.layout == kEncodedAudio) {
      require(libraries && clips, "audio needs libraries and clips");
    } else {
      require((size == 2 || size == 4 || size == 8) && row.layout < 2 * kFrameMajor,
              "no such layout");
      require(row.kept <= ranges->size[range_of(i)] / size / bands,
              "a row keeps more frames than it has");
    }
  }
  for (int64_t i = 0; clips && i < ranges->count; ++i) {
    const ClipToDecode& clip = clips[i];
    require(
        clip.start >= 0 && clip.longest >= 0 && clip.rate >= 0 && std::abs(clip.channel) <= 0x1p53,
        "a clip's numbers are out of range");
  }
}

SpeechJob::SpeechJob(const SpeechBatch& b) : batch_(b) {
  require(b.begin >= 0 && b.begin < b.end && b.end <= b.rows->count, "no such rows");
  require(b.bands > 0 && b.bands <= INT32_MAX && b.width > 0 && b.width <= INT32_MAX,
          "the shape is out of range");
  require(b.preface_size <= b.out_size, "the output is too small");
  for (const SpeechRow* row = b.rows->rows + b.begin; row < b.rows->rows + b.end; ++row) {
    require(row->kept <= b.width, "a row keeps more frames than fit");
    require(row->layout == kLeftToPython || b.rows->treatments[row->treatment]->bands == b.bands,
            "a row has other bands than its batch");
    used += row->counted;
  }
  capacity = (b.end - b.begin) * b.width;
  if (b.value_size == 0) return;
  require(b.value_size == 2 || b.value_size == 4, "the output is float16 or float32");
  require(b.width <= (b.out_size - b.preface_size) / b.value_size / b.bands / (b.end - b.begin),
          "the output is too small");
  require((reinterpret_cast<uintptr_t>(b.out) + b.preface_size) % 4 == 0, "unaligned output");
}

void SpeechJob::run() {
  const SpeechBatch& b = batch_;
  const SpeechRows& rows = *b.rows;
  uint8_t* out = std::copy_n(b.preface, b.preface_size, b.out);
  if (b.value_size == 0) return;
  const int64_t row_bytes = b.bands * b.width * b.value_size;
  // Decoders are not given bytes that can change under them, and gain little from saving a copy.
  const auto access = rows.clips ? RangeReader::Access::copied : RangeReader::Access::in_place;
  RangeReader reader(*rows.ranges, rows.range_of(b.begin), rows.range_of(b.end), access);
  for (int64_t i = b.begin; i < b.end; ++i, out += row_bytes) {
    const SpeechRow& row = rows.rows[i];
    const PaddedRow padded{out, b.value_size, b.width, row.kept};
    int64_t length = 0;
    if (row.layout == kEncodedAudio) {
      length = write_audio(reader, i, padded);
    } else if (row.layout != kLeftToPython) {
      const int64_t range = rows.range_of(i);
      const int64_t frames = rows.ranges->size[range] / value_size(row.layout) / b.bands;
      const Spectrogram mel{
          aligned(reader.read(range), rows.ranges->size[range], value_size(row.layout)), row.layout,
          b.bands, frames};
      length = rows.treatments[row.treatment]->write_mel(mel, row.mask_seed, padded);
      if (length == 0) report(i);
    }
    if (length == 0) std::fill_n(out, row_bytes, 0);
    lengths_.push_back(length);
  }
  reader.finish();  // a file that has changed is an error, and no bad row
}

int64_t SpeechJob::write_audio(RangeReader& reader, int64_t i, const PaddedRow& out) const {
  const SpeechRows& rows = *batch_.rows;
  const int64_t range = rows.range_of(i);
  thread_local std::vector<float> samples, noise;
  try {
    decode_clip(rows, reader, range, samples);
    if (const double level = rows.noisy ? rows.clips[range + 1].level : 0) {
      decode_clip(rows, reader, range + 1, noise);
      add_noise(samples.data(), samples.size(), noise.data(), noise.size(), level);
    }
  } catch (const BadAudio&) {
    return 0;
  } catch (const UnsupportedAudio&) {
    return 0;
  }
  const SpeechRow& row = rows.rows[i];
  return rows.treatments[row.treatment]->write_audio(samples.data(), samples.size(), row.mask_seed,
                                                     out);
}

void SpeechJob::report(int64_t row) {
  used -= batch_.rows->rows[row].counted;
  std::string_view names = batch_.names;
  for (int64_t i = batch_.begin; i < row; ++i) names.remove_prefix(names.find('\0') + 1);
  bad_rows.emplace_back(row - batch_.begin,
                        batch_.rows->ranges->path(batch_.rows->range_of(row)) +
                            ": the spectrogram of '" +
                            std::string(names.substr(0, names.find('\0'))) +
                            "' holds NaN, infinity, or a value too large for mel_dtype. Compute "
                            "it again.");
}

void narrow_lines(uint8_t* values, int64_t lines, int64_t from, int64_t to) {
  for (int64_t i = 1; i < lines; ++i) std::memmove(values + i * to, values + i * from, to);
}

}  // namespace shardfeed
