#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/isa.h"

using namespace shardfeed;

NB_MODULE(_native, module) {
  module.doc() = "Whole-batch kernels. Private.";
  nb::set_leak_warnings(false);  // a loader may be alive at exit

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DataError& error) {
      const nb::object type = nb::module_::import_("shardfeed._errors").attr("DataError");
      PyErr_SetObject(type.ptr(), nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
    }
  });

  module.def("available_isas", &available_isas, "This machine's instruction sets, best first.");
  module.def("use_isa", &use_isa, "name"_a, "Make every kernel use this instruction set.");

  bind_buffers(module);
  bind_files(module);
  bind_workers(module);
  bind_tokens(module);
  bind_packing(module);
  bind_order(module);
  bind_speech(module);
  bind_audio(module);
  bind_speech_batches(module);
}
