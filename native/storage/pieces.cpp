#include "storage/pieces.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/errors.h"

namespace shardfeed {
namespace {

// Pieces of one file from which a mapping is quicker than pread: if it is used once, and if kept.
constexpr size_t kWorthMapping = 32, kWorthKeeping = 8;

bool read_whole(int fd, uint8_t* out, int64_t size, int64_t offset) {
  for (int64_t done = 0; done < size;) {
    const ssize_t got = pread(fd, out + done, size - done, offset + done);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(got, 0);
  }
  return true;
}

// Whether all these pieces of an open file could be copied. Its mapping joins `kept`, if given.
bool copy_from(int fd, const std::vector<int64_t>& which, const Pieces& pieces, uint8_t* out,
               const KeptMappings& earlier, KeptMappings* kept) {
  struct stat status{};
  const bool is_worth = which.size() >= (kept ? kWorthKeeping : kWorthMapping);
  const bool maps = is_worth && Mapping::is_guarded() && !fstat(fd, &status);
  const KeptMappings::Key key(status.st_dev, status.st_ino, status.st_size);
  std::shared_ptr<Mapping> mapping;
  if (maps && earlier.files.count(key)) {
    mapping = earlier.files.at(key);
  } else if (Mapping* const made = maps ? Mapping::create(fd, status.st_size) : nullptr) {
    mapping.reset(made, [](Mapping* one) { one->destroy(); });
  }
  const auto copy = [&](int64_t i) {
    const int64_t offset = pieces.offset[i], size = pieces.size[i];
    if (!mapping) return read_whole(fd, out + pieces.target[i], size, offset);
    if (size > status.st_size - offset) return false;
    std::copy_n(mapping->bytes() + offset, size, out + pieces.target[i]);
    return true;
  };
  const bool whole =
      std::all_of(which.begin(), which.end(), copy) && !(mapping && mapping->damaged());
  if (whole && mapping && kept) kept->files[key] = mapping;
  return whole;
}

}  // namespace

std::vector<int64_t> copy_pieces(const std::vector<PieceSource>& sources, const Pieces& pieces,
                                 uint8_t* out, int64_t out_size, KeptMappings* kept) {
  const auto count = static_cast<int64_t>(sources.size());
  std::vector<std::vector<int64_t>> in_file(count);  // so that each file is opened once
  for (int64_t i = 0; i < pieces.count; ++i) {
    const int64_t offset = pieces.offset[i], size = pieces.size[i], target = pieces.target[i];
    require(pieces.source[i] >= 0 && pieces.source[i] < count, "a piece names no source");
    require(offset >= 0 && size >= 0 && target >= 0 && size <= out_size - target,
            "a piece lies outside the buffer");
    const PieceSource& source = sources[pieces.source[i]];
    if (source.bytes) {
      require(size <= source.size - offset, "a piece lies outside its source");
      std::copy_n(source.bytes + offset, size, out + target);
    } else {
      in_file[pieces.source[i]].push_back(i);
    }
  }

  const KeptMappings earlier = kept ? std::exchange(*kept, {}) : KeptMappings{};
  std::vector<int64_t> lost;
  for (int64_t source = 0; source < count; ++source) {
    if (in_file[source].empty()) continue;
    const int fd = open(sources[source].path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0 || !copy_from(fd, in_file[source], pieces, out, earlier, kept))
      lost.push_back(source);
    if (fd >= 0) close(fd);
  }
  return lost;
}

}  // namespace shardfeed
