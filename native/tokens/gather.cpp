#include "tokens/gather.h"

#include <algorithm>

#include "core/errors.h"

namespace shardfeed {
namespace {

constexpr int64_t kNearEdges = 7;     // of excluded stretches, after the one that a directory gives
constexpr int64_t kLongStretch = 64;  // tokens

// Ends the work on one sample, which then becomes a blank row.
struct BadSample {
  std::string message;
};

int64_t round_up(int64_t count, int64_t multiple) {
  return multiple == 1 ? count : (count + multiple - 1) / multiple * multiple;
}

bool rises_to(const int64_t* firsts, int64_t count, int64_t total) {
  return firsts[0] == 0 && firsts[count] == total &&
         std::adjacent_find(firsts, firsts + count + 1, std::greater_equal<>()) ==
             firsts + count + 1;
}

// The tokens that a piece's ranges hold.
int64_t checked_length(const GatherPlan& plan, int64_t piece) {
  require(static_cast<uint64_t>(plan.shard[piece]) < plan.spec->shards.size(),
          "a piece names no shard");
  const ShardRule& rule = plan.spec->shards[plan.shard[piece]];
  const int64_t* const size = plan.ranges->size;
  const int64_t end = plan.first_range[piece + 1];
  int64_t tokens = 0;
  for (int64_t i = plan.first_range[piece]; i < end; ++i) {
    const int64_t count = rule.type.count_in(size[i]);
    require(count * rule.type.width == size[i], "a range must hold whole tokens");
    if (rule.mask_width)
      require(++i < end && size[i] == count * rule.mask_width, "a range of ids lacks its mask");
    for (int64_t entry_size : plan.spec->format->entry_sizes)
      require(++i < end && size[i] == count * entry_size, "a range of ids lacks a column");
    tokens += count;
  }
  return tokens;
}

// `bytes` themselves, or a copy of them in `spare` if they are not aligned for their type.
Tokens aligned(const uint8_t* bytes, int64_t size, TokenType type, std::vector<uint8_t>& spare) {
  if (reinterpret_cast<uintptr_t>(bytes) & (type.width - 1)) {
    spare.assign(bytes, bytes + size);
    bytes = spare.data();
  }
  return {bytes, type.count_in(size), type};
}

int64_t checked_count(const GatherPlan& plan, int64_t begin, int64_t end) {
  require(0 <= begin && begin <= end && end <= plan.samples, "the samples lie outside the plan");
  return end - begin;
}

}  // namespace

void GatherSpec::check() const {
  require(paths.size() == shards.size(), "there must be one path a shard");
  for (const SourceRule& rule : sources) {
    require(rule.vocab_size >= 0, "vocab_size is negative");
    require(rule.document_multiple > 0 && format->seq_len % rule.document_multiple == 0,
            "document_multiple must divide seq_len");
    if (rule.excluded_table == -1) continue;
    const auto table = static_cast<uint64_t>(rule.excluded_table);
    require(table < tables.size() && table + 1 < tables.size() &&
                tables[table + 1].end - tables[table + 1].begin > 1,
            "a rule names no tables of excluded stretches");
    require(rule.excluded_shift >= 0 && rule.excluded_shift < 63, "a shift is out of range");
  }
  for (const ShardRule& rule : shards) {
    require(rule.type.valid(), "a token's width must be 1, 2, 4 or 8");
    require(!rule.mask_width || TokenType{rule.mask_width, 1}.valid(),
            "a mask's width must be 1, 2, 4 or 8");
    require(rule.cuts >= Cuts::none && rule.cuts <= Cuts::table, "a rule names no kind of cut");
    require(rule.cuts != Cuts::every || rule.cut_value > 0, "a stored row must hold tokens");
    require(rule.cuts != Cuts::table || static_cast<uint64_t>(rule.cut_value) < tables.size(),
            "a rule names no table");
  }
}

void GatherPlan::check() const {
  require(rises_to(first_piece, samples, pieces), "first_piece must rise to the number of pieces");
  require(rises_to(first_range, pieces, ranges->count),
          "first_range must rise to the number of ranges");
  const BatchFormat& format = *spec->format;
  require(format.has_pairs == (parts != nullptr), "pairs, and only they, need their parts");
  for (int64_t sample = 0; sample < samples; ++sample) {
    require(static_cast<uint64_t>(source[sample]) < spec->sources.size(),
            "a sample names no source");
    const SourceRule& rule = spec->sources[source[sample]];
    require(!format.pads_left || first_piece[sample + 1] - first_piece[sample] == 1,
            "a sample that is padded on the left must be one piece");
    int64_t room = format.seq_len;
    for (int64_t i = first_piece[sample]; i < first_piece[sample + 1]; ++i) {
      require(start[i] >= 0, "a piece starts before its file");
      require(placed[i] >= 0 && placed[i] <= room, "a sample's pieces must fit in it");
      require(placed[i] <= checked_length(*this, i),
              "a piece places more tokens than its ranges hold");
      require(format.segments.empty() || (placed[i] == format.seq_len && !rule.trims),
              "a sample with segments must be one whole piece");
      room -= round_up(placed[i], rule.document_multiple);
    }
  }
}

GatherJob::GatherJob(const GatherPlan& plan, int64_t begin, int64_t end, int64_t width)
    : TokenJob(*plan.spec->format, checked_count(plan, begin, end), width),
      plan_(plan),
      spec_(*plan.spec),
      begin_(begin) {}

void GatherJob::run() {
  RangeReader reader(*plan_.ranges, first_range(0), first_range(samples()),
                     RangeReader::Access::in_place);
  gather(reader);
  reader.finish();  // a file that has changed is an error, and explains any bad sample
}

int64_t GatherJob::first_range(int64_t sample) const {
  return plan_.first_range[plan_.first_piece[begin_ + sample]];
}

void GatherJob::gather(RangeReader& reader) {
  for (int64_t i = plan_.first_piece[begin_]; i < plan_.first_piece[begin_ + samples()]; ++i)
    __builtin_prefetch(&spec_.shards[plan_.shard[i]]);  // there may be thousands
  // A range's pages must be looked up before they can be read, and look-ups in a row overlap.
  for (int64_t i = first_range(0), end = first_range(samples()); i < end; ++i)
    if (const uint8_t* const bytes = reader.address_of(i)) {
      __builtin_prefetch(bytes, 0, 2);
      __builtin_prefetch(bytes + plan_.ranges->size[i], 0, 2);
    }
  find_excluded();
  for (int64_t sample = 0; sample < samples(); ++sample) gather_sample(reader, sample, false);
  if (!format().pair_halves || bad_rows.empty()) return;

  // Half a pair is of no use. The loader knows a pair by its first half.
  const int64_t pairs = samples() / 2;
  std::vector<bool> bad(pairs);
  for (auto& [sample, message] : bad_rows) bad[sample %= pairs] = true;
  restart();
  for (int64_t sample = 0; sample < samples(); ++sample)
    gather_sample(reader, sample, bad[sample % pairs]);
}

// Finds, for each piece, a place in the table of excluded stretches that is at most a few entries
// before its own. The tables may be large, so all the job's look-ups are asked for at once.
void GatherJob::find_excluded() {
  const auto excludes = [&](int64_t source) { return spec_.sources[source].excluded_table >= 0; };
  if (std::none_of(plan_.source + begin_, plan_.source + begin_ + samples(), excludes)) return;
  const int64_t first = plan_.first_piece[begin_];
  next_edge_.resize(plan_.first_piece[begin_ + samples()] - first);
  const auto look_up = [&](auto find) {
    for (int64_t at = begin_; at < begin_ + samples(); ++at) {
      const SourceRule& rule = spec_.sources[plan_.source[at]];
      if (rule.excluded_table < 0) continue;
      for (int64_t piece = plan_.first_piece[at]; piece < plan_.first_piece[at + 1]; ++piece)
        next_edge_[piece - first] = find(rule, piece);
    }
  };
  const auto entry = [](GatherSpec::Table table, int64_t i) {
    return table.begin + std::clamp<int64_t>(i, 0, table.end - table.begin);
  };
  look_up([&](const SourceRule& rule, int64_t piece) {
    const auto [begin, end] = spec_.tables[rule.excluded_table + 1];
    const int64_t position = rule.excluded_base + plan_.position(piece);
    const int64_t* const found = entry({begin, end - 1}, position >> rule.excluded_shift);
    __builtin_prefetch(found);
    return found;
  });
  look_up([&](const SourceRule& rule, int64_t piece) {
    const int64_t* const found =
        entry(spec_.tables[rule.excluded_table], *next_edge_[piece - first]);
    __builtin_prefetch(found);
    __builtin_prefetch(found + kNearEdges);
    return found;
  });
}

// Sets hidden_ to the excluded stretches among a piece's first `count` tokens.
void GatherJob::list_hidden(int64_t piece, const SourceRule& rule, int64_t count) {
  const auto [begin, end] = spec_.tables[rule.excluded_table];
  const int64_t from = rule.excluded_base + plan_.position(piece);
  const int64_t* edge = next_edge_[piece - plan_.first_piece[begin_]];
  if (end - edge > kNearEdges && edge[kNearEdges] > from) {  // the usual case, with no branch
    int64_t passed = 0;
    for (int64_t i = 0; i < kNearEdges; ++i) passed += edge[i] <= from;
    edge += passed;
  } else {
    int64_t step = kNearEdges;  // a search of all the rest would miss the cache at every step
    for (; end - edge > step && edge[step] <= from; step *= 2) edge += step;
    edge = std::upper_bound(edge, edge + std::min<int64_t>(step, end - edge), from);
  }
  for (edge -= (edge - begin) % 2; end - edge > 1 && edge[0] < from + count; edge += 2)
    hidden_.emplace_back(std::max(edge[0], from) - from,
                         std::clamp(edge[1], std::max(edge[0], from), from + count) - from);
}

void GatherJob::gather_sample(RangeReader& reader, int64_t sample, bool bad) {
  const int64_t at = begin_ + sample;
  Sample out{spec_.sources[plan_.source[at]], sample,
             part_of(kInputIds, sample),      targets_of(sample),
             attention_mask_of(sample),       branches_of(sample)};
  if (!bad) try {
      for (int64_t piece = plan_.first_piece[at]; piece < plan_.first_piece[at + 1]; ++piece)
        place_piece(reader, piece, out);
      if (wants_documents()) cuts_.push_back(out.column);
      pad(out, width());
    } catch (BadSample& fault) {
      bad_rows.emplace_back(sample, std::move(fault.message));
      bad = true;
    }
  const int64_t id = plan_.sample_ids[at];
  if (id >= 0 && !bad) excluded += out.hidden;
  const SampleFacts facts{
      plan_.source_ids[at],     plan_.scores_fillers ? 0 : id, plan_.seeds[at], out.tokens, bad,
      out.hidden && !out.tokens};
  complete(sample, facts, cuts_);
}

void GatherJob::place_piece(RangeReader& reader, int64_t piece, Sample& out) {
  const SourceRule& rule = out.rule;
  hidden_.clear();
  if (rule.excluded_table >= 0)
    list_hidden(piece, rule, plan_.placed[piece] + !rule.whole_documents);
  const bool is_hidden =
      !hidden_.empty() && hidden_[0].first == 0 && hidden_[0].second >= plan_.placed[piece];
  Tokens ids{nullptr, plan_.placed[piece], {}};
  if (!is_hidden || rule.trims) ids = read_ids(reader, piece);
  if (rule.trims)
    ids.count = std::min(ids.count, without_trailing(ids, rule.stored_pad).count + rule.trims - 1);
  const int64_t placed = std::min(plan_.placed[piece], ids.count);
  if (placed == 0) return;
  ids.count = std::min(ids.count, placed + 1);
  if (!hidden_.empty() && hidden_.back().first >= ids.count) hidden_.pop_back();  // not read

  const int64_t columns = round_up(placed, rule.document_multiple);
  require(columns <= width() - out.column, "a sample's pieces must fit in the batch's width");
  if (format().pads_left) pad(out, width() - columns);
  const int64_t column = out.column;

  if (is_hidden) {
    if (wants_documents()) cuts_.push_back(column);
    out.hidden += placed;
    return pad(out, column + columns);
  }
  if (rule.vocab_size) check_ids(piece, ids, rule.vocab_size);

  if (plan_.ranges_per_run(piece) > 1) prefetch(reader, plan_.first_range[piece] + 1);
  if (out.attention_mask) fill(out.attention_mask + column, placed, 1);
  if (out.branches) fill(out.branches + column, placed, plan_.parts[piece].branch);
  // Excluded stretches are passed over if they are long, but a mask is applied to all the ids.
  int64_t first = 0;
  const bool masked = spec_.shards[plan_.shard[piece]].mask_width != 0;
  for (const auto& [begin, end] : hidden_)
    if (!masked && std::min(end, placed) - begin >= kLongStretch) {
      widen_between(ids, first, std::max(first, begin), out, nullptr);
      first = std::min(end, placed);
    }
  widen_between(ids, first, placed, out, reader.address_of(plan_.first_range[piece + 1]));
  if (wants_documents()) find_cuts(piece, ids.slice(0, placed), column);  // they are cached now
  if (out.targets) score(reader, piece, ids, placed, out);
  copy_entries(reader, piece, placed, out);
  out.column += placed;
  out.tokens += placed;

  for (auto [begin, end] : hidden_) {
    begin = std::min(begin, placed), end = std::min(end, placed);
    if (out.targets && begin > 0) out.targets[column + begin - 1] = kIgnored;
    blank(out, column + begin, column + end);
    out.tokens -= end - begin;
    out.hidden += end - begin;
  }
  pad(out, column + columns);
}

// Writes the inputs and the shifted ids of a piece's tokens from `begin` to before `end`.
void GatherJob::widen_between(Tokens ids, int64_t begin, int64_t end, const Sample& out,
                              const uint8_t* upcoming) const {
  if (begin == end) return;
  ids = ids.slice(begin, std::min(end + 1, ids.count));
  const int64_t count = end - begin, column = out.column + begin;
  if (out.inputs && out.targets)
    widen_shifted(ids, count, out.inputs + column, out.targets + column, upcoming);
  else if (out.inputs)
    widen(ids.slice(0, count), out.inputs + column);
  else if (out.targets)
    widen(ids.slice(1, ids.count), out.targets + column);
}

// An excluded document may well be a damaged one, so its ids are not checked.
void GatherJob::check_ids(int64_t piece, Tokens ids, int64_t vocab_size) const {
  for (size_t i = 0; i <= hidden_.size(); ++i) {
    const int64_t begin = i ? std::min(hidden_[i - 1].second, ids.count) : 0;
    const int64_t end = i < hidden_.size() ? std::min(hidden_[i].first, ids.count) : ids.count;
    if (const int64_t bad = find_outside(ids.slice(begin, std::max(begin, end)), vocab_size);
        bad >= 0)
      reject(piece, begin + bad,
             "has the id " + std::to_string(ids[begin + bad]) + ", but vocab_size is " +
                 std::to_string(vocab_size) + ". Check vocab_size, dtype and the file.");
  }
}

void GatherJob::copy_entries(RangeReader& reader, int64_t piece, int64_t placed,
                             const Sample& out) {
  const auto& sizes = format().entry_sizes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t stride = plan_.ranges_per_run(piece);
    uint8_t* to = entries_of(i, out.number) + out.column * sizes[i];
    int64_t range = plan_.first_range[piece] + stride - static_cast<int64_t>(sizes.size() - i);
    for (int64_t left = placed * sizes[i]; left > 0; range += stride) {
      const int64_t size = std::min(left, plan_.ranges->size[range]);
      to = std::copy_n(reader.read(range), size, to);
      left -= size;
    }
  }
}

// Turns the piece's shifted ids into its targets: applies its mask, closes it and its segments.
void GatherJob::score(RangeReader& reader, int64_t piece, Tokens ids, int64_t placed, Sample& out) {
  int64_t* const targets = out.targets + out.column;
  const bool masked = spec_.shards[plan_.shard[piece]].mask_width != 0;
  bool first_learnt = true;
  if (masked) {
    const int64_t first_id = ids[0];  // reading the mask invalidates `ids`
    first_learnt = apply_mask(piece, read_mask(reader, piece, ids.count), first_id, targets);
  }
  // A closing target is scored if its own token is learnt, which the target before it shows.
  const auto close = [&](int64_t last) {
    const bool learnt = !masked || (last == 0 ? first_learnt : targets[last - 1] != kIgnored);
    targets[last] = learnt ? out.rule.closing : kIgnored;
  };
  if (ids.count == placed) close(placed - 1);
  const auto& segments = format().segments;
  for (size_t i = segments.size(); i-- > 1;) close(segments[i] - 1);  // so from right to left
  if (!segments.empty()) fill(targets, segments.front(), kIgnored);
  if (plan_.parts && plan_.parts[piece].prompt > 0)
    fill(targets, std::min(plan_.parts[piece].prompt - 1, placed), kIgnored);
}

// A piece of several runs is copied together, and its mask too, as ranges are read in order.
Tokens GatherJob::read_ids(RangeReader& reader, int64_t piece) {
  const ShardRule& rule = spec_.shards[plan_.shard[piece]];
  const int64_t first = plan_.first_range[piece], end = plan_.first_range[piece + 1];
  const int64_t* const size = plan_.ranges->size;
  const int64_t stride = plan_.ranges_per_run(piece);
  if (end - first == stride)
    return aligned(reader.read(first), size[first], rule.type, joined_ids_);

  joined_ids_.clear();
  joined_mask_.clear();
  const auto append = [&](std::vector<uint8_t>& joined, int64_t range) {
    const uint8_t* const bytes = reader.read(range);
    joined.insert(joined.end(), bytes, bytes + size[range]);
  };
  for (int64_t i = first; i < end; i += stride) {
    append(joined_ids_, i);
    if (rule.mask_width) append(joined_mask_, i + 1);
  }
  return {joined_ids_.data(), rule.type.count_in(joined_ids_.size()), rule.type};
}

// The first `count` entries of the mask of the piece that read_ids() has just read.
Tokens GatherJob::read_mask(RangeReader& reader, int64_t piece, int64_t count) {
  const TokenType type{spec_.shards[plan_.shard[piece]].mask_width, true};
  const int64_t range = plan_.first_range[piece] + 1;
  if (plan_.first_range[piece + 1] >= range + plan_.ranges_per_run(piece))
    return {joined_mask_.data(), count, type};
  return aligned(reader.read(range), plan_.ranges->size[range], type, joined_mask_).slice(0, count);
}

// Masks the targets of a piece's tokens, and returns whether its first token is learnt.
bool GatherJob::apply_mask(int64_t piece, Tokens mask, int64_t first_id, int64_t* targets) const {
  const Tokens following = mask.slice(1, mask.count);
  if (!spec_.shards[plan_.shard[piece]].mask_labels) {
    replace_where_zero(following, kIgnored, targets);
    return mask[0] != 0;
  }
  const bool first_fits = mask[0] == kIgnored || mask[0] == first_id;
  const int64_t bad = first_fits ? 1 + find_mismatch(following, targets, kIgnored) : 0;
  if (bad < mask.count)
    reject(piece, bad,
           "has the id " + std::to_string(bad ? targets[bad - 1] : first_id) + " but the label " +
               std::to_string(mask[bad]) +
               ". A label must be -100 or its own token: labels that are shifted already would be "
               "shifted twice. Write them unshifted, or name another column with mask=.");
  widen(following, targets);
  return mask[0] != kIgnored;
}

void GatherJob::find_cuts(int64_t piece, Tokens tokens, int64_t column) {
  const ShardRule& rule = spec_.shards[plan_.shard[piece]];
  cuts_.push_back(column);
  switch (rule.cuts) {
    case Cuts::none:
      return;
    case Cuts::after_id:
      return find_all(tokens, rule.cut_value, column + 1, cuts_);
    case Cuts::before_id:
      return find_all(tokens, rule.cut_value, column, cuts_);
    case Cuts::every:
      for (int64_t i = rule.cut_value - plan_.start[piece] % rule.cut_value; i < tokens.count;
           i += rule.cut_value)
        cuts_.push_back(column + i);
      return;
    case Cuts::table:
      const auto [begin, end] = spec_.tables[rule.cut_value];
      const int64_t from = plan_.position(piece);
      for (auto* start = std::upper_bound(begin, end, from);
           start != end && *start > from && *start - from < tokens.count; ++start)
        cuts_.push_back(column + (*start - from));
  }
}

// Asks for the start of a range, which then arrives while other work is done.
void GatherJob::prefetch(const RangeReader& reader, int64_t range) const {
  const uint8_t* const bytes = reader.address_of(range);
  const int64_t size = bytes ? std::min<int64_t>(plan_.ranges->size[range], 2048) : 0;
  for (int64_t i = 0; i < size; i += 64) __builtin_prefetch(bytes + i, 0, 2);
}

// Makes padding of the sample's columns from `begin` to before `end`.
void GatherJob::blank(const Sample& out, int64_t begin, int64_t end) const {
  const int64_t count = end - begin;
  if (out.inputs) fill(out.inputs + begin, count, out.rule.pad_id);
  if (out.targets) fill(out.targets + begin, count, kIgnored);
  if (out.attention_mask) fill(out.attention_mask + begin, count, 0);
  if (out.branches) fill(out.branches + begin, count, kPrompt);
  const auto& sizes = format().entry_sizes;
  for (size_t i = 0; i < sizes.size(); ++i)
    std::fill_n(entries_of(i, out.number) + begin * sizes[i], count * sizes[i], 0);
}

// Pads the sample up to the column `end`.
void GatherJob::pad(Sample& out, int64_t end) const {
  if (end > out.column) blank(out, out.column, end);
  out.column = end;
}

void GatherJob::reject(int64_t piece, int64_t place, const std::string& fault) const {
  if (plan_.parts && place >= plan_.parts[piece].prompt) place += plan_.parts[piece].gap;
  throw BadSample{spec_.paths[plan_.shard[piece]] + ": the token at offset " +
                  std::to_string(plan_.start[piece] + place) + " " + fault};
}

GatherBundle::GatherBundle(const GatherPlan& plan, const std::vector<int64_t>& bounds) {
  require(bounds.size() > 1, "a bundle needs a batch");
  for (size_t i = 1; i < bounds.size(); ++i)
    size_ +=
        batches_.emplace_back(plan, bounds[i - 1], bounds[i], plan.spec->format->seq_len).size();
}

void GatherBundle::write_to(uint8_t* buffer) {
  for (GatherJob& batch : batches_) {
    batch.write_to(buffer);
    buffer += batch.size();
  }
}

void GatherBundle::run() {
  const GatherJob &first = batches_.front(), &last = batches_.back();
  RangeReader reader(*first.plan_.ranges, first.first_range(0), last.first_range(last.samples()),
                     RangeReader::Access::in_place);
  for (GatherJob& batch : batches_) {
    batch.gather(reader);
    for (auto& [sample, message] : batch.bad_rows)
      bad_rows.emplace_back(batch.begin_ - first.begin_ + sample, std::move(message));
  }
  reader.finish();
}

}  // namespace shardfeed
