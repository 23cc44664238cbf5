#include "tokens/packing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/errors.h"

namespace shardfeed {
namespace {

// Keys hold a number of columns, and below it the number of a piece or row.
constexpr uint64_t key_of(uint64_t columns, uint64_t number) { return columns << 32 | number; }
constexpr uint32_t columns_in(uint64_t key) { return key >> 32; }
constexpr uint32_t number_in(uint64_t key) { return static_cast<uint32_t>(key); }

// Calls `visit(document, token, stored, begins_group)` for each piece, until that returns false.
template <class Visit>
void cut(const PackingRules& rules, TokenSpans documents, Visit visit) {
  int64_t columns = rules.group_tokens;
  for (int64_t i = 0; i < documents.count; ++i) {
    const int64_t length = documents.length[i];
    for (int64_t token = 0; token < length; token += rules.splits ? rules.seq_len : length) {
      const int64_t stored = std::min(length - token, rules.seq_len + 1);
      const bool begins_group = columns >= rules.group_tokens;
      if (!visit(i, token, stored, begins_group)) return;
      columns = (begins_group ? 0 : columns) + rules.columns(stored);
    }
  }
}

// A priority queue of keys, none of them 0. It is most of the work that only one thread can do, and
// std::priority_queue mispredicts a branch at every other level.
class LargestFirst {
 public:
  // 0 if there is none.
  uint64_t top() const { return std::max(rising_.back(), heap_[1]); }

  void push(uint64_t key) {
    if (key > rising_.back()) return rising_.push_back(key);
    heap_.push_back(0);
    lift(heap_.size() - 2, key);
  }

  void pop() {
    if (rising_.back() > heap_[1]) return rising_.pop_back();
    heap_.pop_back();
    const uint64_t last = std::exchange(heap_.back(), 0);
    const size_t end = heap_.size() - 1;
    size_t hole = 1;
    for (size_t child; (child = 2 * hole) < end; hole = child) {
      child += heap_[child + 1] > heap_[child];
      heap_[hole] = heap_[child];
    }
    if (end > 1) lift(hole, last);
  }

 private:
  void lift(size_t hole, uint64_t key) {
    for (; heap_[hole / 2] < key; hole /= 2) heap_[hole] = heap_[hole / 2];
    heap_[hole] = key;
  }

  std::vector<uint64_t> rising_{0};            // keys that came in order, as those of new rows do
  std::vector<uint64_t> heap_{UINT64_MAX, 0};  // the others, between these two
};

}  // namespace

PackingRules::PackingRules(int64_t seq_len, int64_t group_tokens, int64_t multiple,
                           int64_t most_pieces, bool splits)
    : seq_len(seq_len),
      group_tokens(group_tokens),
      multiple(multiple),
      most_pieces(most_pieces),
      splits(splits) {
  require(seq_len > 0 && seq_len < (int64_t{1} << 31), "seq_len is out of range");
  require(group_tokens > 0, "a group must hold tokens");
  require(multiple > 0 && seq_len % multiple == 0, "multiple must divide seq_len");
  require(most_pieces > 0, "a row must hold a piece");
}

int64_t PackingRules::columns(int64_t stored) const {
  const int64_t placed = std::min(stored, seq_len);
  return multiple <= 1 ? placed : (placed + multiple - 1) / multiple * multiple;
}

GroupStart PackingRules::group_start(TokenSpans documents, int64_t enough) const {
  GroupStart start;
  int64_t pieces = 0;
  cut(*this, documents, [&](int64_t document, int64_t token, int64_t, bool begins_group) {
    if (begins_group) start = {pieces, document, token};
    ++pieces;
    return start.pieces < enough;
  });
  return start;
}

PackingGroups::PackingGroups(const PackingRules& rules, TokenSpans documents, int64_t pieces)
    : rules_(rules), is_last_(pieces < 0) {
  std::vector<Piece> open;
  const auto close = [&] {
    require(open.size() < (size_t{1} << 30), "a group has too many pieces");
    if (!open.empty()) groups_.push_back({open, 0, longest_first(open), {}});
    open.clear();
  };
  cut(rules, documents, [&](int64_t document, int64_t token, int64_t stored, bool begins_group) {
    if (pieces-- == 0) return false;
    if (begins_group) close();
    open.push_back({documents.position[document] + token, static_cast<uint32_t>(stored), 0});
    return true;
  });
  close();
}

PackedRows PackingGroups::fit(TokenSpans spans) {
  require(!std::exchange(is_fitted_, true), "the groups are fitted already");
  require(spans.count < (int64_t{1} << 30), "a group has too many pieces");
  std::vector<Piece> carried;
  for (int64_t i = 0; i < spans.count; ++i) {
    require(spans.length[i] > 0 && spans.length[i] <= rules_.seq_len + 1,
            "a piece must hold from 1 to seq_len + 1 tokens");
    carried.push_back({spans.position[i], static_cast<uint32_t>(spans.length[i]), 0});
  }
  for (Group& group : groups_) {
    take_over(group, carried);
    fit(group);
    if (is_last_ && &group == &groups_.back()) return {};
    carried = choose_carried(group);
  }
  PackedRows out;
  for (const Piece& piece : carried) {
    out.position.push_back(piece.position);
    out.stored.push_back(piece.stored);
  }
  return out;
}

PackedRows PackingGroups::rows() const {
  size_t pieces = 0, rows = 0;
  for (const Group& group : groups_) pieces += group.pieces.size(), rows += group.rows.size();
  require(rows > 0 || pieces == 0, "the groups are not fitted");
  PackedRows out{std::vector<int64_t>(rows + 1), std::vector<int64_t>(pieces),
                 std::vector<int64_t>(pieces)};
  pieces = rows = 0;
  for (const Group& group : groups_) {
    std::vector<size_t> next_place(group.rows.size());  // 0 until a row has begun
    for (const Piece& piece : group.pieces) {
      const Row& row = group.rows[piece.row];
      if (row.is_carried) continue;
      const size_t begins = next_place[piece.row] == 0;  // as a branch, it would be a coin toss
      const size_t place = next_place[piece.row] + begins * pieces;
      out.position[place] = piece.position;
      out.stored[place] = piece.stored;
      out.sizes[rows] = row.pieces;
      next_place[piece.row] = place + 1;
      pieces += begins * row.pieces;
      rows += begins;
    }
  }
  out.sizes.resize(rows);
  out.position.resize(pieces);
  out.stored.resize(pieces);
  return out;
}

// Rising keys of the columns that each piece leaves in an empty row, so ties go to the earlier. A
// radix sort, as they are many.
std::vector<uint64_t> PackingGroups::longest_first(const std::vector<Piece>& pieces) const {
  std::vector<uint64_t> order(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i)
    order[i] = key_of(rules_.seq_len - rules_.columns(pieces[i].stored), i);
  if (order.size() < 32) {
    std::sort(order.begin(), order.end());
    return order;
  }
  std::vector<uint64_t> sorted(pieces.size());
  for (int shift = 0; (rules_.seq_len - 1) >> shift; shift += 8) {
    const auto digit = [shift](uint64_t key) { return columns_in(key) >> shift & 255; };
    std::array<uint32_t, 257> firsts{};
    for (uint64_t key : order) ++firsts[digit(key) + 1];
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    for (uint64_t key : order) sorted[firsts[digit(key)]++] = key;
    order.swap(sorted);
  }
  return order;
}

void PackingGroups::take_over(Group& group, const std::vector<Piece>& carried) const {
  if (carried.empty()) return;
  group.pieces.insert(group.pieces.begin(), carried.begin(), carried.end());
  group.carried = carried.size();
  for (uint64_t& key : group.order) key += carried.size();
  const std::vector<uint64_t> first = longest_first(carried);
  std::vector<uint64_t> order(group.pieces.size());
  std::merge(first.begin(), first.end(), group.order.begin(), group.order.end(), order.begin());
  group.order = std::move(order);
}

// Best fit leaves the short pieces to the end, where a bound on a row's pieces spreads them over
// rows that stay mostly empty. If it does so, dealing the pieces evenly may need fewer rows.
void PackingGroups::fit(Group& group) const {
  group.rows = place(group, 0);
  const auto is_bound = [&](Row row) { return row.pieces == rules_.most_pieces && row.room > 0; };
  if (std::none_of(group.rows.begin(), group.rows.end(), is_bound)) return;

  int64_t columns = 0;
  for (const Piece& piece : group.pieces) columns += rules_.columns(piece.stored);
  const auto pieces = static_cast<int64_t>(group.pieces.size());
  Group dealt = group;
  dealt.rows =
      place(dealt, 1 + std::max((columns - 1) / rules_.seq_len, (pieces - 1) / rules_.most_pieces));
  if (dealt.rows.size() < group.rows.size()) group = std::move(dealt);
}

// Each piece goes to the fullest row with room for it, and of two to the earlier; or, if they are
// to be spread over some rows, to the emptiest.
//
// The pieces get shorter, so a row that lacked room for one and has it for a later one is fuller
// than any that has had room all along. Those with room therefore form a stack, the fullest on top.
std::vector<PackingGroups::Row> PackingGroups::place(Group& group, int64_t spread_over) const {
  const auto seq_len = static_cast<uint32_t>(rules_.seq_len);
  const uint32_t shortest = seq_len - columns_in(group.order.back());
  std::vector<Row> rows(spread_over, Row{seq_len, 0, false, false});
  std::vector<uint32_t> roomy;
  LargestFirst others;  // that are not full, by their room
  for (int64_t i = 0; i < spread_over; ++i) others.push(key_of(seq_len, i));
  for (uint64_t key : group.order) {
    const uint32_t columns = seq_len - columns_in(key);
    while (columns_in(others.top()) >= columns) {
      roomy.push_back(number_in(others.top()));
      others.pop();
      if (spread_over) break;
    }
    if (roomy.empty()) {
      roomy.push_back(static_cast<uint32_t>(rows.size()));
      rows.push_back({seq_len, 0, false, false});
    }
    const uint32_t number = group.pieces[number_in(key)].row = roomy.back();
    Row& row = rows[number];
    row.room -= columns;
    row.has_carried |= number_in(key) < group.carried;
    const bool is_full = ++row.pieces == rules_.most_pieces || row.room < shortest;
    if (!is_full && !spread_over && row.room >= columns) continue;
    roomy.pop_back();
    if (!is_full) others.push(key_of(row.room, number));
  }
  return rows;
}

// The emptiest rows that pad more than 1/256, up to an eighth of all. No piece is carried twice.
std::vector<PackingGroups::Piece> PackingGroups::choose_carried(Group& group) const {
  std::vector<uint64_t> poor;
  for (size_t i = 0; i < group.rows.size(); ++i) {
    const Row& row = group.rows[i];
    if (row.room * int64_t{256} > rules_.seq_len && !row.has_carried)
      poor.push_back(key_of(rules_.seq_len - row.room, i));
  }
  if (poor.empty()) return {};
  const auto end = poor.begin() + std::min(poor.size(), (group.rows.size() + 7) / 8);
  std::nth_element(poor.begin(), end, poor.end());
  for (auto key = poor.begin(); key != end; ++key) group.rows[number_in(*key)].is_carried = true;

  std::vector<Piece> carried;
  for (const Piece& piece : group.pieces)
    if (group.rows[piece.row].is_carried) carried.push_back(piece);
  return carried;
}

}  // namespace shardfeed
