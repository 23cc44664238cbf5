// Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work.
//
// A job chooses its buffer only when it runs, and prefers one that its own thread wrote last. The
// lines of any other are in another core's cache. Where the two share no L3 cache, as across the
// chiplets of an AMD processor, fetching them makes a token batch 2.5 times as slow.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "bindings.h"

namespace shardfeed {

struct Buffer {
  Memory memory;
  std::thread::id writer;  // the last
};

struct Shelf;

// The right to one buffer of a shelf. Only claim() may be called without the GIL.
class Loan {
 public:
  explicit Loan(std::shared_ptr<Shelf> shelf);
  Loan(const Loan&) = delete;
  ~Loan();

  // Chooses the buffer, for the calling thread to write.
  uint8_t* claim();

 private:
  std::shared_ptr<Shelf> shelf_;
  std::optional<Buffer> buffer_;
};

// A loan, and the Python object whose death ends it. That runs no Python code, in which a Ctrl-C
// would be ignored.
struct OwnedLoan {
  Loan* loan;
  nb::object owner;
};

// Has a buffer of `size` bytes set aside for a job. `allocate` is a BufferLender, or any function
// from a size to a uint8 array.
OwnedLoan borrow(nb::handle allocate, int64_t size);

}  // namespace shardfeed
