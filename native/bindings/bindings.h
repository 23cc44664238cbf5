// Bindings check their arguments, release the GIL and delegate. They hold no algorithm.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "core/workers.h"
#include "storage/files.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace shardfeed {

template <class T>
using In = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Out = nb::ndarray<nb::numpy, T, nb::ndim<1>>;
using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Use this, not nb::gil_scoped_release. Before 3.14, an exiting Python ends a daemon thread that
// asks for the GIL by unwinding its stack, which from a destructor aborts the whole process.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <class Array>
int64_t length(const Array& array) {
  return static_cast<int64_t>(array.size());
}

template <class T>
std::vector<T> to_vector(const In<T>& array) {
  return {array.data(), array.data() + array.size()};
}

inline std::string encode_path(const nb::str& path) {
  const nb::bytes encoded = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(path.ptr()));
  if (!encoded.is_valid()) throw nb::python_error();
  return {encoded.c_str(), encoded.size()};
}

// Hands a vector to NumPy without a copy.
template <class T>
Out<T> to_numpy(std::vector<T> values) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return Out<T>(owned->data(), {owned->size()}, owner);
}

// A job that keeps alive the Python objects whose memory it uses. Submitted jobs must be of this
// type: it withdraws the job before anything is freed.
template <class Kernel>
class Owning final : public Kernel {
 public:
  template <class... Args>
  explicit Owning(nb::object owners, Args&&... args)
      : Kernel(std::forward<Args>(args)...), owners_(std::move(owners)) {}
  ~Owning() override {
    if (!this->in_use()) return;
    ReleasedGil released;  // the job may be stuck in a read
    this->withdraw();
  }

 private:
  nb::object owners_;
};

// Ranges with the arrays behind them. Python knows it as Ranges.
struct OwnedRanges : Ranges {
  nb::object table;
  std::vector<In<int64_t>> arrays;
  In<uint8_t> bytes;
};

void bind_buffers(nb::module_& module);
void bind_files(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_tokens(nb::module_& module);
void bind_order(nb::module_& module);
void bind_workers(nb::module_& module);
void bind_speech(nb::module_& module);
void bind_audio(nb::module_& module);
void bind_speech_batches(nb::module_& module);

}  // namespace shardfeed
