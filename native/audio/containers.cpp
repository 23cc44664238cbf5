#include "audio/containers.h"

#include <charconv>
#include <optional>
#include <string>

namespace shardfeed {
namespace {

using Bytes = std::string_view;

// Writers that cannot seek leave a number near 2^31 or 2^32 where the size belongs.
constexpr uint64_t kUnknownSize = (uint64_t{1} << 31) - (1 << 24);
constexpr int64_t kMiscounted = 64;  // bytes: some writers count a header into the data's size
constexpr int kMostChunks = 1024;
constexpr int64_t kLongestOggPage = 27 + 255 + 255 * 255;

uint64_t number(Bytes bytes, bool big_endian) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i)
    value = value << 8 | static_cast<uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  return value;
}

// The data that a header promises.
struct Payload {
  int64_t offset;
  uint64_t size;
};

// A family of formats made of named chunks.
struct Chunked {
  Bytes magic, data_name;
  int64_t first, name_bytes, size_bytes, alignment;
  bool big_endian;
  bool size_includes_header = false;
};

constexpr Chunked kChunked[] = {
    {"RIFF", "data", 12, 4, 4, 2, false}, {"RIFX", "data", 12, 4, 4, 2, true},
    {"RF64", "data", 12, 4, 4, 2, false}, {"FORM", "SSND", 12, 4, 4, 2, true},
    {"caff", "data", 8, 4, 8, 1, true},   {"riff", "data", 40, 16, 8, 8, false, true},
};

std::optional<Payload> chunk_payload(EncodedAudio& audio, const Chunked& format) {
  const int64_t header_size = format.name_bytes + format.size_bytes;
  int64_t at = format.first;
  for (int chunk = 0; chunk < kMostChunks; ++chunk) {
    const Bytes header = audio.at(at, header_size);
    if (static_cast<int64_t>(header.size()) < header_size) break;
    uint64_t size = number(header.substr(format.name_bytes), format.big_endian);
    if (format.size_includes_header) size -= header_size;
    at += header_size;
    if (header.substr(0, 4) == format.data_name) {
      if (format.magic == "RF64") return Payload{at, number(audio.at(28, 8), false)};  // in ds64
      if (size >= (format.size_bytes == 4 ? kUnknownSize : uint64_t{1} << 62)) break;
      return Payload{at, size};
    }
    if (size > static_cast<uint64_t>(audio.size())) break;
    at += (size + format.alignment - 1) / format.alignment * format.alignment;
  }
  return {};
}

std::optional<Payload> au_payload(EncodedAudio& audio, bool big_endian) {
  const int64_t offset = number(audio.at(4, 4), big_endian);
  const uint64_t size = number(audio.at(8, 4), big_endian);
  if (size >= kUnknownSize) return {};
  return Payload{offset, size};
}

std::optional<Payload> sphere_payload(EncodedAudio& audio) {
  const Bytes header = audio.at(0, 1024);
  const auto number_after = [&](Bytes key, uint32_t otherwise) -> uint64_t {
    size_t at = header.find(key);
    if (at == Bytes::npos) return otherwise;
    at = std::min(header.find_first_not_of(' ', at + key.size()), header.size());
    std::from_chars(header.data() + at, header.data() + header.size(), otherwise);
    return otherwise;
  };
  if (header.find("embedded-") != Bytes::npos) return {};  // compressed, as with shorten
  return Payload{static_cast<int64_t>(number_after("NIST_1A\n", 1024)),
                 number_after("sample_count -i", 0) * number_after("channel_count -i", 1) *
                     number_after("sample_n_bytes -i", 1)};
}

void check_ogg(EncodedAudio& audio) {
  const std::string first_serial(audio.at(14, 4));
  const Bytes tail = audio.at(std::max<int64_t>(0, audio.size() - kLongestOggPage), audio.size());
  const size_t found = tail.rfind(Bytes("OggS\0", 5));
  if (found == Bytes::npos) return;
  const Bytes page = tail.substr(found);
  size_t size = 27;
  if (page.size() >= size) {
    const size_t segments = static_cast<uint8_t>(page[26]);
    for (const uint8_t length : page.substr(size, segments)) size += length;
    size += segments;
  }
  // A recorded stream may end with no mark, but then it ends with a page.
  if (size > page.size() || (size < page.size() && !(page[5] & 4)))
    throw BadAudio("it is cut short: it ends inside an Ogg page");
  if (page.substr(14, 4) != first_serial) throw UnsupportedAudio("it holds several Ogg streams");
}

struct MpegHeader {
  int64_t size, samples;
  int64_t side_info;  // the bytes between the header and a Xing tag
  int64_t format;     // equal for equal sample rates and numbers of channels
};

std::optional<MpegHeader> mpeg_header(Bytes bytes) {
  static constexpr int16_t kKilobits[][15] = {
      {0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448},  // MPEG 1, layer I
      {0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384},
      {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320},
      {0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256},  // MPEG 2, layer I
      {0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160},
  };
  static constexpr int64_t kRates[] = {44100, 48000, 32000};
  const uint64_t bits = number(bytes, true);
  const int version = bits >> 19 & 3, layer = 4 - (bits >> 17 & 3);
  const int bit_rate = bits >> 12 & 15, rate_index = bits >> 10 & 3;
  if (bits >> 21 != 0x7ff || version == 1 || layer == 4) return {};
  if (bit_rate == 0 || bit_rate == 15 || rate_index == 3) return {};

  const bool mpeg1 = version == 3, mono = (bits >> 6 & 3) == 3;
  const int64_t rate = kRates[rate_index] >> (mpeg1 ? 0 : version == 2 ? 1 : 2);
  const int64_t samples = layer == 1 ? 384 : layer == 2 || mpeg1 ? 1152 : 576;
  const int64_t kilobits = kKilobits[mpeg1 ? layer - 1 : layer == 1 ? 3 : 4][bit_rate];
  const int64_t slot = layer == 1 ? 4 : 1;
  const int64_t slots = samples / 8 / slot * kilobits * 1000 / rate + (bits >> 9 & 1);
  return MpegHeader{slots * slot, samples, mpeg1 ? (mono ? 17 : 32) : (mono ? 9 : 17),
                    2 * rate + mono};
}

// The size of an ID3 tag that starts here, or 0. Joined files have them in the middle.
int64_t tag_size(Bytes bytes) {
  if (bytes.substr(0, 3) == "TAG") return 128;
  if (bytes.size() < 10 || bytes.substr(0, 3) != "ID3") return 0;
  int64_t size = 0;
  for (const char byte : bytes.substr(6, 4)) size = size << 7 | (byte & 0x7f);
  return 10 + size;
}

}  // namespace

void check_container(EncodedAudio& audio) {
  const std::string magic(audio.at(0, 4));
  if (magic == "OggS") return check_ogg(audio);
  std::optional<Payload> payload;
  if (magic == "NIST") payload = sphere_payload(audio);
  if (magic == ".snd" || magic == "dns.") payload = au_payload(audio, magic == ".snd");
  for (const Chunked& format : kChunked)
    if (magic == format.magic) payload = chunk_payload(audio, format);
  if (!payload) return;
  const uint64_t present = std::max<int64_t>(0, audio.size() - payload->offset);
  if (present + kMiscounted < payload->size) {
    throw BadAudio("it is cut short: " + std::to_string(present) + " of " +
                   std::to_string(payload->size) + " bytes are there");
  }
}

MpegFrames count_mpeg_frames(EncodedAudio& audio) {
  MpegFrames found;
  int64_t format = 0;
  bool in_step = false;  // whether a frame ended just here
  for (int64_t at = 0; at + 4 <= audio.size();) {
    const std::optional<MpegHeader> frame = mpeg_header(audio.at(at, 4));
    // In junk or a picture, what looks like a header counts only if another follows it.
    const auto confirmed = [&] {
      const auto next = mpeg_header(audio.at(at + frame->size, 4));
      return next && next->format == frame->format;
    };
    if (!frame || !((in_step && frame->format == format) || confirmed())) {
      at += std::max<int64_t>(1, in_step || !format ? tag_size(audio.at(at, 10)) : 0);
      in_step = false;
      continue;
    }
    if (at + frame->size > audio.size()) {
      found.last_is_cut = true;
      break;
    }
    const Bytes tag = format ? Bytes() : audio.at(at + 4 + frame->side_info, 12);
    if (tag.size() == 12 && (tag.substr(0, 4) == "Xing" || tag.substr(0, 4) == "Info")) {
      if (tag[7] & 1) found.stated = number(tag.substr(8), true);
    } else {
      ++found.count;
      found.samples += frame->samples;
    }
    found.uniform &= !format || format == frame->format;
    format = frame->format, in_step = true;
    at += frame->size;
  }
  return found;
}

}  // namespace shardfeed
