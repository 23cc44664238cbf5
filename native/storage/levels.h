// Parquet's hybrid of run-length encoding and bit packing, in which a page holds its levels and
// its places in a dictionary.
#pragma once

#include <cstdint>

namespace shardfeed {

// Passes over `skip` values of `width` bits, and writes the next `count` to `out`. Returns how many
// of those passed over equal `counted`. Throws std::invalid_argument if `data` ends too early.
int64_t unpack_hybrid(const uint8_t* data, int64_t size, int width, int64_t skip, int64_t counted,
                      uint32_t* out, int64_t count);

}  // namespace shardfeed
