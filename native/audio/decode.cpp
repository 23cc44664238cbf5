#include "audio/decode.h"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>
#include <memory>
#include <string>

#include "audio/containers.h"
#include "audio/flac.h"

namespace shardfeed {
namespace {

constexpr int kReadMode = 0x10, kSubtypeMask = 0xffff;  // from sndfile.h, as are the subtypes
constexpr int kInt16Subtype = 2;
constexpr int kLastIntegerSubtype = 5, kFirstMpegSubtype = 0x80, kLastMpegSubtype = 0x82;
constexpr unsigned long kHighQuality = 4;  // from soxr.h; the default of soxr.resample in Python
constexpr int64_t kReadAtOnce = 16 << 20;  // bytes, of a file that is wanted whole
constexpr int64_t kUnknown = INT64_MAX;
constexpr int64_t kValuesAtATime = 1 << 16;  // headers lie, so no memory is taken on their word
constexpr int64_t kLowestRate = 1000;        // upsampling from less would take any amount of memory
constexpr int64_t kHighestRate = 1 << 22;    // more is a damaged header, and slow to resample
constexpr int64_t kMpegDelay = 3 * 1152;     // the samples that gapless decoding may drop
constexpr int64_t kMpegWarmUp = 16 * 1152;
constexpr int64_t kMostSamplesPerByte = 100;  // only silence is packed tighter
constexpr float kLoudest = 1e12f;             // the squares of a spectrum must stay finite

std::string seconds(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%.6g s", std::round(value * 100) / 100);
  return text;
}

int64_t to_samples(double time, int64_t rate) { return std::llrint(std::min(time * rate, 0x1p61)); }

// An open libsndfile handle that reads through an EncodedAudio.
class SoundFile {
 public:
  SoundFile(const AudioLibraries& libraries, EncodedAudio& audio)
      : libraries_(libraries), audio_(audio), handle_(nullptr, libraries.sf_close) {
    check_container(audio);
    SndfileCallbacks callbacks{size, seek_bytes, read_bytes, nullptr, tell};
    handle_.reset(libraries.sf_open_virtual(&callbacks, kReadMode, &info_, this));
    check();
    if (info_.frames <= 0) throw UnsupportedAudio("its header gives a length of 0");
    if (info_.rate < kLowestRate || info_.rate > kHighestRate)
      throw BadAudio("its header gives a sample rate of " + std::to_string(info_.rate) + " Hz");
  }

  const SndfileInfo& info() const { return info_; }
  bool is_mpeg() const {  // on its own, or inside a WAV file
    const int subtype = info_.format & kSubtypeMask;
    return subtype >= kFirstMpegSubtype && subtype <= kLastMpegSubtype;
  }

  // An MP3 frame may begin many frames earlier, and libsndfile gives silence if it has not read
  // them.
  bool seek(int64_t sample) {
    const int64_t from = is_mpeg() ? std::max<int64_t>(0, sample - kMpegWarmUp) : sample;
    const bool found = from == 0 || libraries_.sf_seek(handle_.get(), from, SEEK_SET) == from;
    if (failure_) std::rethrow_exception(failure_);
    std::vector<float> dropped;
    Mixer any(0);
    return found && (from == sample || read(sample - from, any, dropped) == sample - from);
  }

  // Appends up to `most` mixed samples, and returns how many.
  int64_t read(int64_t most, Mixer& mixer, std::vector<float>& out) {
    const int64_t channels = info_.channels, before = out.size();
    most = std::min(most, kValuesAtATime / channels);
    out.resize(before + most * channels);
    float* const block = out.data() + before;
    const int64_t count = read_floats(block, most);
    check();
    mixer.mix(block, count, channels);
    out.resize(before + count);
    return count;
  }

 private:
  // libsndfile's own conversion of 16-bit samples gives the same bits, but takes a fifth of the
  // time of decoding FLAC: soundfile's wheels compile it without optimisation.
  int64_t read_floats(float* out, int64_t most) {
    if ((info_.format & kSubtypeMask) != kInt16Subtype)
      return libraries_.sf_readf_float(handle_.get(), out, most);
    thread_local std::vector<int16_t> buffer(kValuesAtATime);
    int16_t* const integers = buffer.data();
    const int64_t count = libraries_.sf_readf_short(handle_.get(), integers, most);
    for (int64_t i = 0, end = count * info_.channels; i < end; ++i) out[i] = integers[i] * 0x1p-15f;
    return count;
  }

  void check() const {
    if (failure_) std::rethrow_exception(failure_);
    // Why an open failed is kept in a global, which other threads overwrite.
    if (!handle_) throw UnsupportedAudio("libsndfile cannot open it");
    if (const int error = libraries_.sf_error(handle_.get())) {
      std::string cause = libraries_.sf_error_number(error);
      if (is_mpeg()) throw UnsupportedAudio(cause);
      if (!cause.empty() && cause.back() == '.') cause.pop_back();
      throw BadAudio("it cannot be decoded (" + cause + ")");
    }
  }

  static SoundFile& of(void* user) { return *static_cast<SoundFile*>(user); }
  static int64_t size(void* user) { return of(user).audio_.size(); }
  static int64_t tell(void* user) { return of(user).at_; }

  static int64_t seek_bytes(int64_t offset, int whence, void* user) {
    const int64_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? tell(user) : size(user);
    if (offset < -base || offset > INT64_MAX - base) return -1;
    return of(user).at_ = base + offset;
  }

  // An exception must not unwind through C, so it is kept until libsndfile has returned.
  static int64_t read_bytes(void* out, int64_t count, void* user) {
    SoundFile& self = of(user);
    if (self.failure_) return 0;
    try {
      const std::string_view bytes = self.audio_.at(self.at_, count);
      std::copy(bytes.begin(), bytes.end(), static_cast<char*>(out));
      self.at_ += bytes.size();
      return bytes.size();
    } catch (const std::exception&) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  const AudioLibraries& libraries_;
  EncodedAudio& audio_;
  int64_t at_ = 0;
  std::exception_ptr failure_;
  SndfileInfo info_{};
  std::unique_ptr<void, int (*)(void*)> handle_;
};

// libsndfile believes an MP3's Xing frame, or else guesses from the first frame's bit rate.
int64_t true_length(const SoundFile& file, EncodedAudio& audio) {
  if (!file.is_mpeg()) return file.info().frames;
  const MpegFrames frames = count_mpeg_frames(audio);
  if (!frames.uniform) throw UnsupportedAudio("its sample rate or channels change");
  if (frames.count == 0) throw UnsupportedAudio("its frames cannot be counted");
  if (frames.stated > 0 && std::abs(frames.stated - frames.count) <= 1)
    return std::min(file.info().frames, frames.samples);
  if (frames.stated > frames.count && frames.last_is_cut) {
    throw BadAudio("it is cut short: " + std::to_string(frames.count) + " of " +
                   std::to_string(frames.stated) + " frames are there");
  }
  return frames.samples;
}

// In the blocks of SoundFile::read, so that the mixer looks at the same samples.
void mix_all(Mixer& mixer, int64_t channels, std::vector<float>& values) {
  const int64_t count = values.size() / channels, block = kValuesAtATime / channels;
  for (int64_t at = 0; at < count; at += block) {
    const int64_t size = std::min(block, count - at);
    mixer.mix(&values[at * channels], size, channels);
    if (channels > 1) std::memmove(&values[at], &values[at * channels], size * sizeof(float));
  }
  values.resize(count);
}

}  // namespace

void Mixer::mix(float* values, int64_t count, int64_t channels) {
  if (channels == 1 && (channel_ == 0 || channel_ == kAllChannels)) return;
  std::vector<int64_t> chosen;
  if (channel_ >= 0) {
    chosen = {channel_};
  } else if (channel_ == kAllChannels) {
    for (int64_t c = 0; c < channels; ++c) chosen.push_back(c);
  } else {
    for (uint64_t c = 0, mask = -uint64_t(channel_); mask; ++c, mask >>= 1)
      if (mask & 1) chosen.push_back(c);
  }
  if (chosen.back() >= channels) {
    throw BadAudio("it has no channel " + std::to_string(chosen.back()) + ", only " +
                   std::to_string(channels) + " numbered from 0");
  }
  constexpr int64_t kStride = 7;  // a sample of the values tells their loudness well enough
  const int64_t size = chosen.size();
  each_.resize(std::max<size_t>(each_.size(), channels));
  for (int64_t i = 0; size > 1 && i < count; i += kStride)
    for (const int64_t c : chosen) each_[c].add(values[i * channels + c]);
  for (int64_t i = 0; i < count; ++i) {
    const float* const sample = values + i * channels;
    float sum = sample[chosen[0]];
    for (int64_t c = 1; c < size; ++c) sum += sample[chosen[c]];
    values[i] = sum / size;
  }
  for (int64_t i = 0; size > 1 && i < count; i += kStride) mixed_.add(double(values[i]) * size);
}

std::optional<int64_t> Mixer::replacement() const {
  double unrelated = 0;  // the variance of the sum of channels that have nothing in common
  int64_t loudest = 0;
  for (size_t c = 0; c < each_.size(); ++c) {
    unrelated += each_[c].variance();
    if (each_[c].variance() > each_[loudest].variance()) loudest = c;
  }
  constexpr double kRounding = 1e-12;  // what is left of the variance of a constant
  if (unrelated > kRounding && mixed_.variance() < unrelated / 4) return loudest;
  return {};
}

AudioInfo probe_audio(const AudioLibraries& libraries, EncodedAudio& audio) {
  SoundFile file(libraries, audio);
  int64_t length = true_length(file, audio);
  // A FLAC that was written to a pipe states no length, and a damaged one may state any.
  if (length / kMostSamplesPerByte > audio.size()) {
    std::vector<float> block;
    Mixer any(0);
    for (length = 0; file.read(kUnknown, any, block); block.clear()) length += block.size();
  }
  return {file.info().rate, file.info().channels, length};
}

int64_t decode_audio(const AudioLibraries& libraries, EncodedAudio& audio, const AudioPart& part,
                     std::vector<float>& samples) {
  SoundFile file(libraries, audio);
  const auto [stated, rate, channels, format, sections, seekable] = file.info();
  const int64_t first = to_samples(part.start, rate);
  int64_t wanted = to_samples(part.longest, rate) + 1;
  if (part.duration >= 0) wanted = std::min(wanted, to_samples(part.duration, rate));

  // Counting an MP3's frames reads all of it, which a segment from its middle can do without.
  const bool inside = part.duration >= 0 && first + wanted + kMpegDelay <= stated;
  const int64_t length = inside ? stated : true_length(file, audio);
  if (length > stated) throw UnsupportedAudio("its header understates its length");
  if (first >= length) {
    throw BadAudio("its offset, " + seconds(part.start) + ", is past its end at " +
                   seconds(double(length) / rate));
  }
  if (first > 0 && !file.seek(first)) throw UnsupportedAudio("libsndfile cannot seek in it");

  wanted = std::min(wanted, length - first);
  Mixer mixer(part.channel);
  if (first == 0 && part.duration < 0 && audio.size() <= kReadAtOnce) audio.at(0, audio.size());
  if (first == 0 && decode_flac(audio.whole(), channels, wanted, samples)) {
    mix_all(mixer, channels, samples);
  } else {
    samples.clear();
  }
  int64_t missing = wanted - samples.size();
  while (missing > 0) {
    const int64_t count = file.read(missing, mixer, samples);
    if (count == 0) break;
    missing -= count;
  }
  if (file.is_mpeg() && missing > kMpegDelay) throw UnsupportedAudio("libsndfile stops early");
  if (!file.is_mpeg() && missing > 0 && length != kUnknown) {
    throw BadAudio("it is cut short: it ends at " + seconds(double(first + samples.size()) / rate) +
                   " of " + seconds(double(length) / rate));
  }
  check_length(samples.size(), rate, part);
  if ((format & kSubtypeMask) > kLastIntegerSubtype) check_values(samples.data(), samples.size());
  if (const auto channel = mixer.replacement())
    decode_audio(libraries, audio, {part.start, part.duration, *channel, part.longest}, samples);
  return rate;
}

void check_length(int64_t count, int64_t rate, const AudioPart& part) {
  const double found = double(count) / rate;
  if (count > to_samples(part.longest, rate)) {
    throw BadAudio("it is longer than its stated duration: it goes on past " +
                   seconds(part.longest));
  }
  // Manifests overstate a whole file by up to a second, and Kaldi lets a segment overshoot by half.
  const double overshoot = (part.start == 0 ? 1 : 0.5) + 1.0 / rate;
  if (part.duration >= 0 && part.duration - found > overshoot) {
    throw BadAudio("its segment ends at " + seconds(part.start + part.duration) + ", past its end" +
                   (count ? " at " + seconds(part.start + found) : ""));
  }
  if (count == 0) throw BadAudio(part.start > 0 ? "its offset is past its end" : "it is empty");
}

void check_values(const float* samples, int64_t count) {
  int32_t most = 0;  // as integers, magnitudes keep their order, with NaN last
  for (int64_t i = 0; i < count; ++i) {
    int32_t bits;
    std::memcpy(&bits, samples + i, sizeof bits);
    most = std::max(most, bits & INT32_MAX);
  }
  float peak;
  std::memcpy(&peak, &most, sizeof peak);
  if (!std::isfinite(peak)) throw BadAudio("it holds samples that are NaN or infinite");
  if (peak > kLoudest) throw BadAudio("its samples lie far outside -1 to 1");
}

void resample(const AudioLibraries& libraries, const std::vector<float>& samples, double from_rate,
              double to_rate, std::vector<float>& out) {
  if (!libraries.soxr_oneshot || !libraries.soxr_quality_spec)
    throw UnsupportedAudio("soxr can be called only from Python");
  out.resize(samples.size() * to_rate / from_rate + 1);
  const SoxrQuality quality = libraries.soxr_quality_spec(kHighQuality, 0);
  size_t done = 0;
  if (const char* error =
          libraries.soxr_oneshot(from_rate, to_rate, 1, samples.data(), samples.size(), nullptr,
                                 out.data(), out.size(), &done, nullptr, &quality, nullptr))
    throw BadAudio(std::string("it cannot be resampled (") + error + ")");
  out.resize(done);
}

}  // namespace shardfeed
