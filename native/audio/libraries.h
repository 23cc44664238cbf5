// libsndfile and soxr, as Python's soundfile and soxr packages bring them.
//
// Python hands over their functions' addresses, so nothing is linked or needed at build time, and
// threads can call them without the GIL. These declarations mirror sndfile.h and soxr.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardfeed {

struct SndfileInfo {
  int64_t frames;
  int rate, channels, format, sections, seekable;
};

struct SndfileCallbacks {
  int64_t (*size)(void* user);
  int64_t (*seek)(int64_t offset, int whence, void* user);
  int64_t (*read)(void* out, int64_t count, void* user);
  int64_t (*write)(const void* from, int64_t count, void* user);
  int64_t (*tell)(void* user);
};

struct SoxrQuality {
  double precision, phase_response, passband_end, stopband_begin;
  void* error;
  unsigned long flags;
};

struct AudioLibraries {
  void* (*sf_open_virtual)(SndfileCallbacks*, int mode, SndfileInfo*, void* user);
  int64_t (*sf_seek)(void* file, int64_t frames, int whence);
  int64_t (*sf_readf_float)(void* file, float* out, int64_t frames);
  int64_t (*sf_readf_short)(void* file, int16_t* out, int64_t frames);
  int (*sf_error)(void* file);
  const char* (*sf_error_number)(int);
  int (*sf_close)(void* file);
  // Null if this build of soxr does not export them. Python then resamples.
  SoxrQuality (*soxr_quality_spec)(unsigned long recipe, unsigned long flags);
  const char* (*soxr_oneshot)(double from_rate, double to_rate, unsigned channels, const void* in,
                              size_t in_count, size_t* in_done, void* out, size_t out_count,
                              size_t* out_done, const void* io, const SoxrQuality*,
                              const void* runtime);
};

}  // namespace shardfeed
