// Reverberation. Every machine gives the same bits.
#pragma once

#include <cstdint>

namespace shardfeed {

// Convolves the samples with a room's impulse response, in place. As in Kaldi, the result is
// shifted back by the place of the response's peak, and keeps the samples' length and RMS.
// A silent response changes nothing.
void add_room(float* samples, int64_t count, const float* response, int64_t response_count);

}  // namespace shardfeed
