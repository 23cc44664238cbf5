#include "bindings.h"
#include "speech/mel_batch.h"

namespace shardfeed {
namespace {

using MelRows = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using OwningMelJob = Owning<MelJob>;

void make_job(OwningMelJob* self, const OwnedRanges& ranges, nb::handle rows, int64_t begin,
              int64_t count, int64_t bands, int64_t width, int64_t value_size,
              const nb::bytes& names, nb::handle preface, nb::handle out) {
  MelRows table;
  In<uint8_t> first;
  Memory memory;
  require(nb::try_cast(rows, table, false) && nb::try_cast(preface, first, false) &&
              nb::try_cast(out, memory, false),
          "rows must be int64 [n, 3], and preface and out bytes, all contiguous");
  require(begin >= 0 && count > 0 && count <= static_cast<int64_t>(table.shape(0)) - begin,
          "no such rows");
  new (self) OwningMelJob(nb::make_tuple(nb::find(ranges), rows, names, preface, out),
                          MelBatch{&ranges,
                                   reinterpret_cast<const MelRow*>(table.data()),
                                   begin,
                                   begin + count,
                                   bands,
                                   width,
                                   value_size,
                                   {names.c_str(), names.size()},
                                   first.data(),
                                   length(first),
                                   memory.data(),
                                   length(memory)});
}

}  // namespace

void bind_speech_batches(nb::module_& module) {
  nb::class_<OwningMelJob, Job>(
      module, "MelJob",
      "Fills out with preface, then with count ranges from begin as padded "
      "spectrograms. A row is (layout, frames kept, normalisation).")
      .def("__init__", &make_job, "ranges"_a, "rows"_a, "begin"_a, "count"_a, "bands"_a, "width"_a,
           "value_size"_a, "names"_a, "preface"_a, "out"_a);
}

}  // namespace shardfeed
