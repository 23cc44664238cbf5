#include "speech/mel_shards.h"

#include <algorithm>
#include <charconv>

namespace shardfeed {
namespace {

constexpr std::string_view kMelSuffix = ".mel.npy";
constexpr auto kNowhere = std::string_view::npos;

bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

// What follows a key of the header's dictionary, up to one of `enders`.
std::string_view entry(std::string_view dictionary, std::string_view key, const char* enders) {
  size_t at = dictionary.find(key);
  if (at != kNowhere) at = dictionary.find_first_not_of("'\": (", at + key.size());
  if (at == kNowhere) return {};
  return dictionary.substr(at, dictionary.find_first_of(enders, at) - at);
}

std::vector<int64_t> dimensions(std::string_view shape) {
  std::vector<int64_t> sizes;
  for (const char *at = shape.data(), *end = at + shape.size(); at != end; ++at) {
    if (*at == ',' || *at == ' ') continue;
    int32_t size = -1;
    at = std::from_chars(at, end, size).ptr - 1;
    if (size < 0) return {};
    sizes.push_back(size);
  }
  return sizes;
}

MelHeader faulty(std::string fault) { return {0, 0, 0, 0, std::move(fault)}; }

}  // namespace

MelHeader parse_mel_header(std::string_view head, int64_t size) {
  if (head.size() < 12 || !starts_with(head, "\x93NUMPY")) return faulty("is not a .npy file");
  const int64_t start = head[6] == 1 ? 10 : 12;
  int64_t length = 0;
  for (int64_t i = start - 1; i >= 8; --i) length = length << 8 | static_cast<uint8_t>(head[i]);
  if (start + length > static_cast<int64_t>(head.size())) return faulty("has a corrupt header");
  const std::string_view dictionary = head.substr(start, length);

  const std::string_view type = entry(dictionary, "descr", "'\"");
  if (type != "<f2" && type != "<f4" && type != "<f8")
    return faulty("holds '" + std::string(type) + "' values, not little-endian floats");
  const std::string_view shape = entry(dictionary, "shape", ")");
  std::vector<int64_t> sizes = dimensions(shape);
  if (sizes.size() == 3 && sizes[0] == 1) sizes.erase(sizes.begin());  // a batch of one
  if (sizes.size() != 2 || sizes[0] == 0)
    return faulty("has the shape (" + std::string(shape) + "), not (bands, frames)");

  const bool fortran = starts_with(entry(dictionary, "fortran_order", ","), "True");
  const int64_t width = type[2] - '0', stored = size - start - length;
  if (stored % width != 0 || stored / width != sizes[0] * sizes[1])
    return faulty("is cut short or corrupt: " + std::to_string(stored) +
                  " bytes do not fit the shape (" + std::string(shape) + ")");
  return {start + length, sizes[0], sizes[1], width + (fortran ? kFrameMajor : 0), {}};
}

MelTar scan_mel_tar(TarReader& tar, bool with_sides) {
  MelTar found;
  for (TarReader::Member member; tar.next(member);) {
    std::string_view name = member.name;
    while (starts_with(name, "./")) name.remove_prefix(2);
    if (starts_with(name.substr(name.rfind('/') + 1), "._")) continue;  // macOS's attributes

    if (with_sides && is_side_file(member)) {
      found.side_names.push_back(name);
      found.side_contents.push_back(tar.read(member.offset, member.size));
    }
    if (!ends_with(name, kMelSuffix)) continue;
    MelHeader header = faulty("is a link or a sparse file (see tar --hard-dereference)");
    // The usual header lies within bytes that the reader has anyway.
    for (const int64_t head : {int64_t{128}, kLongestMelHeader}) {
      if (member.plain && !header.fault.empty())
        header =
            parse_mel_header(tar.read(member.offset, std::min(head, member.size)), member.size);
    }
    found.keys.push_back(name.substr(0, name.size() - kMelSuffix.size()));
    found.headers.insert(found.headers.end(), {member.offset + header.offset, header.bands,
                                               header.frames, header.layout});
    found.faults.push_back(header.fault);
  }
  return found;
}

}  // namespace shardfeed
