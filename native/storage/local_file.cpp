#include "storage/local_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/errors.h"

namespace shardfeed {

// The open files of all tables, oldest first. Access is uniform under a shuffle, so tracking
// recency would gain nothing.
struct DescriptorCache {
  std::mutex mutex;
  std::list<const LocalFile*> files;

  static DescriptorCache& instance() {
    static DescriptorCache* const cache = [] {  // never destroyed: threads may outlive statics
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new DescriptorCache;
    }();
    return *cache;
  }

  // Closing can be slow, so each of these lets its descriptors go only after the mutex.
  void drop(const LocalFile& file) {
    std::shared_ptr<Descriptor> dropped;
    std::lock_guard lock(mutex);
    if ((dropped = std::move(file.descriptor_))) files.erase(file.place_);
  }

  void keep(const LocalFile* file, const std::shared_ptr<Descriptor>& descriptor, size_t others) {
    std::vector<std::shared_ptr<Descriptor>> dropped;
    std::lock_guard lock(mutex);
    if (file && file->descriptor_) return;
    for (; files.size() > others; files.pop_front())
      dropped.push_back(std::move(files.front()->descriptor_));
    if (!file) return;
    file->descriptor_ = descriptor;
    file->place_ = files.insert(files.end(), file);
  }

  void clear() { keep(nullptr, nullptr, 0); }
};

namespace {

[[noreturn]] void fail(const std::string& path, int error) {
  const bool out_of_descriptors = error == EMFILE || error == ENFILE;
  throw DataError("Cannot read " + path + ": " + std::generic_category().message(error) +
                  (out_of_descriptors ? ". Raise the limit with ulimit -n."
                                      : ". Check the file and its permissions."));
}

}  // namespace

Descriptor::~Descriptor() { close(fd); }

size_t descriptor_budget() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 4, 1, 4096);
}

// The cache is set up now, because a fork while a worker did so would leave the child waiting.
LocalFile::LocalFile() { DescriptorCache::instance(); }

LocalFile::~LocalFile() {
  DescriptorCache::instance().drop(*this);
  if (mapping_) mapping_->destroy();
}

std::shared_ptr<Descriptor> LocalFile::open() const {
  DescriptorCache& cache = DescriptorCache::instance();
  if (std::lock_guard lock(cache.mutex); descriptor_) return descriptor_;

  int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0 && errno == EMFILE) {
    cache.clear();
    fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  }
  if (fd < 0) fail(path, errno);
  auto descriptor = std::make_shared<Descriptor>(fd);
#if defined(POSIX_FADV_RANDOM)
  posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);  // read-ahead would fetch what a shuffle skips
#endif
  cache.keep(this, descriptor, descriptor_budget() - 1);
  return descriptor;
}

void LocalFile::read(const Descriptor& descriptor, int64_t offset, int64_t length,
                     uint8_t* out) const {
  for (int64_t done = 0; done < length;) {
    const ssize_t got = pread(descriptor.fd, out + done, length - done, offset + done);
    if (got == 0) changed("cut short");
    if (got < 0 && errno != EINTR) fail(path, errno);
    done += std::max<ssize_t>(got, 0);
  }
}

void LocalFile::check(const Descriptor& descriptor) const {
  struct stat status;
  if (fstat(descriptor.fd, &status) != 0) fail(path, errno);
  compare(status);
}

const uint8_t* LocalFile::try_to_map() const {
  const auto descriptor = open();
  if (auto untried = MapState::untried;
      !map_state_.compare_exchange_strong(untried, MapState::busy))
    return mapped();
  struct stat status{};
  if (fstat(descriptor->fd, &status) == 0) mapping_ = Mapping::create(descriptor->fd, size);
  mapped_inode_ = status.st_ino;
  if (mapping_) bytes_ = mapping_->bytes();
  map_state_ = mapping_ ? MapState::mapped : MapState::refused;
  return mapped();
}

void LocalFile::check_mapped(const Descriptor& descriptor) const {
  struct stat status;
  if (fstat(descriptor.fd, &status) != 0) fail(path, errno);
  compare_mapped(status);
}

void LocalFile::check_mapped(const Descriptor* folder, size_t length) const {
  struct stat status;
  const bool found = folder && fstatat(folder->fd, path.c_str() + length, &status, 0) == 0;
  if (!found && stat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) changed("replaced or deleted");
    fail(path, errno);
  }
  compare_mapped(status);
}

void LocalFile::compare_mapped(const struct stat& status) const {
  compare(status);
  if (status.st_ino != mapped_inode_) changed("replaced or deleted");
  if (mapping_->damaged()) changed("cut short, or its disk failed,");
}

void LocalFile::compare(const struct stat& status) const {
#if defined(__APPLE__)
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  if (status.st_size < size) changed("cut short");
  if (status.st_size != size || time.tv_sec * 1'000'000'000 + time.tv_nsec != mtime_ns)
    changed("changed");
  // Some file systems count no links at all, hence the second test.
  if (struct stat named; status.st_nlink == 0 && (stat(path.c_str(), &named) || named.st_nlink))
    changed("replaced or deleted");
}

// The next read opens the path afresh, and so finds a file that has been restored.
void LocalFile::changed(const char* how) const {
  auto was_mapped = MapState::mapped;
  map_state_.compare_exchange_strong(was_mapped, MapState::refused);
  DescriptorCache::instance().drop(*this);
  throw DataError(path + " was " + how +
                  " after it was opened. Restore it, or open the data again.");
}

}  // namespace shardfeed
