// Fills a batch of tokens from pieces of shards: reads, widens, shifts, masks and finds documents.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "storage/files.h"
#include "tokens/fields.h"
#include "tokens/token_loops.h"

namespace shardfeed {

// Where documents start inside a piece. The piece's own start always counts.
enum class Cuts : int64_t {
  none,
  after_id,   // after each token that equals cut_value
  before_id,  // at each token that equals cut_value
  every,      // at the file's tokens 0, cut_value, 2 * cut_value, ...
  table,      // where the table with the number cut_value says
};

// How the pieces of one shard are read. Python writes it as a row of int64s.
struct ShardRule {
  TokenType type;
  int64_t mask_width;   // of an entry of its loss mask, in bytes; 0 if it has no mask
  int64_t mask_labels;  // whether an entry is -100 or the token's id; else it is zero or not
  Cuts cuts;
  int64_t cut_value;   // a separator's id, a stored row's length or a table's number; see Cuts
  int64_t table_base;  // the position that a table gives to the file's first token
};

// How the pieces of one source become samples. Python writes it as a row of int64s.
struct SourceRule {
  int64_t vocab_size;  // 0 if ids are not checked
  int64_t closing;     // the target of a token that nothing follows
  int64_t pad_id;
  int64_t trims;  // 1 if a trailing run of stored_pad is padding; 2 if all but its first id is
  int64_t stored_pad;
  int64_t document_multiple;  // each piece is padded to a multiple of this
  // The table of the positions where excluded stretches begin and end, or -1. The next table says
  // how many of them are at most each multiple of 2^excluded_shift.
  int64_t excluded_table;
  int64_t excluded_shift;
  int64_t excluded_base;    // the position that it gives to the source's first token
  int64_t whole_documents;  // whether no piece reaches into the next document
};

// A piece's part in a pair. Python writes it as a row of int64s.
struct PairPart {
  int64_t branch;
  int64_t prompt;  // how many of its first tokens are not scored
  int64_t gap;     // how many tokens of its file lie between those and the rest
};

// How a loader's sources are read.
struct GatherSpec {
  struct Table {  // rising values, such as the positions where documents start
    const int64_t* begin;
    const int64_t* end;
  };

  const BatchFormat* format = nullptr;
  std::vector<SourceRule> sources;
  std::vector<ShardRule> shards;
  std::vector<std::string> paths;  // of the shards, for messages
  std::vector<Table> tables;

  void check() const;
};

// The samples of some batches. A sample is pieces laid side by side, then padding. A piece is
// runs laid end to end, and a run is a range of bytes for its ids, one for its mask if its shard
// has one, and one for each stored column. A piece's first `placed` tokens are inputs, and one
// after them is the last target.
struct GatherPlan {
  const GatherSpec* spec = nullptr;
  const Ranges* ranges = nullptr;

  int64_t pieces = 0;
  const int64_t* shard = nullptr;
  const int64_t* start = nullptr;  // the first token's number in its file
  const int64_t* placed = nullptr;
  const int64_t* first_range = nullptr;  // of each piece, and then the number of ranges
  const PairPart* parts = nullptr;       // if the format has pairs

  int64_t samples = 0;
  const int64_t* first_piece = nullptr;  // of each sample, and then the number of pieces
  const int64_t* source = nullptr;       // the number of its rule
  const int64_t* source_ids = nullptr;
  const int64_t* sample_ids = nullptr;  // negative in a filler row, which is not scored
  const int64_t* seeds = nullptr;
  bool scores_fillers = false;  // for maps, which see a filler row as the sample that it repeats

  void check() const;
  int64_t ranges_per_run(int64_t piece) const {
    const auto columns = static_cast<int64_t>(spec->format->entry_sizes.size());
    return 1 + (spec->shards[shard[piece]].mask_width != 0) + columns;
  }
  int64_t position(int64_t piece) const {
    return spec->shards[shard[piece]].table_base + start[piece];
  }
};

class GatherJob : public TokenJob {
 public:
  // Will write the plan's samples [begin, end), as the format lays them out.
  GatherJob(const GatherPlan& plan, int64_t begin, int64_t end, int64_t width);

 protected:
  void run() override;

 private:
  friend class GatherBundle;

  // The sample that is being written. An array that is not needed is null.
  struct Sample {
    const SourceRule& rule;
    int64_t number;
    int64_t *inputs, *targets, *attention_mask, *branches;
    int64_t column = 0;  // where the next piece goes
    int64_t tokens = 0;  // how many so far are not padding
    int64_t hidden = 0;  // and how many are excluded
  };

  int64_t first_range(int64_t sample) const;
  void gather(RangeReader& reader);
  void gather_sample(RangeReader& reader, int64_t sample, bool bad);
  void find_excluded();
  void place_piece(RangeReader& reader, int64_t piece, Sample& out);
  void score(RangeReader& reader, int64_t piece, Tokens ids, int64_t placed, Sample& out);
  void widen_between(Tokens ids, int64_t begin, int64_t end, const Sample& out,
                     const uint8_t* upcoming) const;
  void check_ids(int64_t piece, Tokens ids, int64_t vocab_size) const;
  void copy_entries(RangeReader& reader, int64_t piece, int64_t placed, const Sample& out);
  void list_hidden(int64_t piece, const SourceRule& rule, int64_t count);
  Tokens read_ids(RangeReader& reader, int64_t piece);
  Tokens read_mask(RangeReader& reader, int64_t piece, int64_t count);
  bool apply_mask(int64_t piece, Tokens mask, int64_t first_id, int64_t* targets) const;
  void find_cuts(int64_t piece, Tokens tokens, int64_t column);
  void prefetch(const RangeReader& reader, int64_t range) const;
  void blank(const Sample& out, int64_t begin, int64_t end) const;
  void pad(Sample& out, int64_t end) const;
  [[noreturn]] void reject(int64_t piece, int64_t place, const std::string& fault) const;

  const GatherPlan& plan_;
  const GatherSpec& spec_;
  int64_t begin_;
  std::vector<int64_t> cuts_;              // the sample's columns where documents start; may repeat
  std::vector<const int64_t*> next_edge_;  // for each piece, a place in the table of excluded ones
  std::vector<std::pair<int64_t, int64_t>> hidden_;  // the excluded stretches of the present piece
  std::vector<uint8_t> joined_ids_, joined_mask_;    // of a piece that cannot be used where it lies
};

// Makes consecutive small batches in one job, so that they share its costs: a buffer, waking a
// thread, and checking each file. If it fails, none of them can be trusted.
class GatherBundle : public Job {
 public:
  // Will write the plan's samples between each two `bounds`, batch after batch.
  GatherBundle(const GatherPlan& plan, const std::vector<int64_t>& bounds);

  const std::deque<GatherJob>& batches() const { return batches_; }

  // As a TokenJob's.
  int64_t size() const { return size_; }
  void write_to(uint8_t* buffer);

 protected:
  void run() override;

 private:
  std::deque<GatherJob> batches_;
  int64_t size_ = 0;
};

}  // namespace shardfeed
