// Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work.
#include <memory>

#include "arrays.h"
#include "bindings.h"

namespace shardfeed {
namespace {

// Lends buffers, each of which comes back when the last array or tensor over it dies. That runs no
// Python code, in which a Ctrl-C would be ignored. The GIL guards all of it.
class BufferLender {
 public:
  // It keeps the `needed` buffers, and `spare_bytes` more for callers that hold many batches.
  BufferLender(nb::callable allocate, int64_t needed, int64_t spare_bytes)
      : allocate_(std::move(allocate)), needed_(needed), spare_bytes_(spare_bytes) {}

  nb::object take(int64_t size) {
    require(size >= 0, "a buffer's size is negative");
    if (size > size_) size_ = size + size / 16;  // batches that differ a little share buffers
    auto loan = std::make_unique<Loan>(Loan{{}, free_, needed_ + spare_bytes_ / (size_ + 1)});
    if (!free_->empty()) {
      loan->memory = std::move(free_->back());
      free_->pop_back();
    }
    if (!loan->memory.is_valid() || length(loan->memory) < size)
      loan->memory = nb::cast<Memory>(allocate_(size_), false);
    require(length(loan->memory) >= size, "allocate gave too few bytes");
    uint8_t* const data = loan->memory.data();
    return array_over(nb::capsule(loan.release(), give_back), data, Dtype::uint8, {size});
  }

  void release() { free_ = std::make_shared<std::vector<Memory>>(); }

 private:
  struct Loan {
    Memory memory;
    std::weak_ptr<std::vector<Memory>> free;
    int64_t most_free;
  };

  static void give_back(void* pointer) noexcept {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    if (const auto free = loan->free.lock(); free && length(*free) < loan->most_free)
      free->push_back(std::move(loan->memory));
  }

  nb::callable allocate_;
  int64_t needed_, spare_bytes_, size_ = 0;
  std::shared_ptr<std::vector<Memory>> free_ = std::make_shared<std::vector<Memory>>();
};

}  // namespace

void bind_buffers(nb::module_& module) {
  nb::class_<BufferLender>(module, "BufferLender",
                           "Lends uint8 arrays. Each comes back when the last view of it dies.")
      .def(nb::init<nb::callable, int64_t, int64_t>(), "allocate"_a, "needed"_a, "spare_bytes"_a)
      .def("take", &BufferLender::take, "size"_a,
           nb::sig("def take(self, size: int) -> numpy.ndarray"))
      .def("release", &BufferLender::release, "Keep nothing. What is lent is freed when it dies.");
}

}  // namespace shardfeed
