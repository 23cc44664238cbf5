// Packs pieces of documents into rows. The result is part of the order: it never changes.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

struct PackedRows {
  std::vector<int64_t> sizes;             // of each row, in pieces
  std::vector<int64_t> position, stored;  // of each piece, row after row
};

// Best-fit decreasing over one packing group of consecutive pieces at a time, so that a row's
// pieces lie near each other. The pieces of a group's emptiest rows get a second chance in the
// next.
class Packer {
 public:
  // A group holds about `group_tokens`. Each piece takes up a multiple of `multiple` columns, and a
  // row holds up to `most_pieces`.
  Packer(int64_t seq_len, int64_t group_tokens, int64_t multiple, int64_t most_pieces);

  // Takes the stream's next piece. A length of seq_len + 1 stands for seq_len tokens of a document
  // that goes on.
  void add(int64_t position, int64_t stored, PackedRows& out);
  void finish(PackedRows& out);

 private:
  struct Piece {
    int64_t position, stored, columns, row;
    bool carried;
  };
  struct Row {
    int64_t room, pieces;
    bool has_carried;
  };

  std::vector<Row> fit();
  std::vector<uint32_t> longest_first() const;
  std::vector<Row> place(const std::vector<uint32_t>& order, int64_t spread_over);
  std::vector<bool> choose_carried(const std::vector<Row>& rows) const;
  void close_group(bool last, PackedRows& out);

  int64_t seq_len_, group_tokens_, multiple_, most_pieces_;
  int64_t group_columns_ = 0;  // of the pieces added since the last group closed
  std::vector<Piece> pieces_;  // in the stream's order
};

}  // namespace shardfeed
