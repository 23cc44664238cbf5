#include "speech/tar.h"

#include <algorithm>
#include <charconv>

#include "core/errors.h"

namespace shardfeed {
namespace {

constexpr int64_t kBlock = 512;
constexpr int64_t kWindow = 8192;  // spans the small members and headers between two large ones
constexpr int64_t kLongestExtension = 1 << 20;
constexpr int64_t kLargestSide = 1 << 20;  // larger ones describe no single utterance

std::string_view until_nul(std::string_view field) { return field.substr(0, field.find('\0')); }

// The number that is all of `text`, or -1.
int64_t number(std::string_view text, int base) {
  int64_t value = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, value, base).ptr == end ? value : -1;
}

// Octal digits, or base 256 after a first byte of 0x80. Negative if it is neither.
int64_t numeric_field(std::string_view field) {
  if (field[0] == '\x80') {
    int64_t value = 0;
    for (const uint8_t byte : field.substr(1)) {
      if (value >> 54) return -1;
      value = value << 8 | byte;
    }
    return value;
  }
  field = until_nul(field);
  field.remove_prefix(std::min(field.find_first_not_of(' '), field.size()));
  return field.empty() ? 0 : number(field.substr(0, field.find(' ')), 8);
}

int64_t byte_sum(std::string_view bytes) {
  uint32_t sum = 0;
  for (const uint8_t byte : bytes) sum += byte;
  return sum;
}

std::string name_in(std::string_view header) {
  const std::string name(until_nul(header.substr(0, 100)));
  const bool has_prefix = until_nul(header.substr(257, 6)) == "ustar" && header[345];
  return has_prefix ? std::string(until_nul(header.substr(345, 155))) + '/' + name : name;
}

}  // namespace

TarReader::TarReader(std::string path, int64_t size, Fetch fetch)
    : path_(std::move(path)), size_(size), fetch_(std::move(fetch)) {}

std::string_view TarReader::read(int64_t offset, int64_t size) {
  if (offset < window_at_ || offset + size > window_at_ + static_cast<int64_t>(window_.size())) {
    window_ = fetch_(offset, std::min(std::max(size, kWindow), size_ - offset));
    window_at_ = offset;
    require(static_cast<int64_t>(window_.size()) >= size, "fewer bytes came than were asked for");
  }
  return window_.substr(offset - window_at_, size);
}

bool TarReader::next(Member& member) {
  member.name.clear();
  member.size = -1;
  member.plain = true;
  while (size_ - at_ >= kBlock) {
    const std::string_view header = read(at_, kBlock), checksum = header.substr(148, 8);
    const int64_t sum = byte_sum(header);
    ended_ = sum == 0;
    if (ended_) {
      at_ += kBlock;
      continue;
    }
    if (numeric_field(checksum) != sum - byte_sum(checksum) + 8 * ' ') corrupt();

    const char type = header[156];
    const bool extension = std::string_view("LKxXg").find(type) != std::string_view::npos;
    int64_t size =
        extension || member.size < 0 ? numeric_field(header.substr(124, 12)) : member.size;
    if (type >= '1' && type <= '6') size = 0;  // links, devices and folders have no content
    if (size < 0 || (extension && size > kLongestExtension)) corrupt();
    if (!extension && member.name.empty()) member.name = name_in(header);
    const int64_t offset = at_ + kBlock;
    if (size > size_ - offset) cut_short(extension ? "in a header" : "inside " + member.name);

    if (type == 'L') member.name = until_nul(read(offset, size));
    if (type == 'x' || type == 'X') apply_pax(read(offset, size), member);
    at_ = offset + (size + kBlock - 1) / kBlock * kBlock;
    if (!extension) {
      member.offset = offset;
      member.size = size;
      member.plain &= type == '0' || type == '\0' || type == '7';
      member.folder = type == '5' || (!member.name.empty() && member.name.back() == '/');
      return true;
    }
  }
  if (!ended_) cut_short("without a tar's end mark");
  return false;
}

// Each record is "<length> <key>=<value>\n".
void TarReader::apply_pax(std::string_view records, Member& member) const {
  while (!records.empty() && records[0] != '\0') {
    const size_t space = records.find(' '), equals = records.find('=');
    const int64_t length = number(records.substr(0, space), 10);
    if (length <= 0 || static_cast<size_t>(length) > records.size() || equals < space ||
        equals >= static_cast<size_t>(length) - 1)
      corrupt();
    const std::string_view key = records.substr(space + 1, equals - space - 1);
    const std::string_view value = records.substr(equals + 1, length - equals - 2);
    if (key == "path" || key == "GNU.sparse.name") member.name = value;
    if (key == "size" && (member.size = number(value, 10)) < 0) corrupt();
    if (key.substr(0, 11) == "GNU.sparse.") member.plain = false;
    records.remove_prefix(length);
  }
}

void TarReader::corrupt() const {
  throw BrokenTar(path_ + (at_ ? " is corrupt" : " is not a tar") + ": the header at byte " +
                  std::to_string(at_) + " is not valid. Copy or write it again.");
}

void TarReader::cut_short(const std::string& where) const {
  throw BrokenTar(path_ + " is cut short: it ends at byte " + std::to_string(size_) + ", " + where +
                  ". Copy or write it again.");
}

bool is_side_file(const TarReader::Member& member) {
  const size_t dot = std::min(member.name.rfind('.'), member.name.size());
  const std::string_view suffix = std::string_view(member.name).substr(dot);
  return member.plain && member.size <= kLargestSide &&
         (suffix == ".txt" || suffix == ".lab" || suffix == ".json");
}

TarListing list_tar(TarReader& tar, bool with_sides) {
  TarListing found;
  for (TarReader::Member member; tar.next(member);) {
    if (member.folder) continue;
    found.names.push_back(member.name);
    found.ranges.insert(found.ranges.end(), {member.offset, member.plain ? member.size : -1});
    const bool wanted = with_sides && is_side_file(member);
    found.contents.push_back(wanted ? tar.read(member.offset, member.size) : std::string_view());
  }
  return found;
}

}  // namespace shardfeed
