// The arrays of a token batch, and those of them that follow from targets and document boundaries.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/workers.h"

namespace shardfeed {

constexpr int64_t kIgnored = -100;  // the target that losses skip

// The arrays of a batch, in their order in its buffer. They are int64 unless noted.
enum Output {
  kInputIds,
  kTargets,
  kLabels,
  kPositionIds,
  kDocumentIds,
  kAttentionMask,
  kCompletionMask,
  kPairIds,
  kBranchIds,
  kSegmentTargets,  // a [samples, length] array a segment, end to end
  kSourceIds,       // this and the next three have one entry a row
  kSampleIds,
  kSeeds,
  kScored,      // bool
  kCuSeqlens,   // int32. These two have room for the worst case, so they come last
  kSeqLengths,  // int32
  kOutputs,
};

// The values of kBranchIds. Padding has kPrompt.
enum Branch : int64_t { kPrompt, kChosen, kRejected };

struct Layout {
  std::array<int64_t, kOutputs> offset;  // in bytes; -1 if the array is not wanted
  int64_t stored;                        // that of the first stored column; the others follow it
  int64_t size;
};

// What all batches of a loader hold. A sample of seq_len tokens is cut into rows of row_length.
struct BatchFormat {
  int64_t seq_len = 0;
  int64_t row_length = 0;
  std::vector<int64_t> segments;  // the columns where scored segments start
  std::array<bool, kOutputs> wanted{};
  bool counts_targets = false;
  std::vector<int64_t> entry_sizes;  // of each stored column with an entry a token, in bytes
  bool has_pairs = false;
  bool pads_left = false;    // each sample is then one piece
  bool pair_halves = false;  // whether samples i and i + samples / 2 of a batch are one pair

  void check() const;
  // `width` takes the place of seq_len in a batch that is only as wide as it needs to be.
  Layout layout(int64_t samples, int64_t width) const;
  int64_t rows_per_sample() const { return seq_len / row_length; }
  int64_t segment_end(size_t i) const {
    return i + 1 < segments.size() ? segments[i + 1] : seq_len;
  }
};

// What a batch says of each sample as a whole.
struct SampleFacts {
  int64_t source;
  int64_t sample;  // negative in a filler row
  int64_t seed;
  int64_t tokens;  // those that are not padding
  bool bad;        // whether it could not be made, so that its arrays hold nothing of use
  bool hidden;     // whether all its tokens are excluded

  bool scored() const { return sample >= 0 && !bad && !hidden; }
};

// A job that fills a buffer with a token batch. For each sample, a subclass writes the input ids,
// targets, attention mask and branches, lists the document boundaries, and calls complete().
class TokenJob : public Job {
 public:
  const BatchFormat& format() const { return format_; }
  const Layout& layout() const { return layout_; }
  uint8_t* buffer() const { return buffer_; }
  int64_t samples() const { return samples_; }
  int64_t width() const { return width_; }  // of a sample
  int64_t row_length() const { return row_length_; }

  // Before it runs, the job needs a buffer of size() bytes that is aligned for int64.
  int64_t size() const { return layout_.size; }
  void write_to(uint8_t* buffer);

  // Where a stored column's entries begin, from a sample's first token on.
  uint8_t* entries_of(size_t column, int64_t sample) const;

  int64_t num_sequences = 0;  // cu_seqlens holds one entry more
  int64_t max_seqlen = 0;
  int64_t num_targets = 0;

 protected:
  TokenJob(const BatchFormat& format, int64_t samples, int64_t width);

  // Forgets the samples that are complete, so that they can be written again.
  void restart();

  // A sample's part of a [samples, width] array, or null if that array is not wanted.
  int64_t* part_of(Output output, int64_t sample) const;

  // These three give scratch memory if the array is only needed to derive others, and else null.
  int64_t* targets_of(int64_t sample);
  int64_t* attention_mask_of(int64_t sample);
  int64_t* branches_of(int64_t sample);

  bool wants_documents() const { return wants_documents_; }

  // Derives the sample's other fields. `cuts` holds the columns where its documents start, in
  // order; it may repeat a column, and is used up.
  void complete(int64_t sample, const SampleFacts& facts, std::vector<int64_t>& cuts);

 private:
  template <class T = int64_t>
  T* array(Output output) const;

  void unscore(int64_t sample, const SampleFacts& facts);
  void write_facts(int64_t sample, const SampleFacts& facts);
  void write_completion_mask(int64_t sample, const int64_t* targets);
  void write_labels(int64_t sample, const int64_t* targets);
  void write_segments(int64_t sample, const int64_t* targets);
  void write_sequences(int64_t sample, const std::vector<int64_t>& ends);
  void write_pairs(int64_t sample, bool scored, const std::vector<int64_t>& ends);

  const BatchFormat& format_;
  int64_t samples_, width_, row_length_;
  int64_t num_pairs_ = 0;
  uint8_t* buffer_ = nullptr;
  Layout layout_;
  bool wants_documents_;
  std::vector<int64_t> spare_targets_, spare_mask_, spare_branches_;
};

// Makes a batch of samples that the user's own code has changed.
class AssembleJob : public TokenJob {
 public:
  // The first five are [samples, width] arrays. branch_ids is null unless the samples hold pairs.
  struct Inputs {
    const int64_t *input_ids, *targets, *attention_mask, *document_ids, *branch_ids;
    const int64_t *source_ids, *sample_ids, *seeds;
    const bool *bad, *hidden;
  };

  AssembleJob(const BatchFormat& format, int64_t samples, int64_t width, Inputs inputs)
      : TokenJob(format, samples, width), inputs_(inputs) {}

 protected:
  void run() override;

 private:
  Inputs inputs_;
};

}  // namespace shardfeed
