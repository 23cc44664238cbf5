// Where the spectrograms of a mel tar lie, and what shape they have.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "speech/strings_column.h"
#include "speech/tar.h"

namespace shardfeed {

// A layout is a value's size in bytes (2, 4 or 8), plus this if the array is in Fortran order, as
// NumPy saves a transposed one.
constexpr int64_t kFrameMajor = 16;
constexpr int64_t value_size(int64_t layout) { return layout % kFrameMajor; }

constexpr int64_t kLongestMelHeader = 4096;

struct MelHeader {
  int64_t offset = 0;  // of the values
  int64_t bands = 0;
  int64_t frames = 0;
  int64_t layout = 0;
  std::string fault;  // if not empty, why this is no usable spectrogram
};

// `head` is the start of a .npy file of `size` bytes.
MelHeader parse_mel_header(std::string_view head, int64_t size);

struct MelTar {
  // One entry a .mel.npy member. A fault matters only if the member is used.
  Strings keys;                  // names, without that suffix and a leading "./"
  std::vector<int64_t> headers;  // offset in the tar, bands, frames, layout
  Strings faults;
  // One entry a side file, if they were asked for.
  Strings side_names;
  Strings side_contents;
};

MelTar scan_mel_tar(TarReader& tar, bool with_sides);

}  // namespace shardfeed
