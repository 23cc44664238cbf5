// One file as it was when the data was opened, and the process's bounded cache of descriptors.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>

#include "storage/mapping.h"

namespace shardfeed {

// An open file, closed with its last owner.
struct Descriptor {
  explicit Descriptor(int fd) : fd(fd) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();
  const int fd;
};

// How many descriptors the cache may hold. Three quarters of the limit are left to the program.
size_t descriptor_budget();

// Any number of threads may use it. A fault in the file is thrown as a DataError.
class LocalFile {
 public:
  LocalFile();
  LocalFile(const LocalFile&) = delete;
  ~LocalFile();

  std::string path;
  int64_t size = 0;
  std::atomic<int64_t> mtime_ns{0};

  std::shared_ptr<Descriptor> open() const;
  void read(const Descriptor& descriptor, int64_t offset, int64_t length, uint8_t* out) const;
  // Throws if the file has changed. One check covers all reads before it.
  void check(const Descriptor& descriptor) const;

  // The file's bytes, mapped on the first call, or null if it cannot be mapped.
  const uint8_t* map() const { return map_state_ == MapState::untried ? try_to_map() : mapped(); }
  const uint8_t* mapped() const { return map_state_ == MapState::mapped ? bytes_ : nullptr; }
  // Among thousands of files, none is in the processor's cache. These ask for what mapped() and,
  // later, check_mapped() will look at.
  void prefetch() const {
    __builtin_prefetch(this);
    __builtin_prefetch(&bytes_);
  }
  void prefetch_for_check() const {
    __builtin_prefetch(path.data() + path.size(), 0, 2);
    __builtin_prefetch(mapping_, 0, 2);
  }
  // As check(), for reads of the mapping.
  void check_mapped(const Descriptor& descriptor) const;
  // The same without opening the file. `folder`, if given, is the first `length` bytes of its path.
  void check_mapped(const Descriptor* folder, size_t length) const;

 private:
  friend struct DescriptorCache;
  enum class MapState { untried, busy, mapped, refused };

  const uint8_t* try_to_map() const;
  void compare(const struct stat& status) const;
  void compare_mapped(const struct stat& status) const;
  [[noreturn]] void changed(const char* how) const;

  // Both are guarded by the cache's mutex.
  mutable std::shared_ptr<Descriptor> descriptor_;
  mutable std::list<const LocalFile*>::iterator place_;

  mutable std::atomic<MapState> map_state_{MapState::untried};
  mutable Mapping* mapping_ = nullptr;  // kept to the end, as other threads may be reading it
  mutable ino_t mapped_inode_ = 0;
  mutable const uint8_t* bytes_ = nullptr;
};

}  // namespace shardfeed
