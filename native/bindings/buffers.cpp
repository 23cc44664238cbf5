#include "buffers.h"

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "arrays.h"

namespace shardfeed {
namespace {

// With this many buffers to spare, a thread nearly always finds one of its own. More only spread
// the batches over more of the cache.
constexpr int64_t kChoice = 1;
constexpr int64_t kLargestCached = 8 << 20;  // bytes. Larger buffers leave the cache anyway

// Guards all shelves. It is never held while memory is allocated or freed, which may run Python.
std::mutex shelves;

}  // namespace

// Buffers of one size.
struct Shelf {
  int64_t size;
  int64_t most_spare;
  int64_t promised = 0;     // to loans that have not chosen yet
  std::deque<Buffer> free;  // the one that came back last is at the back

  Shelf(int64_t size, int64_t most_spare) : size(size), most_spare(most_spare) {}

  int64_t spare() const {
    std::lock_guard lock(shelves);
    return length(free) - promised;
  }

  void add(nb::handle allocate) {
    const nb::object made = allocate(size);
    Buffer buffer;
    require(nb::try_cast(made, buffer.memory, false),
            "a buffer must be writable, contiguous bytes");
    require(length(buffer.memory) >= size, "the buffer is too small");
    require(reinterpret_cast<uintptr_t>(buffer.memory.data()) % 8 == 0,
            "the buffer is not aligned");
    std::lock_guard lock(shelves);
    free.push_front(std::move(buffer));
  }

  void trim() {
    std::vector<Buffer> dropped;
    std::lock_guard lock(shelves);
    for (; length(free) - promised > most_spare; free.pop_front())
      dropped.push_back(std::move(free.front()));
  }
};

Loan::Loan(std::shared_ptr<Shelf> shelf) : shelf_(std::move(shelf)) {
  std::lock_guard lock(shelves);
  ++shelf_->promised;
}

Loan::~Loan() {
  if (std::lock_guard lock(shelves); buffer_)
    shelf_->free.push_back(std::move(*buffer_));
  else
    --shelf_->promised;
  shelf_->trim();
}

uint8_t* Loan::claim() {
  if (buffer_) return buffer_->memory.data();  // a forked child runs an unfinished job again
  const auto self = std::this_thread::get_id();
  std::lock_guard lock(shelves);
  auto& free = shelf_->free;
  auto chosen = free.end() - 1;
  while (chosen->writer != self && chosen != free.begin()) --chosen;  // or else the coldest
  buffer_ = Buffer{std::move(chosen->memory), self};
  free.erase(chosen);
  --shelf_->promised;
  return buffer_->memory.data();
}

namespace {

// Promises one buffer of a shelf, which then has at least `choice` others to spare.
OwnedLoan lend(std::shared_ptr<Shelf> shelf, nb::handle allocate, int64_t choice) {
  while (shelf->spare() <= std::min(choice, shelf->most_spare)) shelf->add(allocate);
  Loan* const loan = new Loan(std::move(shelf));
  return {loan, nb::capsule(loan, [](void* ended) noexcept { delete static_cast<Loan*>(ended); })};
}

// Lends buffers, each of which comes back when the last array or tensor over it dies.
class BufferLender {
 public:
  // It keeps the `needed` buffers, and `spare_bytes` more for callers that hold many batches.
  BufferLender(nb::callable allocate, int64_t needed, int64_t spare_bytes)
      : allocate_(std::move(allocate)), needed_(needed), spare_bytes_(spare_bytes) {}
  BufferLender(const BufferLender&) = delete;
  ~BufferLender() { release(); }

  OwnedLoan promise(int64_t size, int64_t choice) {
    require(size >= 0, "a buffer's size is negative");
    if (!shelf_ || size > shelf_->size) {
      size += size / 16;  // batches that differ a little share buffers
      release();
      shelf_ = std::make_shared<Shelf>(size, needed_ + spare_bytes_ / (size + 1));
    }
    return lend(shelf_, allocate_, shelf_->size <= kLargestCached ? choice : 0);
  }

  nb::object take(int64_t size) {
    const auto [loan, owner] = promise(size, 0);
    return array_over(owner, loan->claim(), Dtype::uint8, {size});
  }

  void release() {
    if (const auto shelf = std::exchange(shelf_, nullptr)) {
      shelf->most_spare = 0;
      shelf->trim();
    }
  }

 private:
  nb::callable allocate_;
  int64_t needed_, spare_bytes_;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace

OwnedLoan borrow(nb::handle allocate, int64_t size) {
  if (BufferLender* lender; nb::try_cast(allocate, lender, false) && lender)
    return lender->promise(size, kChoice);
  return lend(std::make_shared<Shelf>(size, 0), allocate, 0);
}

void bind_buffers(nb::module_& module) {
  const auto unlock = [] { shelves.unlock(); };
  pthread_atfork([] { shelves.lock(); }, unlock, unlock);

  nb::class_<BufferLender>(module, "BufferLender",
                           "Lends uint8 arrays. Each comes back when the last view of it dies.")
      .def(nb::init<nb::callable, int64_t, int64_t>(), "allocate"_a, "needed"_a, "spare_bytes"_a)
      .def("take", &BufferLender::take, "size"_a,
           nb::sig("def take(self, size: int) -> numpy.ndarray"))
      .def("release", &BufferLender::release, "Keep nothing. What is lent is freed when it dies.");
}

}  // namespace shardfeed
