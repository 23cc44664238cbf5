// Reading byte ranges from any number of files, with a bounded number of descriptors.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "storage/local_file.h"
#include "storage/read_ahead.h"

namespace shardfeed {

// What readers have lately seen of a table's files. It decides how the next batch is read.
struct ReadHistory {
  std::atomic<int64_t> cached_reads{0};  // in a row
  std::atomic<int64_t> latency_ns{0};    // a moving average of the wait for one range
  std::atomic<bool> is_slow{false};
};

// Files as they were when the data was opened. They are opened on demand.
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

  int64_t size() const { return size_; }
  const LocalFile& operator[](int64_t file) const {
    return file < first_ ? (*after_)[file] : files_[file - first_];
  }
  // A reference to a file that may outlive the table.
  std::shared_ptr<const LocalFile> share(int64_t file) const;
  // For a file whose time was unknown at first.
  void set_mtime(int64_t file, int64_t mtime_ns);

  // The deepest folder that holds all the files, from which their paths are quicker to look up.
  const LocalFile& folder() const { return folder_; }
  bool can_all_be_open() const { return can_all_be_open_; }
  bool can_all_be_mapped() const { return can_all_be_mapped_; }
  ReadHistory& history() const { return after_ ? after_->history() : history_; }

 private:
  const FileTable* after_;
  int64_t first_, size_;
  std::shared_ptr<LocalFile[]> files_;
  LocalFile folder_;
  bool can_all_be_open_, can_all_be_mapped_;
  mutable ReadHistory history_;
};

// The reads of some ranges that have been started early, by their numbers. One that a reader has
// taken is null.
struct EarlyReads {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<EarlyRead>> started;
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
  // The operating system has been told of the ranges before this one. Updated atomically.
  mutable int64_t announced = 0;
  std::shared_ptr<EarlyReads> early = std::make_shared<EarlyReads>();

  // Throws std::invalid_argument unless every range lies in its file and in the staged bytes.
  void check() const;
  bool is_staged(int64_t i) const { return staged_at && staged_at[i] >= 0; }
  const std::string& path(int64_t i) const { return (*files)[file[i]].path; }
};

// Reads ranges [begin, end) for one batch, in order, in the way that suits where the bytes are:
//
// - Normally with pread. On the first range that is not in the page cache, the operating system is
//   told of the rest and of some that follow, so that one thread keeps many cold reads in flight.
// - After many reads in a row were cached, straight from a mapping, if the caller allows it.
// - While calls take as long as a network makes them, through EarlyReads, far ahead of the batch.
class RangeReader {
 public:
  enum class Access {
    copied,    // the bytes are aligned for any type, and stay as they are
    in_place,  // they may be unaligned and, if the file is being changed, differ between two looks
  };

  RangeReader(const Ranges& ranges, int64_t begin, int64_t end, Access access = Access::copied);

  // The bytes of range i, valid until this thread's next read. Trust them only after finish().
  const uint8_t* read(int64_t i);
  void read_into(int64_t i, uint8_t* out);

  // Where range i lies in memory already, or null. It is only for prefetching, never for reading.
  const uint8_t* address_of(int64_t i) const;

  // Throws a DataError if a file that was read has changed. Some may have been checked before.
  void finish();

 private:
  const uint8_t* read_mapped(int64_t i);
  bool read_early(int64_t i, uint8_t* out);
  void read_now(int64_t i, uint8_t* out);
  const Descriptor& hold(int64_t file);
  void announce(int64_t from);
  void check_held();
  void check_mapped();
  void note_wait(int64_t nanoseconds);

  const Ranges& ranges_;
  const FileTable& files_;
  ReadHistory& history_;
  int64_t end_;
  bool in_place_, announced_, maps_ = false;
  int64_t cached_reads_ = 0;
  // The time by which a mapped batch is done, unless it has to wait for the disk.
  int64_t mapped_deadline_ = 0;
  // The files read and not yet checked. One check, a system call, covers all reads before it.
  std::vector<std::pair<int64_t, std::shared_ptr<Descriptor>>> held_;
  std::vector<int64_t> mapped_;
};

}  // namespace shardfeed
