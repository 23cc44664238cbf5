#include "tokens/packing.h"

#include <nanobind/stl/tuple.h>

#include "bindings.h"

namespace shardfeed {
namespace {

using Arrays = std::tuple<Out<int64_t>, Out<int64_t>, Out<int64_t>>;

Arrays to_arrays(PackedRows rows) {
  return {to_numpy(std::move(rows.sizes)), to_numpy(std::move(rows.position)),
          to_numpy(std::move(rows.stored))};
}

Arrays add(Packer& packer, In<int64_t> position, In<int64_t> stored) {
  require(position.size() == stored.size(), "position and stored differ in length");
  PackedRows rows;
  {
    ReleasedGil released;
    for (int64_t i = 0; i < length(stored); ++i) packer.add(position(i), stored(i), rows);
  }
  return to_arrays(std::move(rows));
}

Arrays finish(Packer& packer) {
  PackedRows rows;
  packer.finish(rows);
  return to_arrays(std::move(rows));
}

}  // namespace

void bind_packing(nb::module_& module) {
  nb::class_<Packer>(module, "Packer", "Packs a stream's pieces into rows. For one thread.")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t>(), "seq_len"_a, "group_tokens"_a,
           "multiple"_a, "most_pieces"_a)
      .def("add", &add, "position"_a, "stored"_a,
           "The rows that are now final: their sizes, and their pieces' positions and lengths.")
      .def("finish", &finish, "The remaining rows.");
}

}  // namespace shardfeed
