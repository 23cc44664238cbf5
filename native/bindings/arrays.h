// Makes NumPy arrays over existing memory, for the code that runs once a batch.
//
// nb::ndarray and numpy.ndarray() take several times as long, which a small batch notices. This
// calls NumPy's C API through its table of functions, whose order is part of NumPy's ABI, so the
// build needs no NumPy headers.
#pragma once

#include <initializer_list>
#include <iterator>

#include "bindings.h"

namespace shardfeed {

enum class Dtype { boolean = 0, uint8 = 2, int32 = 5, int64 = 7 };  // NumPy's numbers
static_assert(sizeof(int) == 4 && sizeof(long) == 8, "5 is NumPy's int, and 7 its long");

inline void** numpy_api() {
  static void** table = nullptr;
  if (table) return table;
  const bool is_first =
      nb::str(nb::module_::import_("numpy").attr("__version__")).c_str()[0] == '1';
  const char* const name = is_first ? "numpy.core.multiarray" : "numpy._core.multiarray";
  const auto capsule = nb::cast<nb::capsule>(nb::module_::import_(name).attr("_ARRAY_API"));
  return table = static_cast<void**>(capsule.data());
}

// A writable, contiguous array at `data`, which keeps `owner` alive.
template <class Shape = std::initializer_list<Py_ssize_t>>
nb::object array_over(nb::handle owner, void* data, Dtype dtype, const Shape& shape) {
  constexpr int kType = 2, kDescrFromType = 45, kNewFromDescr = 94, kSetBaseObject = 282;
  constexpr int kWritable = 0x400;
  using DescrFromType = PyObject* (*)(int);
  using NewFromDescr = PyObject* (*)(void* type, PyObject* descr, int axes, const Py_ssize_t* shape,
                                     const Py_ssize_t* strides, void* data, int flags, PyObject*);
  using SetBaseObject = int (*)(PyObject* array, PyObject* base);

  void** const api = numpy_api();
  PyObject* const descr = reinterpret_cast<DescrFromType>(api[kDescrFromType])(int(dtype));
  nb::object array = nb::steal(reinterpret_cast<NewFromDescr>(api[kNewFromDescr])(
      api[kType], descr, int(shape.size()), std::data(shape), nullptr, data, kWritable, nullptr));
  const auto set_base = reinterpret_cast<SetBaseObject>(api[kSetBaseObject]);
  if (!array.is_valid() || set_base(array.ptr(), owner.inc_ref().ptr()) != 0)
    throw nb::python_error();
  return array;
}

}  // namespace shardfeed
