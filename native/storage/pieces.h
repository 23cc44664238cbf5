// Copying scattered pieces of cached files, or of memory, into one buffer.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "storage/mapping.h"

namespace shardfeed {

// The file at `path` or, if `bytes` is set, that memory.
struct PieceSource {
  std::string path;
  const uint8_t* bytes = nullptr;
  int64_t size = 0;
};

// Piece i is size[i] bytes from offset[i] of source[i], and goes to target[i].
struct Pieces {
  int64_t count;
  const int64_t* source;
  const int64_t* offset;
  const int64_t* size;
  const int64_t* target;
};

// The files that one call of copy_pieces has mapped, for the next to use again. A shuffle returns
// to a file many times, and mapping its pages costs as much as copying them.
struct KeptMappings {
  using Key = std::tuple<uint64_t, uint64_t, int64_t>;  // device, inode and size
  std::map<Key, std::shared_ptr<Mapping>> files;
};

// Returns the sources that could not be read. That is no error: a cached file may be evicted at
// any time. Throws std::invalid_argument if a piece lies outside `out` or a source in memory.
std::vector<int64_t> copy_pieces(const std::vector<PieceSource>& sources, const Pieces& pieces,
                                 uint8_t* out, int64_t out_size, KeptMappings* kept = nullptr);

}  // namespace shardfeed
