#include "tokens/fields.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"
#include "tokens/token_loops.h"

namespace shardfeed {
namespace {

constexpr int64_t kLargestBatch = std::numeric_limits<int32_t>::max();  // for cu_seqlens' sake

int64_t bytes_of(Output output, const BatchFormat& format, int64_t samples) {
  const int64_t tokens = samples * format.seq_len, rows = samples * format.rows_per_sample();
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
}

Layout BatchFormat::layout(int64_t samples) const {
  require(samples >= 0 && samples <= kLargestBatch / seq_len,
          "a batch must hold under 2^31 tokens");
  Layout layout{};
  for (int output = 0; output < kOutputs; ++output) {
    layout.offset[output] = wanted[output] ? layout.size : -1;
    if (wanted[output]) layout.size += (bytes_of(Output(output), *this, samples) + 63) / 64 * 64;
  }
  return layout;
}

TokenJob::TokenJob(uint8_t* buffer, int64_t size, const BatchFormat& format, int64_t samples)
    : format_(format), samples_(samples), buffer_(buffer), layout_(format.layout(samples)) {
  require(size >= layout_.size, "the buffer is too small");
  require(reinterpret_cast<uintptr_t>(buffer) % 8 == 0, "the buffer is not aligned");
  const auto& wanted = format.wanted;
  wants_documents_ =
      wanted[kPositionIds] || wanted[kDocumentIds] || wanted[kCuSeqlens] || wanted[kSeqLengths];
  capacity = samples * format.seq_len;
  if (auto* ends = array<int32_t>(kCuSeqlens)) ends[0] = 0;
}

template <class T>
T* TokenJob::array(Output output) const {
  const int64_t offset = layout_.offset[output];
  return offset < 0 ? nullptr : reinterpret_cast<T*>(buffer_ + offset);
}

int64_t* TokenJob::part_of(Output output, int64_t sample) const {
  int64_t* const first = array(output);
  return first ? first + sample * format_.seq_len : nullptr;
}

int64_t* TokenJob::targets_of(int64_t sample) {
  const auto& wanted = format_.wanted;
  if (wanted[kTargets]) return part_of(kTargets, sample);
  if (!wanted[kLabels] && !wanted[kSegmentTargets] && !format_.counts_targets) return nullptr;
  spare_targets_.resize(format_.seq_len);
  return spare_targets_.data();
}

int64_t* TokenJob::attention_mask_of(int64_t sample) {
  if (format_.wanted[kAttentionMask]) return part_of(kAttentionMask, sample);
  if (!format_.wanted[kSeqLengths]) return nullptr;
  spare_mask_.resize(format_.seq_len);
  return spare_mask_.data();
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
    write_segments(sample, targets);
    const bool only_labels = format_.wanted[kLabels] && !format_.wanted[kTargets];
    if (format_.counts_targets)
      num_targets += count_unequal(only_labels ? part_of(kLabels, sample) : targets,
                                   format_.seq_len, kIgnored);
  }
  if (wants_documents_) {
    for (int64_t end = format_.row_length; end <= format_.seq_len; end += format_.row_length)
      cuts.push_back(end);
    if (format_.rows_per_sample() > 1) std::sort(cuts.begin(), cuts.end());
    write_sequences(sample, cuts);
  }
  cuts.clear();
}

// A bad sample becomes zeros. Each of its rows keeps one token, as attention needs one to look at.
void TokenJob::unscore(int64_t sample, const SampleFacts& facts) {
  const int64_t seq_len = format_.seq_len;
  if (auto* inputs = part_of(kInputIds, sample); inputs && facts.bad) fill(inputs, seq_len, 0);
  if (auto* targets = targets_of(sample)) fill(targets, seq_len, kIgnored);
  if (auto* mask = attention_mask_of(sample)) {
    fill(mask, seq_len, 0);
    for (int64_t start = 0; facts.bad && start < seq_len; start += format_.row_length)
      mask[start] = 1;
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
  std::copy_n(targets, format_.seq_len - 1, labels + 1);
  for (int64_t start = 0; start < format_.seq_len; start += format_.row_length)
    labels[start] = kIgnored;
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
    if (start % format_.row_length == 0) number = 0;
    if (positions) count_up(positions + start, end - start);
    if (documents) fill(documents + start, end - start, number++);
    if (lengths)
      lengths[num_sequences] = static_cast<int32_t>(count_unequal(mask + start, end - start, 0));
    ++num_sequences;
    if (bounds) bounds[num_sequences] = static_cast<int32_t>(sample * format_.seq_len + end);
    max_seqlen = std::max(max_seqlen, end - start);
    start = end;
  }
}

void AssembleJob::run() {
  const int64_t seq_len = format().seq_len;
  std::vector<int64_t> cuts;
  for (int64_t sample = 0, first = 0; sample < samples(); ++sample, first += seq_len) {
    const auto copy = [&](const int64_t* from, int64_t* to) {
      if (to) std::copy_n(from + first, seq_len, to);
    };
    copy(inputs_.input_ids, part_of(kInputIds, sample));
    copy(inputs_.targets, targets_of(sample));
    copy(inputs_.attention_mask, attention_mask_of(sample));
    for (int64_t i = 1; wants_documents() && i < seq_len; ++i)
      if (inputs_.document_ids[first + i] != inputs_.document_ids[first + i - 1]) cuts.push_back(i);

    const SampleFacts facts{
        inputs_.source_ids[sample], inputs_.sample_ids[sample], inputs_.seeds[sample],
        count_unequal(inputs_.attention_mask + first, seq_len, 0), inputs_.bad[sample]};
    complete(sample, facts, cuts);
    // The user's own numbers stay, unless the sample is cut into rows that each count from 0.
    if (format().rows_per_sample() == 1 && !facts.bad)
      copy(inputs_.document_ids, part_of(kDocumentIds, sample));
  }
}

}  // namespace shardfeed
