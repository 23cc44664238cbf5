#include "tokens/fields.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"
#include "tokens/token_loops.h"

namespace shardfeed {
namespace {

constexpr int64_t kLargestBatch = std::numeric_limits<int32_t>::max();  // for cu_seqlens' sake
constexpr int64_t kLargestEntry = 1 << 24;  // bytes. These two keep a batch's size within int64
constexpr size_t kMostColumns = 128;

int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

int64_t bytes_of(Output output, const BatchFormat& format, int64_t samples, int64_t width) {
  const int64_t tokens = samples * width, rows = samples * format.rows_per_sample();
  switch (output) {
    case kSegmentTargets:
      return (tokens - samples * format.segments.front()) * 8;
    case kSourceIds:
    case kSampleIds:
    case kSeeds:
      return rows * 8;
    case kScored:
      return rows;
    case kCuSeqlens:
    case kSeqLengths:
      return (tokens + 1) * 4;
    default:
      return tokens * 8;
  }
}

}  // namespace

void BatchFormat::check() const {
  require(seq_len > 0 && seq_len <= kLargestBatch, "seq_len is out of range");
  require(row_length > 0 && seq_len % row_length == 0, "row_length must divide seq_len");
  int64_t previous = -1;
  for (int64_t start : segments) {
    require(start > previous && start < seq_len, "segments must rise, and start inside a row");
    previous = start;
  }
  require(segments.empty() || row_length == seq_len, "samples with segments cannot be cut");
  require(!wanted[kSegmentTargets] || !segments.empty(), "segment_targets needs segments");
  require(has_pairs || !(wanted[kPairIds] || wanted[kBranchIds] || pair_halves),
          "the samples hold no pairs");
  for (int64_t size : entry_sizes)
    require(size > 0 && size <= kLargestEntry, "a column's entry has an impossible size");
  require(entry_sizes.size() <= kMostColumns, "there are too many columns");
}

Layout BatchFormat::layout(int64_t samples, int64_t width) const {
  require(width == seq_len || (width > 0 && row_length == seq_len && segments.empty()),
          "these samples cannot have that width");
  require(samples >= 0 && samples <= kLargestBatch / width, "a batch must hold under 2^31 tokens");
  require(!pair_halves || samples % 2 == 0, "a pair lacks its second half");
  Layout layout{};
  for (int output = 0; output < kOutputs; ++output) {
    layout.offset[output] = wanted[output] ? layout.size : -1;
    if (wanted[output]) layout.size += whole_lines(bytes_of(Output(output), *this, samples, width));
  }
  layout.stored = layout.size;
  for (int64_t size : entry_sizes) layout.size += whole_lines(samples * width * size);
  return layout;
}

TokenJob::TokenJob(const BatchFormat& format, int64_t samples, int64_t width)
    : format_(format),
      samples_(samples),
      width_(width),
      row_length_(width / format.rows_per_sample()),
      layout_(format.layout(samples, width)) {
  const auto& wanted = format.wanted;
  wants_documents_ = wanted[kPositionIds] || wanted[kDocumentIds] || wanted[kCuSeqlens] ||
                     wanted[kSeqLengths] || format.has_pairs;
  capacity = samples * width;
}

void TokenJob::write_to(uint8_t* buffer) {
  buffer_ = buffer;
  if (auto* ends = array<int32_t>(kCuSeqlens)) ends[0] = 0;
}

void TokenJob::restart() {
  num_sequences = max_seqlen = num_targets = num_pairs_ = used = excluded = 0;
}

uint8_t* TokenJob::entries_of(size_t column, int64_t sample) const {
  uint8_t* first = buffer_ + layout_.stored;
  for (size_t i = 0; i < column; ++i) first += whole_lines(capacity * format_.entry_sizes[i]);
  return first + sample * width_ * format_.entry_sizes[column];
}

template <class T>
T* TokenJob::array(Output output) const {
  const int64_t offset = layout_.offset[output];
  return offset < 0 ? nullptr : reinterpret_cast<T*>(buffer_ + offset);
}

int64_t* TokenJob::part_of(Output output, int64_t sample) const {
  int64_t* const first = array(output);
  return first ? first + sample * width_ : nullptr;
}

int64_t* TokenJob::targets_of(int64_t sample) {
  const auto& wanted = format_.wanted;
  if (wanted[kTargets]) return part_of(kTargets, sample);
  if (!wanted[kLabels] && !wanted[kSegmentTargets] && !wanted[kCompletionMask] &&
      !format_.counts_targets)
    return nullptr;
  spare_targets_.resize(width_);
  return spare_targets_.data();
}

int64_t* TokenJob::attention_mask_of(int64_t sample) {
  if (format_.wanted[kAttentionMask]) return part_of(kAttentionMask, sample);
  if (!format_.wanted[kSeqLengths] && !format_.has_pairs) return nullptr;
  spare_mask_.resize(width_);
  return spare_mask_.data();
}

int64_t* TokenJob::branches_of(int64_t sample) {
  if (format_.wanted[kBranchIds]) return part_of(kBranchIds, sample);
  if (!format_.has_pairs) return nullptr;
  spare_branches_.resize(width_);
  return spare_branches_.data();
}

void TokenJob::complete(int64_t sample, const SampleFacts& facts, std::vector<int64_t>& cuts) {
  if (facts.bad) cuts.clear();
  if (facts.scored())
    used += facts.tokens;
  else
    unscore(sample, facts);
  write_facts(sample, facts);
  if (const int64_t* const targets = targets_of(sample)) {
    write_labels(sample, targets);
    write_completion_mask(sample, targets);
    write_segments(sample, targets);
    const bool only_labels = format_.wanted[kLabels] && !format_.wanted[kTargets];
    if (format_.counts_targets)
      num_targets +=
          count_unequal(only_labels ? part_of(kLabels, sample) : targets, width_, kIgnored);
  }
  if (wants_documents_) {
    for (int64_t end = row_length_; end <= width_; end += row_length_) cuts.push_back(end);
    if (format_.rows_per_sample() > 1) std::sort(cuts.begin(), cuts.end());
    write_sequences(sample, cuts);
    if (format_.has_pairs) write_pairs(sample, facts.scored(), cuts);
  }
  cuts.clear();
}

// A bad sample becomes zeros. Each of its rows keeps one token, as attention needs one to look at.
void TokenJob::unscore(int64_t sample, const SampleFacts& facts) {
  if (auto* inputs = part_of(kInputIds, sample); inputs && facts.bad) fill(inputs, width_, 0);
  if (auto* targets = targets_of(sample)) fill(targets, width_, kIgnored);
  if (auto* branches = branches_of(sample)) fill(branches, width_, kPrompt);
  for (size_t i = 0; i < format_.entry_sizes.size(); ++i)
    std::fill_n(entries_of(i, sample), width_ * format_.entry_sizes[i], 0);
  if (auto* mask = attention_mask_of(sample)) {
    fill(mask, width_, 0);
    for (int64_t start = 0; facts.bad && start < width_; start += row_length_) mask[start] = 1;
  }
}

void TokenJob::write_facts(int64_t sample, const SampleFacts& facts) {
  const int64_t rows = format_.rows_per_sample(), first = sample * rows;
  if (auto* out = array(kSourceIds)) std::fill_n(out + first, rows, facts.source);
  if (auto* out = array(kSampleIds)) std::fill_n(out + first, rows, facts.sample);
  if (auto* out = array(kSeeds)) std::fill_n(out + first, rows, facts.seed);
  if (auto* out = array<bool>(kScored)) std::fill_n(out + first, rows, facts.scored());
}

void TokenJob::write_labels(int64_t sample, const int64_t* targets) {
  int64_t* const labels = part_of(kLabels, sample);
  if (!labels) return;
  std::copy_n(targets, width_ - 1, labels + 1);
  for (int64_t start = 0; start < width_; start += row_length_) labels[start] = kIgnored;
}

void TokenJob::write_completion_mask(int64_t sample, const int64_t* targets) {
  int64_t* const mask = part_of(kCompletionMask, sample);
  if (!mask) return;
  for (int64_t i = 1; i < width_; ++i) mask[i] = targets[i - 1] != kIgnored;
  for (int64_t start = 0; start < width_; start += row_length_) mask[start] = 0;
}

void TokenJob::write_segments(int64_t sample, const int64_t* targets) {
  int64_t* const out = array(kSegmentTargets);
  const auto& starts = format_.segments;
  for (size_t i = 0; out && i < starts.size(); ++i) {
    const int64_t start = starts[i], end = format_.segment_end(i);
    std::copy(targets + start, targets + end,
              out + samples_ * (start - starts.front()) + sample * (end - start));
  }
}

// A sequence is what attention must stay inside: a document's part of a row, or a row's padding.
void TokenJob::write_sequences(int64_t sample, const std::vector<int64_t>& ends) {
  int64_t* const positions = part_of(kPositionIds, sample);
  int64_t* const documents = part_of(kDocumentIds, sample);
  int32_t* const bounds = array<int32_t>(kCuSeqlens);
  int32_t* const lengths = array<int32_t>(kSeqLengths);
  const int64_t* const mask = attention_mask_of(sample);
  int64_t start = 0, number = 0;
  for (int64_t end : ends) {
    if (end <= start) continue;
    if (start % row_length_ == 0) number = 0;
    if (positions) count_up(positions + start, end - start);
    if (documents) fill(documents + start, end - start, number++);
    if (lengths)
      lengths[num_sequences] = static_cast<int32_t>(count_unequal(mask + start, end - start, 0));
    ++num_sequences;
    if (bounds) bounds[num_sequences] = static_cast<int32_t>(sample * width_ + end);
    max_seqlen = std::max(max_seqlen, end - start);
    start = end;
  }
}

// Each branch is a sequence, and a pair's branches rise. The positions of the answers go on from a
// prompt that they share.
void TokenJob::write_pairs(int64_t sample, bool scored, const std::vector<int64_t>& ends) {
  int64_t* const pairs = part_of(kPairIds, sample);
  int64_t* const positions = part_of(kPositionIds, sample);
  const int64_t *const branches = branches_of(sample), *const mask = attention_mask_of(sample);
  if (pairs) fill(pairs, width_, -1);
  int64_t start = 0, previous = kRejected, prompt = 0;
  for (int64_t end : ends) {
    if (!scored || end <= start) continue;
    if (const int64_t tokens = count_unequal(mask + start, end - start, 0)) {
      const int64_t branch = branches[start];
      if (branch <= previous) ++num_pairs_, prompt = 0;
      const int64_t pair = format_.pair_halves ? sample % (samples_ / 2) : num_pairs_ - 1;
      for (int64_t i = start; pairs && i < end; ++i) pairs[i] = mask[i] ? pair : -1;
      for (int64_t i = start; positions && prompt && i < end; ++i) positions[i] += prompt;
      if (branch == kPrompt) prompt = tokens;
      previous = branch;
    }
    start = end;
  }
}

void AssembleJob::run() {
  const int64_t seq_len = width();
  std::vector<int64_t> cuts;
  for (int64_t sample = 0, first = 0; sample < samples(); ++sample, first += seq_len) {
    const auto copy = [&](const int64_t* from, int64_t* to) {
      if (from && to) std::copy_n(from + first, seq_len, to);
    };
    copy(inputs_.input_ids, part_of(kInputIds, sample));
    copy(inputs_.targets, targets_of(sample));
    copy(inputs_.attention_mask, attention_mask_of(sample));
    copy(inputs_.branch_ids, branches_of(sample));
    for (int64_t i = 1; wants_documents() && i < seq_len; ++i)
      if (inputs_.document_ids[first + i] != inputs_.document_ids[first + i - 1]) cuts.push_back(i);

    const SampleFacts facts{
        inputs_.source_ids[sample], inputs_.sample_ids[sample],
        inputs_.seeds[sample],      count_unequal(inputs_.attention_mask + first, seq_len, 0),
        inputs_.bad[sample],        inputs_.hidden[sample]};
    complete(sample, facts, cuts);
    // The user's own numbers stay, unless the sample is cut into rows that each count from 0.
    if (format().rows_per_sample() == 1 && !facts.bad)
      copy(inputs_.document_ids, part_of(kDocumentIds, sample));
  }
}

}  // namespace shardfeed
