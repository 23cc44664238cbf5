#include "tokens/gather.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/errors.h"

namespace shardfeed {
namespace {

constexpr int64_t kIgnored = -100;
constexpr int64_t kLargestBatch = std::numeric_limits<int32_t>::max();  // for cu_seqlens' sake

}  // namespace

void GatherSpec::check() const {
  require(seq_len > 0 && seq_len <= kLargestBatch, "seq_len is out of range");
  for (const FileRule& rule : rules) {
    require(rule.type.valid(), "a token's width must be 1, 2, 4 or 8");
    require(rule.data_offset >= 0 && rule.vocab_size >= 0, "a rule holds a negative size");
    require(rule.cuts >= Cuts::none && rule.cuts <= Cuts::table, "a rule names no kind of cut");
    require(rule.cuts != Cuts::every || rule.mark > 0, "a stored row must hold tokens");
    require(rule.cuts != Cuts::table || static_cast<uint64_t>(rule.mark) < tables.size(),
            "a rule names no table");
  }
  int64_t previous = -1;
  for (int64_t start : segments) {
    require(start > previous && start < seq_len, "segments must rise, and start inside a row");
    previous = start;
  }
  require(!wanted[kSegmentTargets] || !segments.empty(), "segment_targets needs segments");
}

Layout GatherSpec::layout(int64_t rows) const {
  require(rows >= 0 && rows <= kLargestBatch / seq_len, "a batch must hold under 2^31 tokens");
  Layout layout{};
  for (int output = 0; output < kOutputs; ++output) {
    layout.offset[output] = wanted[output] ? layout.size : -1;
    if (!wanted[output]) continue;
    int64_t bytes = rows * seq_len * 8;
    if (output == kSegmentTargets) bytes = rows * (seq_len - segments.front()) * 8;
    if (output == kSourceIds || output == kSampleIds) bytes = rows * 8;
    if (output == kCuSeqlens) bytes = (rows * seq_len + 1) * 4;
    layout.size += (bytes + 63) / 64 * 64;
  }
  return layout;
}

void GatherPlan::check() const {
  require(static_cast<int64_t>(spec->rules.size()) == ranges->files->size(),
          "there must be one rule a file");
  require(first_piece[0] == 0 && first_piece[rows] == ranges->count &&
              std::is_sorted(first_piece, first_piece + rows + 1),
          "first_piece must rise from 0 to the number of ranges");
  for (int64_t row = 0; row < rows; ++row) {
    require(first_piece[row] < first_piece[row + 1], "a row must have a piece");
    int64_t room = spec->seq_len;
    for (int64_t i = first_piece[row]; i < first_piece[row + 1]; ++i) {
      require(placed[i] >= 0 && placed[i] <= room, "a row's pieces must fit in it");
      require(placed[i] * spec->rules[ranges->file[i]].type.width <= ranges->size[i],
              "a piece places more tokens than its range holds");
      room -= placed[i];
    }
  }
}

GatherJob::GatherJob(const GatherPlan& plan, int64_t begin, int64_t end, uint8_t* buffer,
                     int64_t size)
    : plan_(plan), spec_(*plan.spec), begin_(begin), buffer_(buffer) {
  require(0 <= begin && begin <= end && end <= plan.rows, "the rows lie outside the plan");
  rows_ = end - begin;
  layout_ = spec_.layout(rows_);
  require(size >= layout_.size, "the buffer is too small");
  require(reinterpret_cast<uintptr_t>(buffer) % 8 == 0, "the buffer is not aligned");
  const auto& wanted = spec_.wanted;
  wants_documents_ = wanted[kPositionIds] || wanted[kDocumentIds] || wanted[kCuSeqlens];
  capacity = rows_ * spec_.seq_len;
}

template <class T>
T* GatherJob::array(Output output) const {
  const int64_t offset = layout_.offset[output];
  return offset < 0 ? nullptr : reinterpret_cast<T*>(buffer_ + offset);
}

int64_t* GatherJob::row_of(Output output, int64_t row) const {
  int64_t* const first = array(output);
  return first ? first + row * spec_.seq_len : nullptr;
}

void GatherJob::run() {
  const auto& wanted = spec_.wanted;
  std::vector<int64_t> spare;
  if (!wanted[kTargets] && (wanted[kLabels] || wanted[kSegmentTargets] || spec_.counts_targets)) {
    spare.resize(spec_.seq_len);
    spare_targets_ = spare.data();
  }
  if (auto* out = array(kSourceIds)) std::copy_n(plan_.source_ids + begin_, rows_, out);
  if (auto* out = array(kSampleIds)) std::copy_n(plan_.sample_ids + begin_, rows_, out);
  if (auto* out = array<int32_t>(kCuSeqlens)) out[0] = 0;

  RangeReader reader(*plan_.ranges, plan_.first_piece[begin_], plan_.first_piece[begin_ + rows_]);
  for (int64_t row = 0; row < rows_; ++row) gather_row(reader, row);
  reader.finish();
}

void GatherJob::gather_row(RangeReader& reader, int64_t row) {
  const int64_t first = plan_.first_piece[begin_ + row], last = plan_.first_piece[begin_ + row + 1];
  const bool real = plan_.sample_ids[begin_ + row] >= 0;
  const FileRule& rule = spec_.rules[plan_.ranges->file[first]];  // a row has one source
  int64_t* const inputs = row_of(kInputIds, row);
  int64_t* const targets = spare_targets_ ? spare_targets_ : row_of(kTargets, row);

  int64_t column = 0;
  cuts_.clear();
  for (int64_t piece = first; piece < last; ++piece) {
    const Tokens stored = read_piece(reader, piece);
    const int64_t placed = std::min(plan_.placed[piece], stored.count);
    if (placed == 0) continue;
    if (inputs) widen(stored.slice(0, placed), inputs + column);
    if (targets) {
      widen(stored.slice(1, stored.count), targets + column);
      if (stored.count == placed) targets[column + placed - 1] = rule.closing;
    }
    if (wants_documents_) find_cuts(piece, stored.slice(0, placed), column);
    column += placed;
  }

  const int64_t counted = real ? column : 0;
  used += counted;
  if (inputs) fill(inputs + column, spec_.seq_len - column, rule.pad_id);
  if (int64_t* const mask = row_of(kAttentionMask, row)) {
    fill(mask, counted, 1);
    fill(mask + counted, spec_.seq_len - counted, 0);
  }
  if (targets) {
    fill(targets + counted, spec_.seq_len - counted, kIgnored);
    score(row, targets, real ? rule.closing : kIgnored);
  }
  if (wants_documents_) {
    cuts_.insert(cuts_.end(), {column, spec_.seq_len});
    number_documents(row);
  }
}

// The tokens that a piece places, and the one after them if there is one.
Tokens GatherJob::read_piece(RangeReader& reader, int64_t piece) const {
  const Ranges& ranges = *plan_.ranges;
  const FileRule& rule = spec_.rules[ranges.file[piece]];
  Tokens tokens{reader.read(piece), ranges.size[piece] / rule.type.width, rule.type};
  if (rule.trims) tokens = without_trailing(tokens, rule.stored_pad);
  tokens.count = std::min(tokens.count, plan_.placed[piece] + 1);

  const int64_t bad = rule.vocab_size ? find_outside(tokens, rule.vocab_size) : -1;
  if (bad < 0) return tokens;
  reader.finish();  // a file that has changed is the better explanation
  throw DataError(ranges.path(piece) + ": the token at offset " +
                  std::to_string(place_in_file(piece) + bad) + " has the id " +
                  std::to_string(tokens[bad]) + ", but vocab_size is " +
                  std::to_string(rule.vocab_size) + ". Check vocab_size, dtype and the file.");
}

int64_t GatherJob::place_in_file(int64_t piece) const {
  const FileRule& rule = spec_.rules[plan_.ranges->file[piece]];
  return (plan_.ranges->offset[piece] - rule.data_offset) / rule.type.width;
}

void GatherJob::find_cuts(int64_t piece, Tokens tokens, int64_t column) {
  const FileRule& rule = spec_.rules[plan_.ranges->file[piece]];
  cuts_.push_back(column);
  switch (rule.cuts) {
    case Cuts::none:
      return;
    case Cuts::after_id:
      return find_all(tokens, rule.mark, column + 1, cuts_);
    case Cuts::before_id:
      return find_all(tokens, rule.mark, column, cuts_);
    case Cuts::every:
      for (int64_t i = rule.mark - place_in_file(piece) % rule.mark; i < tokens.count;
           i += rule.mark)
        cuts_.push_back(column + i);
      return;
    case Cuts::table:
      const auto [begin, end] = spec_.tables[rule.mark];
      const int64_t from = rule.table_base + place_in_file(piece);
      for (auto* start = std::upper_bound(begin, end, from);
           start != end && *start > from && *start - from < tokens.count; ++start)
        cuts_.push_back(column + (*start - from));
  }
}

// Applies the segments to a row's targets, and derives what follows from them.
void GatherJob::score(int64_t row, int64_t* targets, int64_t closing) {
  const int64_t width = spec_.seq_len;
  const auto& starts = spec_.segments;
  if (!starts.empty()) fill(targets, starts.front(), kIgnored);
  for (size_t i = 0; i < starts.size(); ++i) {
    const int64_t start = starts[i], end = i + 1 < starts.size() ? starts[i + 1] : width;
    targets[end - 1] = closing;
    if (int64_t* const out = array(kSegmentTargets))
      std::copy(targets + start, targets + end,
                out + rows_ * (start - starts.front()) + row * (end - start));
  }

  int64_t* const labels = row_of(kLabels, row);
  if (labels) {
    labels[0] = kIgnored;
    std::copy_n(targets, width - 1, labels + 1);
  }
  if (spec_.counts_targets)
    num_targets += count_unequal(labels && spare_targets_ ? labels : targets, width, kIgnored);
}

void GatherJob::number_documents(int64_t row) {
  int64_t* const positions = row_of(kPositionIds, row);
  int64_t* const documents = row_of(kDocumentIds, row);
  int32_t* const ends = array<int32_t>(kCuSeqlens);
  int64_t start = 0, number = 0;
  for (int64_t end : cuts_) {
    if (end <= start) continue;
    if (positions) count_up(positions + start, end - start);
    if (documents) fill(documents + start, end - start, number++);
    if (ends) ends[++num_sequences] = static_cast<int32_t>(row * spec_.seq_len + end);
    max_seqlen = std::max(max_seqlen, end - start);
    start = end;
  }
}

}  // namespace shardfeed
