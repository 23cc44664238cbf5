#include "mel_batch.h"

#include <algorithm>

#include "errors.h"
#include "mel_shards.h"
#include "normalize.h"

namespace shardfeed {

MelJob::MelJob(const MelBatch& b) : batch_(b) {
  require(0 <= b.begin && b.begin < b.end && b.end <= b.ranges->count, "no such rows");
  require(b.value_size == 2 || b.value_size == 4, "the output is float16 or float32");
  require(b.bands > 0 && b.bands <= INT32_MAX && b.width > 0, "the shape is out of range");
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
    used += row.kept;
  }
  capacity = (b.end - b.begin) * b.width;
}

void MelJob::run() {
  const MelBatch& b = batch_;
  uint8_t* out = std::copy_n(b.preface, b.preface_size, b.out);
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
