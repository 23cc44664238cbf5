#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "bindings.h"
#include "tokens/gather.h"
#include "tokens/scan.h"

namespace shardfeed {
namespace {

constexpr std::array<const char*, kOutputs> kOutputNames = {
    "input_ids",      "targets",         "labels",     "position_ids", "document_ids",
    "attention_mask", "segment_targets", "source_ids", "sample_ids",   "cu_seqlens"};

using Rules = nb::ndarray<const int64_t, nb::shape<-1, sizeof(FileRule) / sizeof(int64_t)>,
                          nb::c_contig, nb::device::cpu>;

struct OwnedSpec : GatherSpec {
  std::vector<In<int64_t>> arrays;
};

struct OwnedPlan : GatherPlan {
  nb::object owners;
  std::vector<In<int64_t>> arrays;
};

void make_spec(OwnedSpec* self, int64_t seq_len, Rules rules, std::vector<In<int64_t>> tables,
               std::vector<int64_t> segments, const std::vector<std::string>& outputs,
               bool counts_targets) {
  OwnedSpec spec;
  spec.seq_len = seq_len;
  spec.rules.resize(rules.shape(0));
  if (rules.size()) std::memcpy(spec.rules.data(), rules.data(), rules.nbytes());
  for (const auto& table : tables)
    spec.tables.push_back({table.data(), table.data() + table.size()});
  spec.arrays = std::move(tables);
  spec.segments = std::move(segments);
  for (const std::string& name : outputs) {
    const auto found = std::find(kOutputNames.begin(), kOutputNames.end(), name);
    require(found != kOutputNames.end(), "an output has an unknown name");
    spec.wanted[found - kOutputNames.begin()] = true;
  }
  spec.counts_targets = counts_targets;
  spec.check();
  new (self) OwnedSpec(std::move(spec));
}

std::pair<int64_t, std::map<std::string, int64_t>> layout(const OwnedSpec& spec, int64_t rows) {
  const Layout layout = spec.layout(rows);
  std::map<std::string, int64_t> offsets;
  for (int output = 0; output < kOutputs; ++output)
    if (spec.wanted[output]) offsets[kOutputNames[output]] = layout.offset[output];
  return {layout.size, offsets};
}

void make_plan(OwnedPlan* self, const OwnedSpec& spec, const OwnedRanges& ranges,
               In<int64_t> placed, In<int64_t> first_piece, In<int64_t> source_ids,
               In<int64_t> sample_ids) {
  const int64_t rows = length(source_ids);
  require(length(placed) == ranges.count, "placed and ranges differ in length");
  require(length(sample_ids) == rows && length(first_piece) == rows + 1,
          "first_piece, source_ids and sample_ids disagree on the number of rows");
  OwnedPlan plan{{&spec, &ranges, placed.data(), rows, first_piece.data(), source_ids.data(),
                  sample_ids.data()},
                 nb::make_tuple(nb::find(spec), nb::find(ranges)),
                 {placed, first_piece, source_ids, sample_ids}};
  plan.check();
  new (self) OwnedPlan(std::move(plan));
}

// The buffer protocol costs a fraction of what nb::ndarray does, and this runs once a batch.
void make_gather(Owning<GatherJob>* self, nb::pointer_and_handle<OwnedPlan> plan, int64_t begin,
                 int64_t end, nb::handle buffer) {
  const nb::object view = nb::steal(PyMemoryView_FromObject(buffer.ptr()));
  if (!view.is_valid()) throw nb::python_error();
  const Py_buffer* memory = PyMemoryView_GET_BUFFER(view.ptr());
  require(!memory->readonly && PyBuffer_IsContiguous(memory, 'C'),
          "the buffer must be writable and contiguous");
  new (self) Owning<GatherJob>(nb::make_tuple(plan.h, view), *plan.p, begin, end,
                               static_cast<uint8_t*>(memory->buf), memory->len);
}

void make_scan(Owning<ScanJob>* self, const OwnedRanges& ranges, int64_t width, bool is_signed,
               int64_t id) {
  new (self) Owning<ScanJob>(nb::find(ranges), ranges, TokenType{width, is_signed}, id);
}

Out<int64_t> scanned_places(const Owning<ScanJob>& job) {
  require(job.done(), "the job is not done");
  return to_numpy(job.places);
}

}  // namespace

void bind_tokens(nb::module_& module) {
  nb::class_<OwnedSpec>(module, "GatherSpec", "What is the same for all token batches of a loader.")
      .def("__init__", &make_spec, "seq_len"_a, "rules"_a, "tables"_a, "segments"_a, "outputs"_a,
           "counts_targets"_a)
      .def("layout", &layout, "rows"_a, "A batch's size and its arrays' offsets, in bytes.");

  nb::class_<OwnedPlan>(module, "GatherPlan", "The pieces that make up the rows of some batches.")
      .def("__init__", &make_plan, "spec"_a, "ranges"_a, "placed"_a, "first_piece"_a,
           "source_ids"_a, "sample_ids"_a);

  nb::class_<Owning<GatherJob>, Job>(module, "GatherJob", "Fills a buffer with a plan's rows.")
      .def("__init__", &make_gather, "plan"_a, "begin"_a, "end"_a, "buffer"_a)
      .def_ro("num_sequences", &GatherJob::num_sequences)
      .def_ro("max_seqlen", &GatherJob::max_seqlen)
      .def_ro("num_targets", &GatherJob::num_targets);

  nb::class_<Owning<ScanJob>, Job>(module, "ScanJob", "Finds one id in ranges of tokens.")
      .def("__init__", &make_scan, "ranges"_a, "width"_a, "is_signed"_a, "id"_a)
      .def("places", &scanned_places, "Where the id is, in the ranges laid end to end.");
}

}  // namespace shardfeed
