#include "storage/levels.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"

namespace shardfeed {
namespace {

// The `width` bits from bit `at` of `size` bytes. Bits beyond those are 0.
uint32_t bits(const uint8_t* data, int64_t size, int64_t at, int width) {
  uint64_t word = 0;
  if (at / 8 + 8 <= size)
    std::memcpy(&word, data + at / 8, 8);
  else if (at / 8 < size)
    std::memcpy(&word, data + at / 8, size - at / 8);
  return word >> at % 8 & ((uint64_t{1} << width) - 1);
}

}  // namespace

int64_t unpack_hybrid(const uint8_t* data, int64_t size, int width, int64_t skip, int64_t counted,
                      uint32_t* out, int64_t count) {
  require(width >= 0 && width <= 32 && skip >= 0, "a page's values have no possible width");
  int64_t found = 0;
  while (skip > 0 || count > 0) {
    int64_t header = 0;
    for (int shift = 0;; shift += 7) {
      require(size > 0 && shift < 35, "a page ends before its values do");
      header |= int64_t{*data & 0x7F} << shift;
      --size;
      if (*data++ < 0x80) break;
    }
    const bool packed = header & 1;
    const int64_t length = packed ? header / 2 * 8 : header / 2;
    const int64_t skipped = std::min(skip, length), taken = std::min(count, length - skipped);
    // A writer may leave out the unused end of its last run.
    const int64_t needed = packed ? (skipped + taken) * width : width;
    require((needed + 7) / 8 <= size, "a page ends before its values do");
    if (packed && width > 0) {
      for (int64_t i = 0; counted >= 0 && i < skipped; ++i)
        found += bits(data, size, i * width, width) == counted;
      for (int64_t i = 0; i < taken; ++i) out[i] = bits(data, size, (skipped + i) * width, width);
    } else {
      const uint32_t value = bits(data, size, 0, width);
      found += value == counted ? skipped : 0;
      std::fill_n(out, taken, value);
    }
    const int64_t used = std::min<int64_t>(size, packed ? header / 2 * width : (width + 7) / 8);
    data += used, size -= used, skip -= skipped, out += taken, count -= taken;
  }
  return found;
}

}  // namespace shardfeed
