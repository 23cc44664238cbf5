#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "speech/mel_shards.h"

namespace shardfeed {
namespace {

nb::tuple to_python(Strings strings) {
  return nb::make_tuple(to_numpy(std::move(strings.ends)), to_numpy(std::move(strings.bytes)));
}

nb::tuple to_python(MelTar tar) {
  return nb::make_tuple(to_python(std::move(tar.keys)), to_numpy(std::move(tar.headers)),
                        to_python(std::move(tar.faults)), to_python(std::move(tar.side_names)),
                        to_python(std::move(tar.side_contents)));
}

nb::tuple to_python(TarListing tar) {
  return nb::make_tuple(to_python(std::move(tar.names)), to_numpy(std::move(tar.ranges)),
                        to_python(std::move(tar.contents)));
}

template <auto scan>
nb::tuple scan_on_disk(const FileTable& table, bool with_sides) {
  require(table.size() == 1, "the table must hold one file");
  std::invoke_result_t<decltype(scan), TarReader&, bool> found;
  {
    ReleasedGil released;
    int64_t file = 0, offset = 0, size = 0;
    const Ranges range{&table, 1, &file, &offset, &size};
    RangeReader reader(range, 0, 1);
    TarReader tar(table[0].path, table[0].size, [&](int64_t from, int64_t count) {
      offset = from, size = count;
      return std::string_view(reinterpret_cast<const char*>(reader.read(0)), size);
    });
    try {
      found = scan(tar, with_sides);
    } catch (const BrokenTar&) {
      reader.finish();  // a file that changed meanwhile is reported as that
      throw;
    }
    reader.finish();
  }
  return to_python(std::move(found));
}

template <auto scan>
nb::tuple scan_through(const std::function<nb::bytes(int64_t, int64_t)>& read, std::string path,
                       int64_t size, bool with_sides) {
  nb::bytes window;
  TarReader tar(std::move(path), size, [&](int64_t offset, int64_t count) {
    window = read(offset, count);
    return std::string_view(window.c_str(), window.size());
  });
  return to_python(scan(tar, with_sides));
}

nb::tuple mel_header(const nb::bytes& head, int64_t size) {
  const MelHeader header = parse_mel_header({head.c_str(), head.size()}, size);
  return nb::make_tuple(nb::make_tuple(header.offset, header.bands, header.frames, header.layout),
                        nb::bytes(header.fault.data(), header.fault.size()));
}

StringsView view_of(const In<int64_t>& ends, const In<uint8_t>& bytes) {
  return {ends.data(), length(ends) - 1, bytes.data(), length(bytes)};
}

// The strings are copied out first, so that the GIL is free while a cold index is paged in.
nb::typed<nb::list, nb::str> take_strings(In<int64_t> ends, In<uint8_t> bytes, In<int64_t> rows) {
  Strings taken;
  {
    ReleasedGil released;
    const StringsView all = view_of(ends, bytes);
    for (int64_t i = 0; i < length(rows); ++i) taken.push_back(all.at(rows(i)));
  }
  nb::list texts;
  for (int64_t i = 0; i < length(rows); ++i) {
    const char* start = reinterpret_cast<const char*>(taken.bytes.data()) + taken.ends[i];
    PyObject* text =
        PyUnicode_DecodeUTF8(start, taken.ends[i + 1] - taken.ends[i], "surrogateescape");
    if (!text) throw nb::python_error();
    texts.append(nb::steal(text));
  }
  return texts;
}

Out<uint64_t> hash_strings(In<int64_t> ends, In<uint8_t> bytes, In<int64_t> rows) {
  std::vector<uint64_t> hashes(rows.size());
  {
    ReleasedGil released;
    const StringsView all = view_of(ends, bytes);
    for (int64_t i = 0; i < length(rows); ++i) hashes[i] = stable_hash(all.at(rows(i)));
  }
  return to_numpy(std::move(hashes));
}

}  // namespace

void bind_speech(nb::module_& module) {
  nb::exception<BrokenTar>(module, "BrokenTar",
                           nb::module_::import_("shardfeed._errors").attr("DataError"));
  module.attr("LONGEST_MEL_HEADER") = kLongestMelHeader;
  module.attr("FRAME_MAJOR") = kFrameMajor;
  module.def("mel_header", &mel_header, "head"_a, "size"_a,
             "((offset, bands, frames, layout), fault) of a .npy file that starts with head.");
  module.def("scan_mel_tar", &scan_on_disk<scan_mel_tar>, "table"_a, "with_sides"_a,
             "(keys, headers, faults, side names, side contents) of a table's one file.");
  module.def("scan_mel_tar_through", &scan_through<scan_mel_tar>, "read"_a, "path"_a, "size"_a,
             "with_sides"_a,
             "The same, where read(offset, size) gives at least that many bytes of the tar.");
  module.def("list_tar", &scan_on_disk<list_tar>, "table"_a, "with_sides"_a,
             "(names, offsets and sizes, side contents) of a table's one file.");
  module.def("list_tar_through", &scan_through<list_tar>, "read"_a, "path"_a, "size"_a,
             "with_sides"_a, "The same, through read(offset, size).");
  module.def("take_strings", &take_strings, "ends"_a, "bytes"_a, "rows"_a,
             "Some strings of a column.");
  module.def("hash_strings", &hash_strings, "ends"_a, "bytes"_a, "rows"_a,
             "A hash of some strings of a column, the same in every release.");
}

}  // namespace shardfeed
