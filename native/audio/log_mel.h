// Log-mel spectrograms of 16 kHz audio: a window of 400 samples, every 160.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

// What recipes do besides their window and filters: edges, pre-emphasis, FFT size and logarithm.
enum class MelStyle { whisper, nemo, kaldi };

struct MelTables {
  struct Rotation {
    float re, im;
  };
  // A triangle's weights that are not 0.
  struct Filter {
    int32_t first_bin, count;
  };

  MelStyle style;
  float dither;  // the deviation of the noise that is added to the samples
  std::vector<float> window;
  std::vector<Rotation> rotations;  // exp(-2 pi i k / the FFT's size)
  std::vector<int32_t> places;      // where the FFT leaves each frequency
  std::vector<Filter> filters;
  std::vector<float> weights;  // of one filter after another
};

class LogMel {
 public:
  static constexpr int64_t kWindow = 400, kHop = 160;

  // `filters` is [bands, bins], where the FFT has 2 * (bins - 1) points.
  LogMel(MelStyle style, std::vector<float> window, const float* filters, int64_t bands,
         int64_t bins, float dither);

  int64_t bands() const { return tables_.filters.size(); }
  int64_t frames(int64_t samples) const;

  // For Whisper, whose extractor adds silence up to 30 s: with the frames that still hear the end.
  int64_t frames_with_tail(int64_t samples) const;

  // Writes [bands, frames], not normalised, where `frames` is one of those above. Every instruction
  // set gives the same bits.
  void operator()(const float* samples, int64_t count, int64_t frames, float* out) const;

 private:
  MelTables tables_;
};

}  // namespace shardfeed
