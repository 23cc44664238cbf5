#include "workers.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "errors.h"

namespace shardfeed {
namespace {

int forks() {
  static std::atomic<int> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

}  // namespace

struct Queue {
  std::mutex mutex;
  std::condition_variable submitted, finished;
  std::deque<Job*> jobs;
  bool closed = false;

  // A forked child has none of the threads, and its copy of the mutex may be locked for good.
  bool inherited() const { return born != forks(); }
  const int born = forks();
};

void Job::execute() {
  try {
    run();
  } catch (...) {
    error_ = std::current_exception();
  }
}

// With the queue's mutex held: takes the job back if no worker has begun it.
bool Job::unqueue() {
  if (state_ != State::queued) return false;
  queue_->jobs.erase(std::find(queue_->jobs.begin(), queue_->jobs.end(), this));
  state_ = State::idle;
  return true;
}

bool Job::wait_for(std::chrono::milliseconds patience) {
  if (done()) return true;
  if (queue_ && !queue_->inherited()) {
    std::unique_lock lock(queue_->mutex);
    if (state_ != State::idle && !unqueue())
      return queue_->finished.wait_for(lock, patience, [&] { return done(); });
  }
  execute();
  state_ = State::done;
  return true;
}

void Job::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

void Job::withdraw() {
  if (!queue_ || done() || queue_->inherited()) return;
  std::unique_lock lock(queue_->mutex);
  if (!unqueue()) queue_->finished.wait(lock, [&] { return state_ != State::running; });
}

Workers::Workers(int threads) : queue_(std::make_shared<Queue>()) {
  require(threads >= 0 && threads <= 1024, "threads must be from 0 to 1024");
  try {
    for (int i = 0; i < threads; ++i) threads_.emplace_back(work, queue_);
  } catch (...) {
    close();
    throw;
  }
}

void Workers::submit(Job& job) {
  require(job.state_ == Job::State::idle && !job.queue_, "a job can be submitted only once");
  if (threads_.empty() || queue_->inherited()) return;
  job.queue_ = queue_;
  {
    std::lock_guard lock(queue_->mutex);
    job.state_ = Job::State::queued;
    queue_->jobs.push_back(&job);
  }
  queue_->submitted.notify_one();
}

void Workers::close() {
  if (threads_.empty()) return;
  if (queue_->inherited()) {
    // Joining or destroying a thread that does not exist is fatal, so the handles are leaked.
    // Each thread's reference to the queue is never dropped either.
    new std::vector<std::thread>(std::move(threads_));
  } else {
    {
      std::lock_guard lock(queue_->mutex);
      queue_->closed = true;
    }
    queue_->submitted.notify_all();
    for (auto& thread : threads_) thread.join();
  }
  threads_.clear();
}

void Workers::work(const std::shared_ptr<Queue>& queue) {
  sigset_t interrupt;  // Ctrl-C belongs to the main thread
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);
#if defined(__linux__)
  pthread_setname_np(pthread_self(), "shardfeed-read");
#endif

  std::unique_lock lock(queue->mutex);
  while (true) {
    queue->submitted.wait(lock, [&] { return queue->closed || !queue->jobs.empty(); });
    if (queue->closed) return;
    Job* job = queue->jobs.front();
    queue->jobs.pop_front();
    job->state_ = Job::State::running;
    lock.unlock();
    job->execute();
    lock.lock();
    job->state_ = Job::State::done;  // its owner may free it from here on
    queue->finished.notify_all();
  }
}

}  // namespace shardfeed
