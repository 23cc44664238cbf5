#include "speech/batch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <string>

#include "audio/decode.h"
#include "core/errors.h"
#include "speech/mel_shards.h"
#include "speech/room.h"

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
  const double rest = (*ranges.files)[file].size - start, stated = rows.audio[range].recording_size;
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

void decode_range(const SpeechRows& rows, RangeReader& reader, int64_t range,
                  std::vector<float>& samples) {
  const AudioToDecode& clip = rows.audio[range];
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

// A clip's samples, with its speed, room, noise and gain.
void decode_clip(const SpeechRows& rows, RangeReader& reader, int64_t clip,
                 std::vector<float>& samples) {
  const int64_t first = rows.range_of(clip);
  const auto level = [&](SpeechRows::Range which) {
    return which < rows.stride ? rows.audio[first + which].level : 0;
  };
  thread_local std::vector<float> noise, room;
  decode_range(rows, reader, first, samples);
  if (level(SpeechRows::kNoise)) decode_range(rows, reader, first + SpeechRows::kNoise, noise);
  if (level(SpeechRows::kRoom)) {
    decode_range(rows, reader, first + SpeechRows::kRoom, room);
    add_room(samples.data(), samples.size(), room.data(), room.size());
  }
  if (const double noise_level = level(SpeechRows::kNoise))
    add_noise(samples.data(), samples.size(), noise.data(), noise.size(), noise_level);
  if (const float gain = level(SpeechRows::kPayload); gain != 1)
    for (float& sample : samples) sample *= gain;
}

}  // namespace

void SpeechRows::check() const {
  require(stride > kPayload && stride <= kRoom + 1, "a clip has one to three ranges");
  require(
      !starts.empty() && starts.front() == 0 && starts.back() == clip_count &&
          std::adjacent_find(starts.begin(), starts.end(), std::greater_equal()) == starts.end(),
      "starts must rise from 0 to the number of clips");
  for (int64_t i = 0; i < clip_count; ++i) {
    const SpeechClip& clip = clips[i];
    require(clip.kept > 0 && clip.kept <= INT32_MAX, "a row keeps no frames, or too many");
    if (clip.layout == kLeftToPython) continue;
    require(range_of(i + 1) <= ranges->count, "a clip has no range");
    require(clip.treatment >= 0 && clip.treatment < int64_t(treatments.size()),
            "no such treatment");
    const int64_t size = value_size(clip.layout), bands = treatments[clip.treatment]->bands;
    if (clip.layout == kEncodedAudio) {
      require(libraries && audio, "audio needs libraries and what to decode");
    } else {
      require((size == 2 || size == 4 || size == 8) && clip.layout < 2 * kFrameMajor,
              "no such layout");
      require(clip.kept <= ranges->size[range_of(i)] / size / bands,
              "a row keeps more frames than it has");
    }
  }
  for (int64_t i = 0; audio && i < ranges->count; ++i) {
    const AudioToDecode& one = audio[i];
    require(one.start >= 0 && one.longest >= 0 && one.rate >= 0 && std::abs(one.channel) <= 0x1p53,
            "a clip's numbers are out of range");
  }
}

SpeechClip SpeechRows::row(int64_t i) const {
  SpeechClip whole = clips[starts[i]];
  for (const SpeechClip* clip = clips + starts[i] + 1; clip < clips + starts[i + 1]; ++clip) {
    whole.kept += clip->kept, whole.counted += clip->counted;
    if (clip->layout == kLeftToPython) whole.layout = kLeftToPython;
    require(whole.layout == kLeftToPython ||
                (clip->treatment == whole.treatment &&
                 (clip->layout == kEncodedAudio) == (whole.layout == kEncodedAudio)),
            "the clips of a row differ in kind");
  }
  return whole;
}

SpeechJob::SpeechJob(const SpeechBatch& b) : batch_(b) {
  require(b.begin >= 0 && b.begin < b.end && b.end < int64_t(b.rows->starts.size()),
          "no such rows");
  require(b.bands > 0 && b.bands <= INT32_MAX && b.width > 0 && b.width <= INT32_MAX,
          "the shape is out of range");
  require(b.preface_size <= b.out_size, "the output is too small");
  for (int64_t i = b.begin; i < b.end; ++i) {
    const SpeechClip row = b.rows->row(i);
    require(row.kept <= b.width, "a row keeps more frames than fit");
    require(row.layout == kLeftToPython || b.rows->treatments[row.treatment]->bands == b.bands,
            "a row has other bands than its batch");
    used += row.counted;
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
  const int64_t first = rows.starts[b.begin], end = rows.starts[b.end];
  // Decoders are not given bytes that can change under them, and gain little from saving a copy.
  const auto access = rows.audio ? RangeReader::Access::copied : RangeReader::Access::in_place;
  RangeReader reader(*rows.ranges, rows.range_of(first), rows.range_of(end), access);
  for (int64_t i = b.begin; i < b.end; ++i, out += row_bytes) {
    const SpeechClip row = rows.row(i);
    const PaddedRow padded{out, b.value_size, b.width, row.kept};
    const int64_t length = row.layout == kLeftToPython   ? 0
                           : row.layout == kEncodedAudio ? write_audio(reader, i, padded)
                                                         : write_mels(reader, i, padded);
    if (length == 0) std::fill_n(out, row_bytes, 0);
    lengths_.push_back(length);
    clip_lengths_.resize(rows.starts[i + 1] - first);
  }
  reader.finish();  // a file that has changed is an error, and no bad row
}

int64_t SpeechJob::write_audio(RangeReader& reader, int64_t row, const PaddedRow& out) {
  const SpeechRows& rows = *batch_.rows;
  const int64_t first = rows.starts[row];
  thread_local std::vector<float> samples, next;
  try {
    for (int64_t clip = first; clip < rows.starts[row + 1]; ++clip) {
      std::vector<float>& own = clip == first ? samples : next;
      decode_clip(rows, reader, clip, own);
      clip_lengths_.push_back(own.size());
      if (clip > first) samples.insert(samples.end(), next.begin(), next.end());
    }
  } catch (const BadAudio&) {
    return 0;
  } catch (const UnsupportedAudio&) {
    return 0;
  }
  const SpeechClip& lead = rows.clips[first];
  return rows.treatments[lead.treatment]->write_audio(samples.data(), samples.size(),
                                                      lead.mask_seed, out);
}

int64_t SpeechJob::write_mels(RangeReader& reader, int64_t row, const PaddedRow& out) {
  const SpeechRows& rows = *batch_.rows;
  const int64_t first = rows.starts[row], end = rows.starts[row + 1], bands = batch_.bands;
  const auto frames_of = [&](int64_t clip) {
    return rows.ranges->size[rows.range_of(clip)] / value_size(rows.clips[clip].layout) / bands;
  };
  const auto read = [&](int64_t clip) {
    const int64_t range = rows.range_of(clip), layout = rows.clips[clip].layout;
    const uint8_t* values =
        aligned(reader.read(range), rows.ranges->size[range], value_size(layout));
    clip_lengths_.push_back(frames_of(clip));
    return Spectrogram{values, layout, bands, frames_of(clip)};
  };
  Spectrogram mel{nullptr, sizeof(float), bands, 0};
  thread_local std::vector<uint16_t> halves;
  const auto is_half = [](const SpeechClip& clip) { return clip.layout == sizeof(uint16_t); };
  if (end - first == 1) {
    mel = read(first);
  } else if (std::all_of(rows.clips + first, rows.clips + end, is_half)) {  // joined as they are
    for (int64_t clip = first; clip < end; ++clip) mel.frames += frames_of(clip);
    halves.resize(std::max<size_t>(halves.size(), bands * mel.frames));
    for (int64_t clip = first, at = 0; clip < end; at += frames_of(clip++)) {
      const Spectrogram own = read(clip);
      for (int64_t b = 0; b < bands; ++b)
        std::memcpy(&halves[b * mel.frames + at], own.values + 2 * b * own.frames, 2 * own.frames);
    }
    mel.values = reinterpret_cast<const uint8_t*>(halves.data()), mel.layout = sizeof(uint16_t);
  } else {  // each becomes float32, whatever its layout, and is joined to the others band by band
    thread_local std::vector<float> joined, own;
    for (int64_t clip = first; clip < end; ++clip) mel.frames += frames_of(clip);
    joined.resize(std::max<size_t>(joined.size(), bands * mel.frames));
    for (int64_t clip = first, at = 0; clip < end; at += frames_of(clip++)) {
      const int64_t frames = frames_of(clip);
      own.resize(std::max<size_t>(own.size(), bands * frames));
      const PaddedRow plain{reinterpret_cast<uint8_t*>(own.data()), sizeof(float), frames, frames};
      if (!normalize(read(clip), {Normalization::none, {}, {}}, plain)) return report(row, clip), 0;
      for (int64_t b = 0; b < bands; ++b)
        std::copy_n(&own[b * frames], frames, &joined[b * mel.frames + at]);
    }
    mel.values = reinterpret_cast<const uint8_t*>(joined.data());
  }
  const SpeechClip& lead = rows.clips[first];
  const int64_t length = rows.treatments[lead.treatment]->write_mel(mel, lead.mask_seed, out);
  if (length > 0) return length;
  int64_t culprit = first;
  if (end - first > 1 && mel.layout == sizeof(uint16_t)) {
    const auto is_finite = [](uint16_t bits) { return (bits & 0x7C00) != 0x7C00; };
    const uint16_t* values = halves.data();
    int64_t frame = (std::find_if_not(values, values + bands * mel.frames, is_finite) - values);
    for (frame %= mel.frames; frame >= frames_of(culprit);) frame -= frames_of(culprit++);
  }
  report(row, culprit);
  return 0;
}

void SpeechJob::report(int64_t row, int64_t clip) {
  used -= batch_.rows->row(row).counted;
  std::string_view names = batch_.names;
  for (int64_t i = batch_.begin; i < row; ++i) names.remove_prefix(names.find('\0') + 1);
  bad_rows.emplace_back(row - batch_.begin,
                        batch_.rows->ranges->path(batch_.rows->range_of(clip)) +
                            ": the spectrogram of '" +
                            std::string(names.substr(0, names.find('\0'))) +
                            "' holds NaN, infinity, or a value too large for mel_dtype. Compute "
                            "it again.");
}

void narrow_lines(uint8_t* values, int64_t lines, int64_t from, int64_t to) {
  for (int64_t i = 1; i < lines; ++i) std::memmove(values + i * to, values + i * from, to);
}

}  // namespace shardfeed
