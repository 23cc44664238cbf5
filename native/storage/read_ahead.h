// Reads on a pool of threads, for file systems where every call waits for a network.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>

#include "storage/local_file.h"

namespace shardfeed {

// One range, opened, read and checked by whichever thread comes to it first.
class EarlyRead {
 public:
  // Queues the read. It is dropped if nobody holds it when its turn comes. A thread is started
  // whenever all are busy, so the number of reads in flight follows the latency.
  static std::shared_ptr<EarlyRead> start(std::shared_ptr<const LocalFile> file, int64_t offset,
                                          int64_t size);

  EarlyRead(std::shared_ptr<const LocalFile> file, int64_t offset, int64_t size)
      : file_(std::move(file)), offset_(offset), size_(size) {}

  // The bytes, or null if the read failed. Call it once.
  const uint8_t* wait();
  int64_t nanoseconds() const { return nanoseconds_; }  // that the read itself took

  // Does the read, unless another thread has begun it.
  void run();

 private:
  std::shared_ptr<const LocalFile> file_;
  int64_t offset_, size_, nanoseconds_ = 0;
  std::unique_ptr<uint8_t[]> bytes_;
  std::atomic<bool> begun_{false};
  std::promise<void> done_;
  std::future<void> result_ = done_.get_future();
};

int64_t now_ns();

}  // namespace shardfeed
