// Reading byte ranges from any number of files, with a bounded number of descriptors.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardfeed {

class Descriptor;

// Files as they were when the data was opened. They are opened on demand, through a cache of
// descriptors that the whole process shares.
class FileTable {
 public:
  struct Entry {
    std::string path;
    int64_t size;
    int64_t mtime_ns;
  };

  // The entries are numbered on from those of `after`, if given, which must outlive this table.
  explicit FileTable(std::vector<Entry> entries, const FileTable* after = nullptr);
  FileTable(const FileTable&) = delete;
  ~FileTable();

  int64_t size() const { return first_ + static_cast<int64_t>(entries_.size()); }
  const Entry& operator[](int64_t file) const {
    return file < first_ ? (*after_)[file] : entries_[file - first_];
  }
  std::shared_ptr<Descriptor> open(int64_t file) const;
  // For a file whose time was unknown at first. No reader may have been given the file yet.
  void set_mtime(int64_t file, int64_t mtime_ns);
  bool fits_in_cache() const { return fits_in_cache_; }

 private:
  const FileTable* after_;
  int64_t first_;
  std::vector<Entry> entries_;
  mutable std::vector<std::shared_ptr<Descriptor>> open_;  // guarded by the cache's mutex
  bool fits_in_cache_;
};

// Byte ranges of a table's files. The arrays belong to the caller.
struct Ranges {
  const FileTable* files = nullptr;
  int64_t count = 0;
  const int64_t* file = nullptr;
  const int64_t* offset = nullptr;
  const int64_t* size = nullptr;
  // Range i is already in memory, at staged + staged_at[i], unless staged_at is null or that
  // entry is negative.
  const uint8_t* staged = nullptr;
  int64_t staged_size = 0;
  const int64_t* staged_at = nullptr;
  // Whether the neighbours of these ranges will be read soon too.
  bool clustered = false;
  // The kernel has been told of the ranges before this one. Readers update it atomically.
  mutable int64_t announced = 0;

  // Throws std::invalid_argument unless every range lies in its file and in the staged bytes.
  void check() const;
  bool is_staged(int64_t i) const { return staged_at && staged_at[i] >= 0; }
  const std::string& path(int64_t i) const { return (*files)[file[i]].path; }
};

// Reads ranges [begin, end) for one batch, in order.
//
// Ranges come through pread, not mmap: a file cut short gives an error instead of SIGBUS, and
// memory stays flat. On the first range that is not in the page cache, the kernel is told of all
// the rest and of some that follow, so that one thread keeps many cold reads in flight.
class RangeReader {
 public:
  RangeReader(const Ranges& ranges, int64_t begin, int64_t end);

  // The bytes of range i, aligned for any type, and valid until this thread's next read.
  const uint8_t* read(int64_t i);
  void read_into(int64_t i, uint8_t* out);

  // Throws a DataError if a file that was read has changed. Some may have been checked before.
  void finish();

 private:
  int hold(int64_t file);
  void announce(int64_t from);

  const Ranges& ranges_;
  int64_t end_;
  bool announced_;
  // The files read and not yet checked. One check, a system call, covers all reads before it.
  std::vector<std::pair<int64_t, std::shared_ptr<Descriptor>>> held_;
};

}  // namespace shardfeed
