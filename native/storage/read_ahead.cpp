#include "storage/read_ahead.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/threads.h"

namespace shardfeed {
namespace {

constexpr size_t kMostThreads = 128;
constexpr auto kIdleLife = std::chrono::seconds(1);

// Its threads are detached, and end when they are idle, so nothing has to close it.
class ReadPool {
 public:
  // Never destroyed, as its threads may outlive static objects. A forked child, which has none of
  // them, starts a new one.
  static ReadPool& instance() { return *current_; }

  void submit(const std::shared_ptr<EarlyRead>& read) {
    std::lock_guard lock(mutex_);
    queue_.push_back(read);
    if (queue_.size() <= idle_) return submitted_.notify_one();
    if (threads_ >= std::min(kMostThreads, descriptor_budget() / 2)) return;  // each holds a file
    try {
      std::thread([this] { work(); }).detach();
      ++threads_;
    } catch (const std::system_error&) {  // whoever waits for the read then does it
    }
  }

 private:
  void work() {
    become_background_thread("shardfeed-ahead");
    std::unique_lock lock(mutex_);
    while (true) {
      ++idle_;
      const bool has_work = submitted_.wait_for(lock, kIdleLife, [&] { return !queue_.empty(); });
      --idle_;
      if (!has_work) break;
      const std::weak_ptr<EarlyRead> next = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (const auto read = next.lock()) read->run();
      lock.lock();
    }
    --threads_;
  }

  static ReadPool* current_;
  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<std::weak_ptr<EarlyRead>> queue_;
  size_t threads_ = 0, idle_ = 0;
};

ReadPool* ReadPool::current_ = [] {
  pthread_atfork(nullptr, nullptr, [] { current_ = new ReadPool; });
  return new ReadPool;
}();

}  // namespace

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::shared_ptr<EarlyRead> EarlyRead::start(std::shared_ptr<const LocalFile> file, int64_t offset,
                                            int64_t size) {
  auto read = std::make_shared<EarlyRead>(std::move(file), offset, size);
  ReadPool::instance().submit(read);
  return read;
}

const uint8_t* EarlyRead::wait() {
  run();
  result_.wait();
  return bytes_.get();
}

void EarlyRead::run() {
  if (begun_.exchange(true)) return;
  const int64_t began = now_ns();
  try {
    bytes_.reset(new uint8_t[size_]);
    const auto descriptor = file_->open();
    file_->read(*descriptor, offset_, size_, bytes_.get());
    file_->check(*descriptor);
  } catch (const std::exception&) {  // the reader tries again when the range is due
    bytes_.reset();
  }
  nanoseconds_ = now_ns() - began;
  done_.set_value();
}

}  // namespace shardfeed
