#include "storage/files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <mutex>
#include <system_error>

#include "core/errors.h"

namespace shardfeed {
namespace {

// A cold, short range among clustered ones is read with all of the stretch of this size that it
// lies in. Some kernels read ahead no more at once.
[[maybe_unused]] constexpr int64_t kCluster = 128 << 10;

// How far past its own batch a reader announces cold ranges.
constexpr int64_t kRangesAhead = 128, kBytesAhead = 4 << 20;

constexpr size_t kMostHeld = 32;  // descriptors of one reader

[[noreturn]] void fail(const std::string& path, int error) {
  const bool out_of_descriptors = error == EMFILE || error == ENFILE;
  throw DataError("Cannot read " + path + ": " + std::generic_category().message(error) +
                  (out_of_descriptors ? ". Raise the limit with ulimit -n."
                                      : ". Check the file and its permissions."));
}

[[noreturn]] void changed(const std::string& path, const char* how) {
  throw DataError(path + " was " + how +
                  " after it was opened. Restore it, or open the data again.");
}

// The open descriptors of all tables, oldest first. Access is uniform under a shuffle, so
// tracking recency would gain nothing.
struct Cache {
  std::mutex mutex;
  std::deque<std::shared_ptr<Descriptor>*> slots;

  void shrink_to(size_t count) {
    for (; slots.size() > count; slots.pop_front()) slots.front()->reset();
  }
};

Cache& cache() {
  static Cache* const instance = [] {  // never destroyed: threads may outlive static objects
    const auto unlock = [] { cache().mutex.unlock(); };
    pthread_atfork([] { cache().mutex.lock(); }, unlock, unlock);
    return new Cache;
  }();
  return *instance;
}

// Three quarters of the process's limit are left to the rest of the program.
size_t descriptor_budget() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 4, 1, 4096);
}

uint8_t* scratch(int64_t size) {
  thread_local std::vector<uint64_t> words;
  const size_t needed = static_cast<size_t>(size) / 8 + 1;
  if (words.size() < needed) words.resize(needed);
  return reinterpret_cast<uint8_t*>(words.data());
}

}  // namespace

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd(fd) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(fd); }

  void check(const FileTable::Entry& entry) const {
    struct stat status;
    if (fstat(fd, &status) != 0) fail(entry.path, errno);
#if defined(__APPLE__)
    const timespec time = status.st_mtimespec;
#else
    const timespec time = status.st_mtim;
#endif
    if (status.st_size < entry.size) changed(entry.path, "cut short");
    if (status.st_size != entry.size ||
        time.tv_sec * 1'000'000'000 + time.tv_nsec != entry.mtime_ns)
      changed(entry.path, "changed");
    // Some file systems count no links at all, hence the second test.
    if (status.st_nlink == 0 && (stat(entry.path.c_str(), &status) != 0 || status.st_nlink != 0))
      changed(entry.path, "replaced or deleted");
  }

  const int fd;
};

FileTable::FileTable(std::vector<Entry> entries, const FileTable* after)
    : after_(after),
      first_(after ? after->size() : 0),
      entries_(std::move(entries)),
      open_(entries_.size()),
      fits_in_cache_(static_cast<size_t>(size()) <= descriptor_budget()) {
  cache();  // now, because a fork while a worker sets it up would leave the child waiting for good
}

FileTable::~FileTable() {
  std::lock_guard lock(cache().mutex);
  auto& slots = cache().slots;
  const auto mine = [&](auto* slot) {
    return slot >= open_.data() && slot < open_.data() + open_.size();
  };
  slots.erase(std::remove_if(slots.begin(), slots.end(), mine), slots.end());
}

std::shared_ptr<Descriptor> FileTable::open(int64_t file) const {
  if (file < first_) return after_->open(file);
  file -= first_;
  Cache& shared = cache();
  std::unique_lock lock(shared.mutex);
  if (open_[file]) return open_[file];
  lock.unlock();

  const char* path = entries_[file].path.c_str();
  int fd = ::open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0 && errno == EMFILE) {
    lock.lock();
    shared.shrink_to(0);
    lock.unlock();
    fd = ::open(path, O_RDONLY | O_CLOEXEC);
  }
  if (fd < 0) fail(entries_[file].path, errno);
  auto descriptor = std::make_shared<Descriptor>(fd);
#if defined(POSIX_FADV_RANDOM)
  posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);  // read-ahead would fetch what a shuffle skips
#endif

  const size_t budget = descriptor_budget();
  lock.lock();
  if (!open_[file]) {
    shared.shrink_to(budget - 1);
    shared.slots.push_back(&open_[file]);
    open_[file] = descriptor;
  }
  return descriptor;
}

void FileTable::set_mtime(int64_t file, int64_t mtime_ns) {
  require(file >= first_ && file < size(), "there is no such file in the table");
  int64_t& known = entries_[file - first_].mtime_ns;
  if (known != mtime_ns) known = mtime_ns;  // another thread may have set it, and be reading
}

void Ranges::check() const {
  for (int64_t i = 0; i < count; ++i) {
    require(file[i] >= 0 && file[i] < files->size(), "a range names no file of the table");
    require(offset[i] >= 0 && size[i] >= 0 && size[i] <= (*files)[file[i]].size - offset[i],
            "a range lies outside its file");
    require(!is_staged(i) || size[i] <= staged_size - staged_at[i],
            "a range lies outside the staged bytes");
  }
}

static void will_need([[maybe_unused]] const Ranges& ranges, [[maybe_unused]] int64_t i) {
#if defined(POSIX_FADV_WILLNEED)
  if (ranges.is_staged(i) || ranges.size[i] == 0) return;
  const int64_t unit = ranges.clustered && ranges.size[i] < kCluster / 4 ? kCluster : 1;
  const int64_t start = ranges.offset[i] / unit * unit;
  const int64_t stop = (ranges.offset[i] + ranges.size[i] + unit - 1) / unit * unit;
  posix_fadvise(ranges.files->open(ranges.file[i])->fd, start, stop - start, POSIX_FADV_WILLNEED);
#endif
}

RangeReader::RangeReader(const Ranges& ranges, int64_t begin, int64_t end)
    : ranges_(ranges), end_(end), announced_(ranges.count - begin < 2) {
  held_.reserve(kMostHeld);
}

const uint8_t* RangeReader::read(int64_t i) {
  uint8_t* const out = scratch(ranges_.size[i]);
  read_into(i, out);
  return out;
}

void RangeReader::read_into(int64_t i, uint8_t* out) {
  const int64_t size = ranges_.size[i], offset = ranges_.offset[i];
  if (ranges_.is_staged(i)) {
    std::copy_n(ranges_.staged + ranges_.staged_at[i], size, out);
    return;
  }

  const int fd = hold(ranges_.file[i]);
  int64_t done = 0;
#if defined(RWF_NOWAIT)
  if (!announced_) {
    const iovec target{out, static_cast<size_t>(size)};
    done = std::max<int64_t>(0, preadv2(fd, &target, 1, offset, RWF_NOWAIT));
    if (done < size) announce(i);
  }
#endif
  while (done < size) {
    const ssize_t got = pread(fd, out + done, size - done, offset + done);
    if (got == 0) changed(ranges_.path(i), "cut short");
    if (got < 0 && errno != EINTR) fail(ranges_.path(i), errno);
    done += std::max<ssize_t>(got, 0);
  }
}

int RangeReader::hold(int64_t file) {
  for (const auto& [number, descriptor] : held_)
    if (number == file) return descriptor->fd;
  // Holding what the cache has dropped would take descriptors beyond its budget.
  if (held_.size() == kMostHeld || !ranges_.files->fits_in_cache()) finish();
  try {
    return held_.emplace_back(file, ranges_.files->open(file)).second->fd;
  } catch (const DataError&) {
    if (held_.empty()) throw;
    finish();  // the process may be out of descriptors
    return hold(file);
  }
}

void RangeReader::announce(int64_t from) {
  announced_ = true;
  for (int64_t i = from; i < end_; ++i) will_need(ranges_, i);

  int64_t last = end_;
  for (int64_t bytes = 0; last < std::min(end_ + kRangesAhead, ranges_.count); ++last)
    if ((bytes += ranges_.size[last]) > kBytesAhead) break;
  const int64_t told = __atomic_exchange_n(&ranges_.announced, last, __ATOMIC_RELAXED);
  try {
    for (int64_t i = std::max(end_, told); i < last; ++i) will_need(ranges_, i);
  } catch (const DataError&) {  // it belongs to a later batch, which will meet it again
  }
}

void RangeReader::finish() {
  for (const auto& [file, descriptor] : held_) descriptor->check((*ranges_.files)[file]);
  held_.clear();
}

}  // namespace shardfeed
