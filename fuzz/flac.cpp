// A libFuzzer harness for the native decoder of FLAC, which atheris sees no coverage of.
// docs/development.md says how to build and run it. Built with
// -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION, the decoder lets a frame with a wrong checksum pass.
#include "audio/flac.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 26) return 0;
  // The channels and the length that the file states, as libsndfile would give them.
  const int64_t channels = (data[20] >> 1 & 7) + 1, count = data[24] << 8 | data[25];
  std::vector<float> samples;
  if (!shardfeed::decode_flac({reinterpret_cast<const char*>(data), size}, channels, count,
                              samples))
    return 0;
  const auto is_wild = [](float sample) { return !(std::fabs(sample) <= 3); };  // a side may add 2
  if (int64_t(samples.size()) != channels * count ||
      std::any_of(samples.begin(), samples.end(), is_wild))
    std::abort();
  return 0;
}
