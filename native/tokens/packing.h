// Packs pieces of documents into rows. The result is part of the order: it never changes.
//
// It is best-fit decreasing over one packing group of consecutive pieces at a time, so that a row's
// pieces lie near each other. The pieces of a group's emptiest rows are carried into the next
// group, where they get a second chance.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardfeed {

// Documents, or pieces of them. A piece of seq_len + 1 stands for seq_len tokens of a document that
// goes on.
struct TokenSpans {
  const int64_t *position, *length;
  int64_t count;
};

struct PackedRows {
  std::vector<int64_t> sizes;             // of each row, in pieces
  std::vector<int64_t> position, stored;  // of each piece, row after row
};

// Where a group begins among some documents.
struct GroupStart {
  int64_t pieces = 0;  // before it
  int64_t document = 0, token = 0;
};

struct PackingRules {
  // A group holds about `group_tokens`. Each piece takes up a multiple of `multiple` columns, and a
  // row holds up to `most_pieces`. Unless it `splits`, only a document's first piece is packed.
  PackingRules(int64_t seq_len, int64_t group_tokens, int64_t multiple, int64_t most_pieces,
               bool splits);

  int64_t columns(int64_t stored) const;

  // Of the first group that has `enough` pieces before it, or else of the last.
  GroupStart group_start(TokenSpans documents, int64_t enough) const;

  int64_t seq_len, group_tokens, multiple, most_pieces;
  bool splits;
};

// Consecutive groups. Only `fit` depends on the groups before, so the rest may run on any thread.
class PackingGroups {
 public:
  // Of the documents' first `pieces`; if that is negative, of all, and then the stream ends.
  PackingGroups(const PackingRules& rules, TokenSpans documents, int64_t pieces);

  // Takes the pieces that are carried into the first group, and gives those carried out of the
  // last, with no sizes. Call it once.
  PackedRows fit(TokenSpans carried);

  // Rows come in the order of their first pieces, and a row's pieces in the stream's order.
  PackedRows rows() const;

 private:
  struct Piece {
    int64_t position;
    uint32_t stored, row;
  };
  struct Row {
    uint32_t room, pieces;
    bool has_carried, is_carried;
  };
  struct Group {
    std::vector<Piece> pieces;  // in the stream's order
    size_t carried = 0;         // how many of the first came from the group before
    std::vector<uint64_t> order;
    std::vector<Row> rows;
  };

  std::vector<uint64_t> longest_first(const std::vector<Piece>& pieces) const;
  void take_over(Group& group, const std::vector<Piece>& carried) const;
  void fit(Group& group) const;
  std::vector<Row> place(Group& group, int64_t spread_over) const;
  std::vector<Piece> choose_carried(Group& group) const;

  PackingRules rules_;
  std::vector<Group> groups_;
  bool is_last_, is_fitted_ = false;
};

}  // namespace shardfeed
