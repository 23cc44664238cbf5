#include "storage/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

#include "core/errors.h"

namespace shardfeed {
namespace {

// A cold, short range among clustered ones is read with all of the stretch of this size that it
// lies in. Some systems read ahead no more at once.
[[maybe_unused]] constexpr int64_t kCluster = 128 << 10;

// How far past its own batch a reader announces cold ranges.
constexpr int64_t kRangesAhead = 128, kBytesAhead = 4 << 20;

constexpr size_t kMostHeld = 32;  // descriptors of one reader

// How far past the range that is due a slow file system is read.
constexpr int64_t kEarlyRanges = 256, kEarlyBytes = 32 << 20;

// Files count as slow from the first average wait for a range until it falls below the second.
constexpr int64_t kSlowNs = 250'000, kQuickNs = 100'000;
// A longer wait counts as this long, so that one pause of the process does not tip the average.
constexpr int64_t kLongestWaitNs = 4'000'000;

// More than are ever announced ahead, so that it is not the announcing that made them cached.
constexpr int64_t kCachedReadsBeforeMapping = 512;
constexpr int64_t kBytesOfARead = 32 << 10;  // a long range counts as several reads

// A generous time in which to handle a range that is in memory.
int64_t cached_time_ns(int64_t size) { return 20'000 + 2 * size; }

// Whether this thread has waited for the disk in a mapping since it last asked. A batch that is
// late may also just have lost its core for a while, which on a busy node happens all the time.
bool had_major_fault() {
#if defined(RUSAGE_THREAD)
  thread_local long seen = 0;
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return std::exchange(seen, usage.ru_majflt) != usage.ru_majflt;
#else
  return true;
#endif
}

uint8_t* scratch(int64_t size) {
  thread_local std::vector<uint64_t> words;
  const size_t needed = static_cast<size_t>(size) / 8 + 1;
  if (words.size() < needed) words.resize(needed);
  return reinterpret_cast<uint8_t*>(words.data());
}

void will_need([[maybe_unused]] const Ranges& ranges, [[maybe_unused]] int64_t i) {
#if defined(POSIX_FADV_WILLNEED)
  if (ranges.is_staged(i) || ranges.size[i] == 0) return;
  const int64_t unit = ranges.clustered && ranges.size[i] < kCluster / 4 ? kCluster : 1;
  const int64_t start = ranges.offset[i] / unit * unit;
  const int64_t stop = (ranges.offset[i] + ranges.size[i] + unit - 1) / unit * unit;
  posix_fadvise((*ranges.files)[ranges.file[i]].open()->fd, start, stop - start,
                POSIX_FADV_WILLNEED);
#endif
}

// With its final slash, or empty.
std::string common_folder(const std::vector<FileTable::Entry>& entries) {
  std::string_view folder = entries.empty() ? std::string_view() : entries[0].path;
  for (const auto& [path, size, mtime_ns] : entries) {
    const auto differs = std::mismatch(folder.begin(), folder.end(), path.begin(), path.end());
    folder = folder.substr(0, differs.first - folder.begin());
  }
  return std::string(folder.substr(0, folder.rfind('/') + 1));
}

}  // namespace

FileTable::FileTable(std::vector<Entry> entries, const FileTable* after)
    : after_(after),
      first_(after ? after->size() : 0),
      size_(first_ + static_cast<int64_t>(entries.size())),
      files_(new LocalFile[entries.size()]) {
  folder_.path = common_folder(entries);
  int64_t bytes = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    files_[i].path = std::move(entries[i].path);
    files_[i].size = entries[i].size;
    files_[i].mtime_ns = entries[i].mtime_ns;
    bytes += std::min(entries[i].size, INT64_MAX - bytes);
  }
  can_all_be_open_ = static_cast<size_t>(size_) <= descriptor_budget();
  can_all_be_mapped_ = !after && Mapping::has_room_for(size_, bytes);
}

std::shared_ptr<const LocalFile> FileTable::share(int64_t file) const {
  return file < first_ ? after_->share(file)
                       : std::shared_ptr<const LocalFile>(files_, &(*this)[file]);
}

void FileTable::set_mtime(int64_t file, int64_t mtime_ns) {
  require(file >= first_ && file < size_, "there is no such file in the table");
  files_[file - first_].mtime_ns = mtime_ns;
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

RangeReader::RangeReader(const Ranges& ranges, int64_t begin, int64_t end, Access access)
    : ranges_(ranges),
      files_(*ranges.files),
      history_(files_.history()),
      end_(end),
      in_place_(access == Access::in_place),
      announced_(ranges.count - begin < 2) {
  maps_ = in_place_ && files_.can_all_be_mapped() && !history_.is_slow &&
          history_.cached_reads >= kCachedReadsBeforeMapping && Mapping::is_guarded();
  if (!maps_) return;
  mapped_.reserve(end - begin);
  for (int64_t i = begin; i < end; ++i) files_[ranges.file[i]].prefetch();
  mapped_deadline_ = now_ns() + cached_time_ns(0);
}

const uint8_t* RangeReader::read(int64_t i) {
  if (in_place_ && ranges_.is_staged(i)) return ranges_.staged + ranges_.staged_at[i];
  if (const uint8_t* const bytes = maps_ ? read_mapped(i) : nullptr) return bytes;
  uint8_t* const out = scratch(ranges_.size[i]);
  read_into(i, out);
  return out;
}

void RangeReader::read_into(int64_t i, uint8_t* out) {
  if (ranges_.is_staged(i))
    std::copy_n(ranges_.staged + ranges_.staged_at[i], ranges_.size[i], out);
  else if (!history_.is_slow || !read_early(i, out))
    read_now(i, out);
}

void RangeReader::finish() {
  if (maps_ && now_ns() > mapped_deadline_ && had_major_fault()) history_.cached_reads = 0;
  if (history_.cached_reads < kCachedReadsBeforeMapping) history_.cached_reads += cached_reads_;
  cached_reads_ = 0;
  const auto files = static_cast<int64_t>(held_.size());
  const int64_t began = files ? now_ns() : 0;
  check_held();
  if (const int64_t each = files ? (now_ns() - began) / files : 0; each > kSlowNs)
    for (int64_t i = 0; i < files; ++i) note_wait(each);
  check_mapped();
}

const uint8_t* RangeReader::read_mapped(int64_t i) {
  mapped_deadline_ += cached_time_ns(ranges_.size[i]);
  const LocalFile& file = files_[ranges_.file[i]];
  const uint8_t* const bytes = file.map();
  if (!bytes) return nullptr;
  file.prefetch_for_check();
  mapped_.push_back(ranges_.file[i]);
  return bytes + ranges_.offset[i];
}

const uint8_t* RangeReader::address_of(int64_t i) const {
  if (i >= end_) return nullptr;
  if (ranges_.is_staged(i)) return ranges_.staged + ranges_.staged_at[i];
  const uint8_t* const bytes = maps_ ? files_[ranges_.file[i]].mapped() : nullptr;
  return bytes ? bytes + ranges_.offset[i] : nullptr;
}

// False if the range has to be read here and now, which also reports any error.
bool RangeReader::read_early(int64_t i, uint8_t* out) {
  std::shared_ptr<EarlyRead> mine;
  {
    std::lock_guard lock(ranges_.early->mutex);
    auto& started = ranges_.early->started;
    const int64_t last = std::min(i + kEarlyRanges, ranges_.count);
    auto known = started.lower_bound(i);
    for (int64_t j = i, bytes = 0; j < last && bytes < kEarlyBytes; bytes += ranges_.size[j++]) {
      if (known != started.end() && known->first == j)
        ++known;
      else if (j > i && !ranges_.is_staged(j))
        started.emplace_hint(
            known, j,
            EarlyRead::start(files_.share(ranges_.file[j]), ranges_.offset[j], ranges_.size[j]));
    }
    mine = std::move(started[i]);
  }
  const uint8_t* const bytes = mine ? mine->wait() : nullptr;
  if (!bytes) return false;
  std::copy_n(bytes, ranges_.size[i], out);
  note_wait(mine->nanoseconds() - cached_time_ns(ranges_.size[i]));
  return true;
}

void RangeReader::read_now(int64_t i, uint8_t* out) {
  const int64_t size = ranges_.size[i], offset = ranges_.offset[i], began = now_ns();
  const Descriptor& descriptor = hold(ranges_.file[i]);
  int64_t done = 0;
  bool missed = false, cached = false;
#if defined(RWF_NOWAIT)
  if (!announced_ && !history_.is_slow) {
    const iovec target{out, static_cast<size_t>(size)};
    done = preadv2(descriptor.fd, &target, 1, offset, RWF_NOWAIT);
    missed = done < 0 ? errno == EAGAIN : done < size;  // some file systems cannot tell
    cached = done == size;
    done = std::max<int64_t>(done, 0);
    if (done < size) announce(i);
  }
#endif
  files_[ranges_.file[i]].read(descriptor, offset + done, size - done, out + done);

  const int64_t waited = now_ns() - began - cached_time_ns(size);
  note_wait(waited);
  cached_reads_ += 1 + size / kBytesOfARead;
  if (missed || (!cached && waited > kQuickNs)) history_.cached_reads = cached_reads_ = 0;
}

const Descriptor& RangeReader::hold(int64_t file) {
  for (const auto& [number, descriptor] : held_)
    if (number == file) return *descriptor;
  // Holding what the cache has dropped would take descriptors beyond its budget.
  if (held_.size() == kMostHeld || !files_.can_all_be_open()) check_held();
  try {
    return *held_.emplace_back(file, files_[file].open()).second;
  } catch (const DataError&) {
    if (held_.empty()) throw;
    check_held();  // the process may be out of descriptors
    return hold(file);
  }
}

void RangeReader::announce(int64_t from) {
  announced_ = true;
  const auto tell_system = [&](int64_t i) {  // false once it is the opening of files that is slow
    const int64_t began = now_ns();
    will_need(ranges_, i);
    if (const int64_t waited = now_ns() - began; waited > kSlowNs + cached_time_ns(ranges_.size[i]))
      note_wait(waited);
    return !history_.is_slow;
  };
  for (int64_t i = from; i < end_; ++i)
    if (!tell_system(i)) return;

  int64_t last = end_;
  for (int64_t bytes = 0; last < std::min(end_ + kRangesAhead, ranges_.count); ++last)
    if ((bytes += ranges_.size[last]) > kBytesAhead) break;
  const int64_t told = __atomic_exchange_n(&ranges_.announced, last, __ATOMIC_RELAXED);
  try {
    for (int64_t i = std::max(end_, told); i < last; ++i)
      if (!tell_system(i)) return;
  } catch (const DataError&) {  // it belongs to a later batch, which will meet it again
  }
}

void RangeReader::check_held() {
  for (const auto& [file, descriptor] : held_) files_[file].check(*descriptor);
  held_.clear();
}

void RangeReader::check_mapped() {
  std::sort(mapped_.begin(), mapped_.end());
  mapped_.erase(std::unique(mapped_.begin(), mapped_.end()), mapped_.end());
  const int64_t began = mapped_.empty() ? 0 : now_ns();
  if (files_.can_all_be_open()) {
    for (const int64_t file : mapped_) files_[file].check_mapped(*files_[file].open());
  } else if (!mapped_.empty()) {
    std::shared_ptr<Descriptor> folder;
    try {
      if (!files_.folder().path.empty()) folder = files_.folder().open();
    } catch (const DataError&) {  // whole paths serve too
    }
    for (const int64_t file : mapped_)
      files_[file].check_mapped(folder.get(), files_.folder().path.size());
  }
  if (began && now_ns() - began > kSlowNs * static_cast<int64_t>(mapped_.size()))
    history_.cached_reads = 0;
  mapped_.clear();
}

// Threads may overwrite each other's updates, which only makes the average a little older.
void RangeReader::note_wait(int64_t nanoseconds) {
  const int64_t before = history_.latency_ns.load(std::memory_order_relaxed);
  const int64_t average =
      before + (std::clamp<int64_t>(nanoseconds, 0, kLongestWaitNs) - before) / 64;
  if (average == before) return;
  history_.latency_ns.store(average, std::memory_order_relaxed);
  history_.is_slow = average > (history_.is_slow ? kQuickNs : kSlowNs);
}

}  // namespace shardfeed
