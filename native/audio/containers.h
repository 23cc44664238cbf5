// What libsndfile does not check: whether a file is whole, and how long an MP3 is.
#pragma once

#include <cstdint>

#include "audio/encoded.h"

namespace shardfeed {

// libsndfile decodes what is left of a cut WAV, RF64, Wave64, AIFF, CAF, AU, SPHERE or Ogg file
// without an error. This throws BadAudio for those, and UnsupportedAudio for chained Ogg streams,
// of which it decodes only the first.
void check_container(EncodedAudio& audio);

// An MPEG audio stream, as found by walking from one frame's header to the next.
struct MpegFrames {
  int64_t count = 0;    // without the Xing frame, which holds no audio
  int64_t samples = 0;  // per channel
  int64_t stated = -1;  // the count that the Xing frame gives, if there is one
  bool uniform = true;  // whether all frames have the same sample rate and channels
  bool last_is_cut = false;
};

MpegFrames count_mpeg_frames(EncodedAudio& audio);

}  // namespace shardfeed
