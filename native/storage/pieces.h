// Copying scattered pieces of cached files, or of memory, into one buffer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

// Returns the sources that could not be read. That is no error: a cached file may be evicted at
// any time. Throws std::invalid_argument if a piece lies outside `out` or a source in memory.
std::vector<int64_t> copy_pieces(const std::vector<PieceSource>& sources, const Pieces& pieces,
                                 uint8_t* out, int64_t out_size);

}  // namespace shardfeed
