// Packs pieces of documents into rows. The result is part of the order: it never changes.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

struct PackedRows {
  std::vector<int64_t> sizes;             // of each row, in pieces
  std::vector<int64_t> position, stored;  // of each piece, row after row
};

// Best-fit decreasing over a window of the stream at a time, so that a row's pieces lie near each
// other. The pieces of a window's emptiest rows get a second chance in the next.
class Packer {
 public:
  Packer(int64_t seq_len, int64_t window);

  // Takes the stream's next piece. A length of seq_len + 1 stands for seq_len tokens of a document
  // that goes on.
  void add(int64_t stored, PackedRows& out);
  void finish(PackedRows& out);

 private:
  struct Piece {
    int64_t position, stored, placed, row;
    bool carried;
  };
  struct Row {
    int64_t room, pieces;
    bool has_carried;
  };

  std::vector<Row> fit();
  std::vector<bool> choose_carried(const std::vector<Row>& rows) const;
  void close_window(bool last, PackedRows& out);

  int64_t seq_len_, window_;
  int64_t position_ = 0, window_start_ = 0;
  std::vector<Piece> pieces_;  // in the stream's order
};

}  // namespace shardfeed
