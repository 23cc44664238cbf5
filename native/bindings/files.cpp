#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>
#include <variant>

#include "bindings.h"
#include "storage/levels.h"
#include "storage/pieces.h"

namespace shardfeed {
namespace {

// Python's own mmap keeps a descriptor for each mapping, which a mix of many sources cannot afford.
Out<const uint8_t> map_file(const nb::str& path) {
  struct Mapping {
    void* address = nullptr;
    size_t size = 0;
    ~Mapping() {
      if (size) munmap(address, size);
    }
  };
  auto* mapping = new Mapping;
  nb::capsule owner(mapping, [](void* p) noexcept { delete static_cast<Mapping*>(p); });

  const int fd = open(encode_path(path).c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status;
  bool good = fd >= 0 && fstat(fd, &status) == 0;
  if (good && status.st_size > 0) {
    mapping->address = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, fd, 0);
    good = mapping->address != MAP_FAILED;
    if (good) mapping->size = status.st_size;
    flock(fd, LOCK_SH | LOCK_NB);  // it lasts as long as the mapping, and tells others of it
  }
  if (!good) PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path.ptr());
  if (fd >= 0) close(fd);
  if (!good) throw nb::python_error();
  return Out<const uint8_t>(mapping->size ? mapping->address : mapping, {mapping->size}, owner);
}

void make_table(FileTable* self, const std::vector<nb::str>& paths,
                const std::vector<int64_t>& sizes, const std::vector<int64_t>& mtimes_ns,
                const FileTable* after) {
  require(sizes.size() == paths.size() && mtimes_ns.size() == paths.size(),
          "paths, sizes and mtimes_ns differ in length");
  std::vector<FileTable::Entry> entries;
  entries.reserve(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) {
    require(sizes[i] >= 0, "a file's size is negative");
    entries.push_back({encode_path(paths[i]), sizes[i], mtimes_ns[i]});
  }
  new (self) FileTable(std::move(entries), after);
}

void make_ranges(OwnedRanges* self, const FileTable& table, In<int64_t> file, In<int64_t> offset,
                 In<int64_t> size, std::optional<In<uint8_t>> staged,
                 std::optional<In<int64_t>> staged_at, bool clustered) {
  require(offset.size() == file.size() && size.size() == file.size(),
          "file, offset and size differ in length");
  require(staged.has_value() == staged_at.has_value(), "staged and staged_at go together");
  OwnedRanges ranges{{&table, length(file), file.data(), offset.data(), size.data()},
                     nb::find(table),
                     {file, offset, size},
                     {}};
  if (staged) {
    require(staged_at->size() == file.size(), "file and staged_at differ in length");
    ranges.staged = staged->data();
    ranges.staged_size = length(*staged);
    ranges.staged_at = staged_at->data();
    ranges.bytes = *staged;
    ranges.arrays.push_back(*staged_at);
  }
  ranges.clustered = clustered;
  ranges.check();
  new (self) OwnedRanges(std::move(ranges));
}

nb::bytes read_range(const OwnedRanges& ranges, int64_t i) {
  require(i >= 0 && i < ranges.count, "there is no such range");
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, ranges.size[i]));
  if (!bytes.is_valid()) throw nb::python_error();
  auto* out = reinterpret_cast<uint8_t*>(PyBytes_AsString(bytes.ptr()));
  {
    ReleasedGil released;
    RangeReader reader(ranges, i, i + 1);
    reader.read_into(i, out);
    reader.finish();
  }
  return bytes;
}

Out<int64_t> copy(const std::vector<std::variant<nb::str, nb::bytes>>& sources, In<int64_t> source,
                  In<int64_t> offset, In<int64_t> size, Memory out, In<int64_t> target,
                  KeptMappings* kept) {
  require(offset.size() == source.size() && size.size() == source.size() &&
              target.size() == source.size(),
          "source, offset, size and target differ in length");
  std::vector<PieceSource> from;
  for (const auto& one : sources) {
    if (const auto* bytes = std::get_if<nb::bytes>(&one))
      from.push_back({{}, static_cast<const uint8_t*>(bytes->data()), length(*bytes)});
    else
      from.push_back({encode_path(std::get<nb::str>(one))});
  }
  const Pieces pieces{length(source), source.data(), offset.data(), size.data(), target.data()};
  std::vector<int64_t> lost;
  {
    ReleasedGil released;
    lost = copy_pieces(from, pieces, out.data(), length(out), kept);
  }
  return to_numpy(std::move(lost));
}

int64_t unpack(In<uint8_t> data, int width, int64_t skip, int64_t counted,
               nb::ndarray<uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> out) {
  ReleasedGil released;
  return unpack_hybrid(data.data(), length(data), width, skip, counted, out.data(), length(out));
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("map_file", &map_file, "path"_a, "A file's bytes, mapped read-only.");
  nb::class_<KeptMappings>(module, "KeptMappings", "What copy_pieces mapped last. For one thread.")
      .def(nb::init<>());
  module.def("copy_pieces", &copy, "sources"_a, "source"_a, "offset"_a, "size"_a,
             "out"_a.noconvert(), "target"_a, "kept"_a.none() = nb::none(),
             "Copy pieces of files and of bytes into out. Returns the files that failed.");
  module.def("unpack_hybrid", &unpack, "data"_a, "width"_a, "skip"_a, "counted"_a,
             "out"_a.noconvert(),
             "Fill out with Parquet's packed values after skip. Counts those passed over.");

  nb::class_<FileTable>(module, "FileTable", "Files, as they were when the data was opened.")
      .def("__init__", &make_table, "paths"_a, "sizes"_a, "mtimes_ns"_a,
           "after"_a.none() = nb::none(), nb::keep_alive<1, 5>())
      .def("set_mtime", &FileTable::set_mtime, "file"_a, "mtime_ns"_a);

  nb::class_<OwnedRanges>(module, "Ranges",
                          "Byte ranges of a table's files. Where staged_at[i] is not negative, "
                          "range i is taken from that place in staged instead.")
      .def("__init__", &make_ranges, "table"_a, "file"_a, "offset"_a, "size"_a,
           "staged"_a = nb::none(), "staged_at"_a = nb::none(), "clustered"_a = false)
      .def("__len__", [](const OwnedRanges& ranges) { return ranges.count; })
      .def("read", &read_range, "i"_a, "The bytes of range i. Any thread may call it.");
}

}  // namespace shardfeed
