// Augmentation of one utterance. Every machine gives the same bits.
#pragma once

#include <cstdint>

#include "speech/normalize.h"

namespace shardfeed {

double sum_of_squares(const float* values, int64_t count);

// Adds noise, repeated as needed, whose RMS is `level` times that of the samples.
void add_noise(float* samples, int64_t count, const float* noise, int64_t noise_count,
               double level);

// SpecAugment. Each mask's width is uniform from 1 to its most, and so is its place.
struct Masks {
  int64_t times = 0;
  double most_time_share = 0;  // of the row's frames
  int64_t bands = 0;
  int64_t most_bands = 0;
};

// Masked values become the row's mean if `with_mean`, and else 0.
void apply_masks(const Masks& masks, uint64_t seed, bool with_mean, int64_t bands,
                 const PaddedRow& row);

}  // namespace shardfeed
