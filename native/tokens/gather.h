// Fills a batch of tokens from pieces of files: reads, widens, shifts and finds documents.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/workers.h"
#include "storage/files.h"
#include "tokens/token_loops.h"

namespace shardfeed {

// Where documents start inside a piece. The piece's own start always counts.
enum class Cuts : int64_t {
  none,
  after_id,   // after each token that equals the mark
  before_id,  // at each token that equals the mark
  every,      // at the file's tokens 0, mark, 2 * mark, ...
  table,      // where the table with the mark's number says
};

// How the pieces of one file are read. Python writes it as a row of int64s.
struct FileRule {
  TokenType type;
  int64_t data_offset;  // of the file's first token, in bytes
  Cuts cuts;
  int64_t mark;
  int64_t table_base;  // the position that a table gives to the file's first token
  int64_t vocab_size;  // 0 if ids are not checked
  int64_t closing;     // the target of a token that nothing follows
  int64_t pad_id;
  int64_t trims;  // whether a trailing run of stored_pad is padding
  int64_t stored_pad;
};

// The arrays of a batch, in their order in its buffer. All are int64 but the last.
enum Output {
  kInputIds,
  kTargets,
  kLabels,
  kPositionIds,
  kDocumentIds,
  kAttentionMask,
  kSegmentTargets,  // a [rows, length] array a segment, end to end
  kSourceIds,
  kSampleIds,
  kCuSeqlens,  // int32. It has room for the worst case, so it comes last
  kOutputs,
};

struct Layout {
  std::array<int64_t, kOutputs> offset;  // in bytes; -1 if the array is not wanted
  int64_t size;
};

// What is the same for all batches of a loader.
struct GatherSpec {
  struct Table {  // rising positions of document starts
    const int64_t* begin;
    const int64_t* end;
  };

  int64_t seq_len = 0;
  std::vector<FileRule> rules;  // one a file
  std::vector<Table> tables;
  std::vector<int64_t> segments;  // the columns where scored segments start
  std::array<bool, kOutputs> wanted{};
  bool counts_targets = false;

  void check() const;
  Layout layout(int64_t rows) const;
};

// The rows of some batches. A row is pieces laid side by side, then padding. Piece i is the first
// placed[i] tokens of range i; a token after them in the range is the last one's target.
struct GatherPlan {
  const GatherSpec* spec = nullptr;
  const Ranges* ranges = nullptr;
  const int64_t* placed = nullptr;
  int64_t rows = 0;
  const int64_t* first_piece = nullptr;  // of each row, and then the number of pieces
  const int64_t* source_ids = nullptr;
  const int64_t* sample_ids = nullptr;  // negative in a filler row, which is not scored

  void check() const;
};

class GatherJob : public Job {
 public:
  // Will write the plan's rows [begin, end) to `buffer`, as the spec lays them out.
  GatherJob(const GatherPlan& plan, int64_t begin, int64_t end, uint8_t* buffer, int64_t size);

  int64_t num_sequences = 0;  // cu_seqlens holds one entry more
  int64_t max_seqlen = 0;
  int64_t num_targets = 0;

 protected:
  void run() override;

 private:
  template <class T = int64_t>
  T* array(Output output) const;
  int64_t* row_of(Output output, int64_t row) const;

  void gather_row(RangeReader& reader, int64_t row);
  Tokens read_piece(RangeReader& reader, int64_t piece) const;
  int64_t place_in_file(int64_t piece) const;
  void find_cuts(int64_t piece, Tokens tokens, int64_t column);
  void score(int64_t row, int64_t* targets, int64_t closing);
  void number_documents(int64_t row);

  const GatherPlan& plan_;
  const GatherSpec& spec_;
  int64_t begin_, rows_;
  uint8_t* buffer_;
  Layout layout_;
  bool wants_documents_;
  int64_t* spare_targets_ = nullptr;  // one row, where targets are needed but not handed out
  std::vector<int64_t> cuts_;         // the row's columns where documents start; may repeat
};

}  // namespace shardfeed
