#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "arrays.h"
#include "bindings.h"
#include "buffers.h"
#include "tokens/gather.h"
#include "tokens/scan.h"

namespace shardfeed {
namespace {

// What a batch can hold: the kernel's arrays, in the order of `Output`, and then plain values.
enum Value { kMaxSeqlen = kOutputs, kNumTargets, kUseCache, kFields };
constexpr std::array<const char*, kFields> kFieldNames = {
    "input_ids",      "targets",         "labels",      "position_ids", "document_ids",
    "attention_mask", "completion_mask", "pair_ids",    "branch_ids",   "segment_targets",
    "source_ids",     "sample_ids",      "seeds",       "scored",       "cu_seqlens",
    "seq_lengths",    "max_seqlen",      "num_targets", "use_cache"};

template <class Rule>
using Rules = nb::ndarray<const int64_t, nb::shape<-1, sizeof(Rule) / sizeof(int64_t)>,
                          nb::c_contig, nb::device::cpu>;
using Matrix = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A format, with the keys under which a batch is handed over.
struct NamedFormat : BatchFormat {
  struct Stored {  // a column, and the type and shape of its entries
    nb::object key;
    Dtype dtype;
    std::vector<Py_ssize_t> shape;
  };

  std::vector<std::pair<nb::object, int>> fields;  // each key of a batch, and its field's number
  std::vector<Stored> columns;
};

struct OwnedSpec : GatherSpec {
  nb::object owner;
  std::vector<In<int64_t>> arrays;
};

struct OwnedPlan : GatherPlan {
  nb::object owners;
  std::vector<In<int64_t>> arrays;
  std::optional<Rules<PairPart>> pair_parts;
};

// A token job that writes to a borrowed buffer.
template <class Kernel>
struct Buffered : Kernel {
  template <class... Args>
  explicit Buffered(nb::handle allocate, const Args&... args)
      : Kernel(args...), lent(borrow(allocate, this->size())) {}

  void run() override {
    this->write_to(lent.loan->claim());
    Kernel::run();
  }

  OwnedLoan lent;
};

using BoundBundle = Owning<Buffered<GatherBundle>>;
using BoundGather = Owning<Buffered<GatherJob>>;
using BoundAssemble = Owning<Buffered<AssembleJob>>;

void make_format(NamedFormat* self, int64_t seq_len, int64_t row_length,
                 std::vector<int64_t> segments, const nb::dict& fields, const nb::dict& columns,
                 bool has_pairs, bool pair_halves, bool pads_left) {
  NamedFormat format;
  format.seq_len = seq_len;
  format.row_length = row_length;
  format.segments = std::move(segments);
  for (const auto [key, name] : fields) {
    const auto* const names = kFieldNames.data();
    const int field = std::find(names, names + kFields, nb::cast<std::string>(name)) - names;
    require(field < kFields, "a field has an unknown name");
    format.fields.emplace_back(nb::borrow(key), field);
    if (field < kOutputs) format.wanted[field] = true;
    if (field == kMaxSeqlen) format.wanted[kCuSeqlens] = true;
    if (field == kNumTargets) format.counts_targets = true;
  }
  for (const auto [key, given] : columns) {
    const nb::object dtype = nb::module_::import_("numpy").attr("dtype")(given);
    const nb::object base = dtype.attr("base");
    require(std::strchr("biufc", nb::cast<char>(base.attr("kind"))) &&
                nb::cast<bool>(base.attr("isnative")),
            "a column must hold numbers in this machine's byte order");
    format.entry_sizes.push_back(nb::cast<int64_t>(dtype.attr("itemsize")));
    format.columns.push_back({nb::borrow(key), Dtype(nb::cast<int>(base.attr("num"))),
                              nb::cast<std::vector<Py_ssize_t>>(dtype.attr("shape"))});
  }
  format.has_pairs = has_pairs;
  format.pair_halves = pair_halves;
  format.pads_left = pads_left;
  format.check();
  new (self) NamedFormat(std::move(format));
}

// `owner` holds the job's buffer. Each array is passed through `wrap`, unless that is None.
nb::object field_of(const TokenJob& job, int field, nb::handle owner, nb::handle wrap) {
  const BatchFormat& format = job.format();
  const int64_t rows = job.samples() * format.rows_per_sample();
  const auto array = [&](Dtype dtype, int64_t skipped, auto... shape) {
    uint8_t* const data = job.buffer() + job.layout().offset[field] + skipped;
    nb::object made = array_over(owner, data, dtype, {shape...});
    return wrap.is_none() ? made : wrap(made);
  };
  switch (field) {
    case kMaxSeqlen:
      return nb::int_(job.max_seqlen);
    case kNumTargets:
      return nb::int_(job.num_targets);
    case kUseCache:
      return nb::bool_(false);
    case kCuSeqlens:
      return array(Dtype::int32, 0, job.num_sequences + 1);
    case kSeqLengths:
      return array(Dtype::int32, 0, job.num_sequences);
    case kScored:
      return array(Dtype::boolean, 0, rows);
    case kSourceIds:
    case kSampleIds:
    case kSeeds:
      return array(Dtype::int64, 0, rows);
    case kSegmentTargets: {
      nb::list parts;
      for (size_t i = 0; i < format.segments.size(); ++i) {
        const int64_t start = format.segments[i], skipped = 8 * rows * (start - format.segments[0]);
        parts.append(array(Dtype::int64, skipped, rows, format.segment_end(i) - start));
      }
      return std::move(parts);
    }
    default:
      return array(Dtype::int64, 0, rows, job.row_length());
  }
}

using Batch = nb::typed<nb::dict, nb::str, nb::any>;

Batch fields_of(const TokenJob& job, nb::handle owner, nb::handle wrap) {
  nb::dict batch;
  const auto& format = static_cast<const NamedFormat&>(job.format());
  for (const auto& [key, field] : format.fields) batch[key] = field_of(job, field, owner, wrap);
  for (size_t i = 0; i < format.columns.size(); ++i) {
    auto [key, dtype, shape] = format.columns[i];
    shape.insert(shape.begin(), {job.samples() * format.rows_per_sample(), job.row_length()});
    const nb::object made = array_over(owner, job.entries_of(i, 0), dtype, shape);
    batch[key] = wrap.is_none() ? made : wrap(made);
  }
  return batch;
}

template <class Bound>
Batch batch_of(const Bound& job) {
  require(job.done(), "the job is not done");
  return fields_of(job, job.lent.owner, nb::none());
}

using Batches = nb::typed<nb::list, nb::typed<nb::tuple, Batch, int64_t, int64_t, int64_t>>;

Batches batches_of(const BoundBundle& bundle, nb::handle wrap) {
  require(bundle.done(), "the job is not done");
  nb::list batches;
  for (const GatherJob& job : bundle.batches())
    batches.append(nb::make_tuple(fields_of(job, bundle.lent.owner, wrap), job.used, job.capacity,
                                  job.excluded));
  return batches;
}

template <class Rule>
std::vector<Rule> to_rules(const Rules<Rule>& rows) {
  std::vector<Rule> rules(rows.shape(0));
  if (rows.size()) std::memcpy(rules.data(), rows.data(), rows.nbytes());
  return rules;
}

void make_spec(OwnedSpec* self, const NamedFormat& format, Rules<SourceRule> sources,
               Rules<ShardRule> shards, const std::vector<nb::str>& paths,
               std::vector<In<int64_t>> tables) {
  OwnedSpec spec;
  spec.format = &format;
  spec.owner = nb::find(format);
  spec.sources = to_rules<SourceRule>(sources);
  spec.shards = to_rules<ShardRule>(shards);
  spec.paths.reserve(paths.size());
  for (const nb::str& path : paths) spec.paths.push_back(encode_path(path));
  for (const auto& table : tables)
    spec.tables.push_back({table.data(), table.data() + table.size()});
  spec.arrays = std::move(tables);
  spec.check();
  new (self) OwnedSpec(std::move(spec));
}

void make_plan(OwnedPlan* self, const OwnedSpec& spec, const OwnedRanges& ranges, In<int64_t> shard,
               In<int64_t> start, In<int64_t> placed, In<int64_t> first_range,
               In<int64_t> first_piece, In<int64_t> source, In<int64_t> source_ids,
               In<int64_t> sample_ids, In<int64_t> seeds, std::optional<Rules<PairPart>> parts,
               bool scores_fillers) {
  const int64_t pieces = length(shard), samples = length(source);
  require(length(start) == pieces && length(placed) == pieces && length(first_range) == pieces + 1,
          "shard, start, placed and first_range disagree on the number of pieces");
  require(length(source_ids) == samples && length(sample_ids) == samples &&
              length(seeds) == samples && length(first_piece) == samples + 1,
          "first_piece, source, the ids and seeds disagree on the number of samples");
  require(!parts || parts->shape(0) == shard.size(), "parts has another number of pieces");
  const auto* const first_part = parts ? reinterpret_cast<const PairPart*>(parts->data()) : nullptr;
  OwnedPlan plan{
      {&spec, &ranges, pieces, shard.data(), start.data(), placed.data(), first_range.data(),
       first_part, samples, first_piece.data(), source.data(), source_ids.data(), sample_ids.data(),
       seeds.data(), scores_fillers},
      nb::make_tuple(nb::find(spec), nb::find(ranges)),
      {shard, start, placed, first_range, first_piece, source, source_ids, sample_ids, seeds},
      parts};
  plan.check();
  new (self) OwnedPlan(std::move(plan));
}

void make_gather(BoundGather* self, nb::pointer_and_handle<OwnedPlan> plan, int64_t begin,
                 int64_t end, nb::callable allocate, int64_t width) {
  new (self) BoundGather(nb::borrow(plan.h), allocate, *plan.p, begin, end, width);
}

void make_bundle(BoundBundle* self, nb::pointer_and_handle<OwnedPlan> plan,
                 const std::vector<int64_t>& bounds, nb::callable allocate) {
  new (self) BoundBundle(nb::borrow(plan.h), allocate, *plan.p, bounds);
}

void make_assemble(BoundAssemble* self, const NamedFormat& format, nb::callable allocate,
                   Matrix input_ids, Matrix targets, Matrix attention_mask, Matrix document_ids,
                   In<int64_t> source_ids, In<int64_t> sample_ids, In<int64_t> seeds, In<bool> bad,
                   In<bool> hidden, std::optional<Matrix> branch_ids) {
  const int64_t samples = length(source_ids);
  const Matrix& branches = branch_ids ? *branch_ids : input_ids;
  for (const Matrix& one : {input_ids, targets, attention_mask, document_ids, branches})
    require(one.shape(0) == source_ids.size() && one.shape(1) == input_ids.shape(1),
            "an array is not [samples, width]");
  require(length(sample_ids) == samples && length(seeds) == samples && length(bad) == samples &&
              length(hidden) == samples,
          "source_ids, sample_ids, seeds, bad and hidden differ in length");
  require(format.has_pairs == branch_ids.has_value(), "pairs, and only they, need branch_ids");
  require(format.columns.empty(), "stored columns are not assembled");
  const AssembleJob::Inputs inputs{input_ids.data(),
                                   targets.data(),
                                   attention_mask.data(),
                                   document_ids.data(),
                                   branch_ids ? branches.data() : nullptr,
                                   source_ids.data(),
                                   sample_ids.data(),
                                   seeds.data(),
                                   bad.data(),
                                   hidden.data()};
  const nb::tuple owners = nb::make_tuple<nb::rv_policy::reference>(
      nb::find(format), input_ids, targets, attention_mask, document_ids, branches, source_ids,
      sample_ids, seeds, bad, hidden);
  const auto width = static_cast<int64_t>(input_ids.shape(1));
  new (self) BoundAssemble(owners, allocate, format, samples, width, inputs);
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
  nb::class_<NamedFormat>(module, "BatchFormat",
                          "What token batches hold. `fields` maps each key to a field's name, "
                          "and `columns` to the dtype of a stored column's entries.")
      .def("__init__", &make_format, "seq_len"_a, "row_length"_a, "segments"_a, "fields"_a,
           "columns"_a, nb::kw_only(), "has_pairs"_a = false, "pair_halves"_a = false,
           "pads_left"_a = false)
      .def(
          "size",
          [](const NamedFormat& self, int64_t samples, int64_t width) {
            return self.layout(samples, width).size;
          },
          "samples"_a, "width"_a, "The bytes that a batch's buffer needs.");

  nb::class_<OwnedSpec>(module, "GatherSpec", "How a loader's token sources are read.")
      .def("__init__", &make_spec, "format"_a, "sources"_a, "shards"_a, "paths"_a, "tables"_a);

  nb::class_<OwnedPlan>(module, "GatherPlan", "The pieces that make up some batches' samples.")
      .def("__init__", &make_plan, "spec"_a, "ranges"_a, "shard"_a, "start"_a, "placed"_a,
           "first_range"_a, "first_piece"_a, "source"_a, "source_ids"_a, "sample_ids"_a, "seeds"_a,
           "parts"_a = nb::none(), "scores_fillers"_a = false);

  nb::class_<BoundGather, Job>(module, "GatherJob", "Fills a buffer with a plan's samples.")
      .def("__init__", &make_gather, "plan"_a, "begin"_a, "end"_a, "allocate"_a, "width"_a)
      .def("batch", &batch_of<BoundGather>, "The finished job's fields, over its buffer.");

  nb::class_<BoundBundle, Job>(module, "GatherBundle", "Fills a buffer with several batches.")
      .def("__init__", &make_bundle, "plan"_a, "bounds"_a, "allocate"_a)
      .def("batches", &batches_of, "wrap"_a = nb::none(),
           "Each finished batch, with `wrap` applied to its arrays, and its `used`, `capacity` "
           "and `excluded`.");

  nb::class_<BoundAssemble, Job>(module, "AssembleJob", "Fills a buffer with the given samples.")
      .def("__init__", &make_assemble, "format"_a, "allocate"_a, "input_ids"_a, "targets"_a,
           "attention_mask"_a, "document_ids"_a, "source_ids"_a, "sample_ids"_a, "seeds"_a, "bad"_a,
           "hidden"_a, "branch_ids"_a = nb::none())
      .def("batch", &batch_of<BoundAssemble>, "The finished job's fields, over its buffer.");

  nb::class_<Owning<ScanJob>, Job>(module, "ScanJob", "Finds one id in ranges of tokens.")
      .def("__init__", &make_scan, "ranges"_a, "width"_a, "is_signed"_a, "id"_a)
      .def("places", &scanned_places, "Where the id is, in the ranges laid end to end.");
}

}  // namespace shardfeed
