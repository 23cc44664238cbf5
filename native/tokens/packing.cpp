#include "tokens/packing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <queue>
#include <utility>

#include "core/errors.h"

namespace shardfeed {

Packer::Packer(int64_t seq_len, int64_t group_tokens, int64_t multiple, int64_t most_pieces)
    : seq_len_(seq_len),
      group_tokens_(group_tokens),
      multiple_(multiple),
      most_pieces_(most_pieces) {
  require(seq_len > 0 && seq_len < (int64_t{1} << 31), "seq_len is out of range");
  require(group_tokens > 0, "a group must hold tokens");
  require(multiple > 0 && seq_len % multiple == 0, "multiple must divide seq_len");
  require(most_pieces > 0, "a row must hold a piece");
}

void Packer::add(int64_t position, int64_t stored, PackedRows& out) {
  require(stored > 0 && stored <= seq_len_ + 1, "a piece must hold from 1 to seq_len + 1 tokens");
  if (group_columns_ >= group_tokens_) close_group(false, out);
  require(pieces_.size() < (size_t{1} << 31), "a group has too many pieces");
  const int64_t columns = (std::min(stored, seq_len_) + multiple_ - 1) / multiple_ * multiple_;
  pieces_.push_back({position, stored, columns, 0, false});
  group_columns_ += columns;
}

void Packer::finish(PackedRows& out) { close_group(true, out); }

// Best fit leaves the short pieces to the end, where a bound on a row's pieces spreads them over
// rows that stay mostly empty. If it does so, dealing the pieces evenly may need fewer rows.
std::vector<Packer::Row> Packer::fit() {
  const std::vector<uint32_t> order = longest_first();
  std::vector<Row> rows = place(order, 0);
  const auto is_bound = [&](const Row& row) { return row.pieces == most_pieces_ && row.room > 0; };
  if (std::none_of(rows.begin(), rows.end(), is_bound)) return rows;

  int64_t columns = 0;
  for (const Piece& piece : pieces_) columns += piece.columns;
  const auto pieces = static_cast<int64_t>(pieces_.size());
  const std::vector<Piece> best_fit = pieces_;
  std::vector<Row> dealt =
      place(order, 1 + std::max((columns - 1) / seq_len_, (pieces - 1) / most_pieces_));
  if (dealt.size() < rows.size()) return dealt;
  pieces_ = best_fit;
  return rows;
}

// The pieces' places in that order; ties go to the earlier. A radix sort, as they are many.
std::vector<uint32_t> Packer::longest_first() const {
  std::vector<uint32_t> order(pieces_.size()), sorted(pieces_.size());
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; (seq_len_ - 1) >> shift; shift += 8) {
    const auto digit = [&](uint32_t i) { return (seq_len_ - pieces_[i].columns) >> shift & 255; };
    std::array<uint32_t, 257> firsts{};
    for (uint32_t i : order) ++firsts[digit(i) + 1];
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    for (uint32_t i : order) sorted[firsts[digit(i)]++] = i;
    order.swap(sorted);
  }
  return order;
}

// Each piece goes to the fullest row with room for it, and of two to the earlier; or, if they are
// to be spread over some rows, to the emptiest.
//
// The pieces get shorter, so a row that lacked room for one and has it for a later one is fuller
// than any that has had room all along. Those with room therefore form a stack, the fullest on top.
std::vector<Packer::Row> Packer::place(const std::vector<uint32_t>& order, int64_t spread_over) {
  std::vector<Row> rows(spread_over, Row{seq_len_, 0, false});
  std::vector<int64_t> roomy;
  std::priority_queue<int64_t> others;  // that are not full: the room, and below it the number
  for (int64_t i = 0; i < spread_over; ++i) others.push(seq_len_ << 32 | i);
  for (uint32_t i : order) {
    Piece& piece = pieces_[i];
    while (!others.empty() && others.top() >> 32 >= piece.columns) {
      roomy.push_back(others.top() & 0xffffffff);
      others.pop();
      if (spread_over) break;
    }
    if (roomy.empty()) {
      roomy.push_back(static_cast<int64_t>(rows.size()));
      rows.push_back({seq_len_, 0, false});
    }
    Row& row = rows[piece.row = roomy.back()];
    row = {row.room - piece.columns, row.pieces + 1, row.has_carried || piece.carried};
    const bool is_full = row.room == 0 || row.pieces == most_pieces_;
    if (!is_full && !spread_over && row.room >= piece.columns) continue;
    roomy.pop_back();
    if (!is_full) others.push(row.room << 32 | piece.row);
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
