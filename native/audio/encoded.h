// The bytes of one audio file, which are all that a decoder may read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace shardfeed {

// The audio is damaged, or lacks what was asked of it. The message is a clause: "it is cut short".
struct BadAudio : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// libsndfile cannot read this audio, or would read it wrongly. Python then tries FFmpeg.
struct UnsupportedAudio : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class EncodedAudio {
 public:
  // Gives exactly `size` bytes from `offset`, which stay valid until the next call.
  using Read = std::function<std::string_view(int64_t offset, int64_t size)>;

  explicit EncodedAudio(std::string_view whole) : size_(whole.size()), buffer_(whole) {}

  // For a recording of which only a part may be needed.
  EncodedAudio(int64_t size, Read read) : size_(size), read_(std::move(read)) {}

  int64_t size() const { return size_; }
  // All of the file if that is in memory already, and otherwise nothing.
  std::string_view whole() const { return int64_t(buffer_.size()) == size_ ? buffer_ : ""; }

  // `count` bytes from `offset`, or as many as the file has there. Valid until the next call.
  std::string_view at(int64_t offset, int64_t count) {
    if (offset < 0 || offset >= size_ || count <= 0) return {};
    count = std::min(count, size_ - offset);
    const int64_t end = start_ + static_cast<int64_t>(buffer_.size());
    if (offset < start_ || offset + count > end) {
      const bool sequential = !buffer_.empty() && offset >= start_ && offset <= end + kLeastRead;
      ahead_ = sequential ? std::min(2 * ahead_, kMostRead) : kLeastRead;
      buffer_ = {};  // in case the read throws
      buffer_ = read_(offset, std::min(std::max(count, ahead_), size_ - offset));
      start_ = offset;
    }
    return buffer_.substr(offset - start_, count);
  }

 private:
  static constexpr int64_t kLeastRead = 32 << 10, kMostRead = 1 << 20;

  int64_t size_;
  Read read_;
  std::string_view buffer_;
  int64_t start_ = 0;  // of the buffer
  int64_t ahead_ = kLeastRead;
};

}  // namespace shardfeed
