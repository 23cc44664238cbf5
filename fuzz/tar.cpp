// A libFuzzer harness for the native scanner of mel tars, which atheris sees no coverage of.
// docs/development.md says how to build and run it.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

#include "core/errors.h"
#include "speech/mel_shards.h"

using namespace shardfeed;

namespace {

// So that the fields behind a checksum are reached.
void mend_checksums(std::vector<uint8_t>& tar) {
  for (size_t at = 0; at + 512 <= tar.size(); at += 512) {
    uint8_t* const header = &tar[at];
    if (!std::equal(header + 257, header + 262, "ustar")) continue;
    std::fill_n(header + 148, 8, ' ');
    const int sum = std::accumulate(header, header + 512, 0);
    std::snprintf(reinterpret_cast<char*>(header + 148), 7, "%06o", sum);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t count) {
  std::vector<uint8_t> bytes(data, data + count);
  mend_checksums(bytes);
  const auto size = static_cast<int64_t>(count);
  std::vector<char> window;  // a new one for each read, so that a stale view is caught
  TarReader tar("a.tar", size, [&](int64_t offset, int64_t length) {
    if (offset < 0 || length < 0 || length > size - offset) std::abort();
    window = std::vector<char>(bytes.begin() + offset, bytes.begin() + offset + length);
    return std::string_view(window.data(), window.size());
  });
  try {
    const std::vector<int64_t> headers = scan_mel_tar(tar, true).headers;
    for (size_t i = 0; i < headers.size(); i += 4)  // every spectrogram lies inside the tar
      if (headers[i] + headers[i + 1] * headers[i + 2] * value_size(headers[i + 3]) > size)
        std::abort();
  } catch (const DataError&) {
  }
  return 0;
}
