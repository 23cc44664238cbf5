#include "tokens/packing.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/errors.h"

namespace shardfeed {

Packer::Packer(int64_t seq_len, int64_t group_tokens, int64_t multiple)
    : seq_len_(seq_len), group_tokens_(group_tokens), multiple_(multiple) {
  require(seq_len > 0 && seq_len < (int64_t{1} << 31), "seq_len is out of range");
  require(group_tokens > 0, "a group must hold tokens");
  require(multiple > 0 && seq_len % multiple == 0, "multiple must divide seq_len");
}

void Packer::add(int64_t position, int64_t stored, PackedRows& out) {
  require(stored > 0 && stored <= seq_len_ + 1, "a piece must hold from 1 to seq_len + 1 tokens");
  if (group_columns_ >= group_tokens_) close_group(false, out);
  const int64_t columns = (std::min(stored, seq_len_) + multiple_ - 1) / multiple_ * multiple_;
  pieces_.push_back({position, stored, columns, 0, false});
  group_columns_ += columns;
}

void Packer::finish(PackedRows& out) { close_group(true, out); }

// Longest first, each piece goes to the fullest row with room for it. Ties go to the earlier.
std::vector<Packer::Row> Packer::fit() {
  std::vector<std::pair<int64_t, size_t>> order;
  for (size_t i = 0; i < pieces_.size(); ++i) order.emplace_back(-pieces_[i].columns, i);
  std::sort(order.begin(), order.end());

  std::vector<Row> rows;
  std::set<std::pair<int64_t, int64_t>> open;  // room and number of each row that is not full
  for (const auto& entry : order) {
    Piece& piece = pieces_[entry.second];
    if (const auto best = open.lower_bound({piece.columns, 0}); best != open.end()) {
      piece.row = best->second;
      open.erase(best);
    } else {
      piece.row = static_cast<int64_t>(rows.size());
      rows.push_back({seq_len_, 0, false});
    }
    Row& row = rows[piece.row];
    row = {row.room - piece.columns, row.pieces + 1, row.has_carried || piece.carried};
    if (row.room > 0) open.emplace(row.room, piece.row);
  }
  return rows;
}

// The emptiest rows that pad more than 1/256, up to an eighth of all. No piece is carried twice.
std::vector<bool> Packer::choose_carried(const std::vector<Row>& rows) const {
  std::vector<std::pair<int64_t, size_t>> poor;
  for (size_t i = 0; i < rows.size(); ++i)
    if (rows[i].room * 256 > seq_len_ && !rows[i].has_carried) poor.emplace_back(-rows[i].room, i);
  std::sort(poor.begin(), poor.end());
  poor.resize(std::min(poor.size(), (rows.size() + 7) / 8));

  std::vector<bool> carried(rows.size());
  for (const auto& entry : poor) carried[entry.second] = true;
  return carried;
}

// Rows come out in the order of their first pieces, and a row's pieces in the stream's order.
void Packer::close_group(bool last, PackedRows& out) {
  const std::vector<Row> rows = fit();
  const std::vector<bool> carried = last ? std::vector<bool>(rows.size()) : choose_carried(rows);
  std::vector<int64_t> next_place(rows.size(), -1);
  std::vector<Piece> kept;
  for (const Piece& piece : pieces_) {
    if (carried[piece.row]) {
      kept.push_back({piece.position, piece.stored, piece.columns, 0, true});
      continue;
    }
    int64_t& place = next_place[piece.row];
    if (place < 0) {
      place = static_cast<int64_t>(out.position.size());
      out.sizes.push_back(rows[piece.row].pieces);
      out.position.resize(place + out.sizes.back());
      out.stored.resize(place + out.sizes.back());
    }
    out.position[place] = piece.position;
    out.stored[place++] = piece.stored;
  }
  pieces_ = std::move(kept);
  group_columns_ = 0;
}

}  // namespace shardfeed
