#include "tokens/packing.h"

#include <nanobind/stl/tuple.h>

#include "bindings.h"

namespace shardfeed {
namespace {

TokenSpans spans_of(const In<int64_t>& positions, const In<int64_t>& lengths) {
  require(positions.size() == lengths.size(), "positions and lengths differ in size");
  return {positions.data(), lengths.data(), length(lengths)};
}

template <class Work>
auto without_gil(Work work) {
  ReleasedGil released;
  return work();
}

std::tuple<int64_t, int64_t, int64_t> group_start(const PackingRules& rules, In<int64_t> positions,
                                                  In<int64_t> lengths, int64_t enough) {
  const GroupStart start =
      without_gil([&] { return rules.group_start(spans_of(positions, lengths), enough); });
  return {start.pieces, start.document, start.token};
}

void make_groups(PackingGroups* self, const PackingRules& rules, In<int64_t> positions,
                 In<int64_t> lengths, int64_t pieces) {
  without_gil([&] { new (self) PackingGroups(rules, spans_of(positions, lengths), pieces); });
}

std::tuple<Out<int64_t>, Out<int64_t>> fit(PackingGroups& groups, In<int64_t> positions,
                                           In<int64_t> lengths) {
  PackedRows carried = without_gil([&] { return groups.fit(spans_of(positions, lengths)); });
  return {to_numpy(std::move(carried.position)), to_numpy(std::move(carried.stored))};
}

std::tuple<Out<int64_t>, Out<int64_t>, Out<int64_t>> rows_of(const PackingGroups& groups) {
  PackedRows rows = without_gil([&] { return groups.rows(); });
  return {to_numpy(std::move(rows.sizes)), to_numpy(std::move(rows.position)),
          to_numpy(std::move(rows.stored))};
}

}  // namespace

void bind_packing(nb::module_& module) {
  nb::class_<PackingRules>(module, "PackingRules", "How documents are cut and packed into rows.")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, bool>(), "seq_len"_a, "group_tokens"_a,
           "multiple"_a, "most_pieces"_a, "splits"_a)
      .def("group_start", &group_start, "positions"_a, "lengths"_a, "enough"_a,
           "The first group with enough pieces before it, or the last: those, its document and "
           "its token in that.");

  nb::class_<PackingGroups>(module, "PackingGroups", "Consecutive groups. For one thread.")
      .def("__init__", &make_groups, "rules"_a, "positions"_a, "lengths"_a, "pieces"_a)
      .def("fit", &fit, "positions"_a, "lengths"_a,
           "Takes the pieces carried into the first group, and gives those out of the last.")
      .def("rows", &rows_of, "The rows' sizes, and their pieces' positions and lengths.");
}

}  // namespace shardfeed
