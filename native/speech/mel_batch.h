// Reads, normalises and pads one batch of spectrograms.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/workers.h"
#include "storage/files.h"

namespace shardfeed {

// What to do with one range of bytes.
struct MelRow {
  int64_t layout;  // see mel_shards.h
  int64_t kept;    // frames
  int64_t normalization;
};

struct MelBatch {
  const Ranges* ranges;
  const MelRow* rows;  // one a range
  int64_t begin, end;  // the batch's rows
  int64_t bands, width;
  int64_t value_size;      // 2 or 4; 0 if no spectrograms are wanted, and then no ranges either
  std::string_view names;  // of its rows, each ending in a NUL, for messages
  // The batch's other arrays, ready made. They are copied to the output's start, and the
  // spectrograms follow.
  const uint8_t* preface;
  int64_t preface_size;
  uint8_t* out;
  int64_t out_size;
};

class MelJob : public Job {
 public:
  // Throws std::invalid_argument unless the rows suit their ranges and fit the output.
  explicit MelJob(const MelBatch& batch);

 protected:
  void run() override;

 private:
  [[noreturn]] void refuse(int64_t range) const;

  MelBatch batch_;
};

}  // namespace shardfeed
