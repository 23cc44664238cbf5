// Files mapped into memory, in such a way that one that is cut short does not kill the process.
//
// Touching a page beyond a file's end raises SIGBUS. Our handler then marks the mapping as damaged
// and puts zeros in its place, so the reader runs on and reports an error afterwards. Any other
// SIGBUS goes to the handler that was there before.
#pragma once

#include <atomic>
#include <cstdint>

namespace shardfeed {

class Mapping {
 public:
  // Whether so many files of so many bytes could all be mapped.
  static bool has_room_for(int64_t files, int64_t bytes);

  // Whether our handler is the one that SIGBUS goes to. It is installed once; if the program later
  // installs its own, that one stays, and mappings must not be read.
  static bool is_guarded();

  // Null if there is no room, or if the file is not on a local file system.
  static Mapping* create(int fd, int64_t size);
  void destroy();

  const uint8_t* bytes() const { return bytes_.load(std::memory_order_relaxed); }
  bool damaged() const { return damaged_; }

  // For the signal handler: whether `address` lay in a mapping, which now holds zeros.
  static bool replace_with_zeros(const void* address);

 private:
  std::atomic<bool> taken_{false}, damaged_{false};
  std::atomic<uint8_t*> bytes_{nullptr};
  std::atomic<int64_t> size_{0};
};

}  // namespace shardfeed
