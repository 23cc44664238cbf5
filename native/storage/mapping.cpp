#include "storage/mapping.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#if defined(__linux__)
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <iterator>

namespace shardfeed {
namespace {

// A quarter of the mappings that Linux allows a process by default.
constexpr int64_t kMostMappings = 16384;
// Page tables are private memory: 1/512 of what has been touched.
constexpr int64_t kMostBytes = int64_t{64} << 30;

Mapping mappings[kMostMappings];  // fixed, so that the signal handler needs no lock
std::atomic<int64_t> live_mappings{0}, live_bytes{0}, next_place{0};
struct sigaction previous;

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved = errno;
  const bool ours = info->si_code > 0 && Mapping::replace_with_zeros(info->si_addr);
  errno = saved;
  if (ours) return;
  if (previous.sa_handler == SIG_DFL || (previous.sa_handler == SIG_IGN && info->si_code > 0)) {
    ::signal(signal, SIG_DFL);
    raise(signal);
  } else if (previous.sa_handler != SIG_IGN) {
    previous.sa_flags& SA_SIGINFO ? previous.sa_sigaction(signal, info, context)
                                  : previous.sa_handler(signal);
  }
}

// Over a network, a page fault can be slow even when the page is cached.
bool is_on_local_disk([[maybe_unused]] int fd) {
#if defined(__linux__)
  // ext4, XFS, Btrfs, F2FS, tmpfs and overlayfs
  constexpr uint32_t kinds[] = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x01021994, 0x794C7630};
  struct statfs system;
  return fstatfs(fd, &system) == 0 &&
         std::count(std::begin(kinds), std::end(kinds), static_cast<uint32_t>(system.f_type));
#else
  return false;
#endif
}

// More than half of the memory would not stay in the page cache.
int64_t byte_budget() {
  rlimit addresses{};
  getrlimit(RLIMIT_AS, &addresses);
  if (addresses.rlim_cur != RLIM_INFINITY) return 0;
  return std::min<int64_t>(kMostBytes, sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE));
}

}  // namespace

bool Mapping::has_room_for(int64_t files, int64_t bytes) {
  return files <= kMostMappings && bytes <= byte_budget();
}

bool Mapping::is_guarded() {
  static std::atomic<bool> installing{false}, was_installed{false};
  struct sigaction current{};
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) return true;
  // A later handler may pass signals on to ours, so passing them back to it could loop.
  if ((was_installed && current.sa_handler != SIG_DFL) || installing.exchange(true)) return false;
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction != on_bus_error) {
    previous = current;
    struct sigaction ours{};
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    was_installed = sigaction(SIGBUS, &ours, nullptr) == 0;
  }
  installing = false;
  return was_installed;
}

Mapping* Mapping::create(int fd, int64_t size) {
  if (size == 0 || !is_on_local_disk(fd)) return nullptr;
  const int64_t count = ++live_mappings, total = live_bytes += size;
  void* const address =
      has_room_for(count, total) ? mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
  if (address == MAP_FAILED) {
    --live_mappings;
    live_bytes -= size;
    return nullptr;
  }
  madvise(address, size, MADV_RANDOM);  // read-ahead would fetch what a shuffle skips
  Mapping* mapping;
  do mapping = &mappings[next_place++ % kMostMappings];
  while (mapping->taken_.exchange(true));
  mapping->damaged_ = false;
  mapping->size_ = size;
  mapping->bytes_ = static_cast<uint8_t*>(address);
  return mapping;
}

void Mapping::destroy() {
  const int64_t size = size_;
  munmap(bytes_.exchange(nullptr), size);
  taken_ = false;
  --live_mappings;
  live_bytes -= size;
}

bool Mapping::replace_with_zeros(const void* address) {
  for (Mapping& mapping : mappings) {
    uint8_t* const bytes = mapping.bytes_;
    const uint64_t size = mapping.size_;
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(bytes);
    if (!bytes || offset >= size || bytes != mapping.bytes_) continue;
    mapping.damaged_ = true;  // first, so that whoever reads the zeros sees this too
    return mmap(bytes, size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == bytes;
  }
  return false;
}

}  // namespace shardfeed
