#include "speech/mel_batch.h"

#include <algorithm>

#include "core/errors.h"
#include "speech/mel_shards.h"
#include "speech/normalize.h"

namespace shardfeed {

MelJob::MelJob(const MelBatch& b) : batch_(b) {
  require(b.bands > 0 && b.bands <= INT32_MAX && b.width > 0 && b.width <= INT32_MAX,
          "the shape is out of range");
  require(b.preface_size <= b.out_size, "the output is too small");
  for (int64_t i = b.begin; i < b.end; ++i) used += std::clamp<int64_t>(b.rows[i].kept, 0, b.width);
  capacity = (b.end - b.begin) * b.width;
  if (b.value_size == 0) return;

  require(b.end <= b.ranges->count, "a row has no range");
  require(b.value_size == 2 || b.value_size == 4, "the output is float16 or float32");
  require(b.width <= (b.out_size - b.preface_size) / b.value_size / b.bands / (b.end - b.begin),
          "the output is too small");
  require((reinterpret_cast<uintptr_t>(b.out) + b.preface_size) % 4 == 0, "unaligned output");
  for (int64_t i = b.begin; i < b.end; ++i) {
    const MelRow& row = b.rows[i];
    const int64_t size = value_size(row.layout);
    require((size == 2 || size == 4 || size == 8) && row.layout < 2 * kFrameMajor,
            "no such layout");
    require(row.normalization >= 0 && row.normalization <= int64_t(Normalization::whisper),
            "no such normalisation");
    require(row.kept > 0 && row.kept <= std::min(b.width, b.ranges->size[i] / size / b.bands),
            "a row keeps more frames than it has or than fit");
  }
}

void MelJob::run() {
  const MelBatch& b = batch_;
  uint8_t* out = std::copy_n(b.preface, b.preface_size, b.out);
  if (b.value_size == 0) return;
  RangeReader reader(*b.ranges, b.begin, b.end);
  for (int64_t i = b.begin; i < b.end; ++i) {
    const MelRow& row = b.rows[i];
    const int64_t frames = b.ranges->size[i] / value_size(row.layout) / b.bands;
    if (!normalize({reader.read(i), row.layout, b.bands, frames}, Normalization(row.normalization),
                   {out, b.value_size, b.width, row.kept})) {
      reader.finish();  // a file that has changed is the better explanation
      refuse(i);
    }
    out += b.bands * b.width * b.value_size;
  }
  reader.finish();
}

void MelJob::refuse(int64_t range) const {
  std::string_view names = batch_.names;
  for (int64_t i = batch_.begin; i < range; ++i) names.remove_prefix(names.find('\0') + 1);
  throw DataError(batch_.ranges->path(range) + ": the spectrogram of '" +
                  std::string(names.substr(0, names.find('\0'))) +
                  "' holds NaN, infinity, or a value too large for mel_dtype. Make it again, or "
                  "remove its row.");
}

}  // namespace shardfeed
