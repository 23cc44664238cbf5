// Decodes sound FLAC files from their start. Anything else is left to libsndfile.
//
// This decodes 4,900 seconds of 16 kHz speech a CPU-second, against 2,800 (benchmarks/audio.py). In
// soundfile's wheels, libsndfile spends half of its time copying the samples that libFLAC has
// decoded, and it does not export libFLAC. FLAC is lossless, so the bits are the same.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardfeed {

// Makes `out` the first `count` samples of each channel, interleaved, from -1 to 1. Returns false,
// with `out` undefined, unless every frame up to there is valid (RFC 9639), in its place, and
// matches its checksum, with `channels` channels of at most 24 bits.
bool decode_flac(std::string_view file, int64_t channels, int64_t count, std::vector<float>& out);

}  // namespace shardfeed
