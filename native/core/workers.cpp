#include "core/workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/errors.h"
#include "core/threads.h"

namespace shardfeed {
namespace {

int forks() {
  static std::atomic<int> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

// Sleeping and being woken takes longer than many a batch, so a thread first polls for a moment.
template <class Ready>
bool poll(Ready ready) {
  if (ready()) return true;
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (std::chrono::steady_clock::now() < end)
    if (ready()) return true;
  return false;
}

}  // namespace

using Lock = std::unique_lock<std::mutex>;

struct Queue {
  std::mutex mutex;
  std::condition_variable submitted, finished;
  std::deque<Job*> jobs;
  std::atomic<size_t> length{0};  // of `jobs`, for polling without the mutex
  size_t polling = 0;             // workers that will see a new job without being woken
  bool closed = false;

  Lock lock() {
    if (!poll([&] { return mutex.try_lock(); })) mutex.lock();
    return Lock(mutex, std::adopt_lock);
  }

  void run_first(Lock& held) {
    Job* const job = jobs.front();
    jobs.pop_front();
    --length;
    job->state_ = Job::State::running;
    held.unlock();
    job->execute();
    held = lock();
    job->state_ = Job::State::done;  // its owner may free it from here on
    finished.notify_all();
  }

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
  --queue_->length;
  state_ = State::idle;
  return true;
}

bool Job::wait_for(std::chrono::milliseconds patience) {
  if (done()) return true;
  if (queue_ && !queue_->inherited()) {
    Lock lock = queue_->lock();
    if (state_ != State::idle && !unqueue()) {
      // Batches are wanted faster than they come, so this thread's core is put to use as well.
      if (!done() && !queue_->closed && !queue_->jobs.empty()) {
        queue_->run_first(lock);
        return done();
      }
      lock.unlock();
      if (poll([&] { return done(); })) return true;
      lock.lock();
      return queue_->finished.wait_for(lock, patience, [&] { return done(); });
    }
  }
  execute();
  state_ = State::done;
  return true;
}

void Job::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

bool Job::in_use() const { return queue_ && !done() && !queue_->inherited(); }

void Job::withdraw() {
  if (!in_use()) return;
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
  Lock lock = queue_->lock();
  job.state_ = Job::State::queued;
  queue_->jobs.push_back(&job);
  const bool seen = ++queue_->length <= queue_->polling;
  lock.unlock();
  if (!seen) queue_->submitted.notify_one();
}

std::vector<std::thread> Workers::stop() {
  auto threads = std::exchange(threads_, {});
  if (threads.empty()) return {};
  if (queue_->inherited()) {
    // Joining or destroying a thread that does not exist is fatal, so the handles are leaked.
    // Each thread's reference to the queue is never dropped either.
    new std::vector<std::thread>(std::move(threads));
    return {};
  }
  {
    std::lock_guard lock(queue_->mutex);
    queue_->closed = true;
  }
  queue_->submitted.notify_all();
  return threads;
}

void Workers::close() {
  for (auto& thread : stop()) thread.join();
}

void Workers::work(const std::shared_ptr<Queue>& queue) {
  become_background_thread("shardfeed-read");
#if defined(__linux__)
  if (sched_getscheduler(0) == SCHED_OTHER) {  // the same share of time, but waking preempts nobody
    const sched_param none{};
    sched_setscheduler(0, SCHED_BATCH, &none);
  }
#endif

  Lock lock(queue->mutex);
  while (true) {
    if (queue->jobs.empty() && queue->polling == 0) {
      ++queue->polling;
      lock.unlock();
      poll([&] { return queue->length > 0; });
      lock = queue->lock();
      --queue->polling;
    }
    queue->submitted.wait(lock, [&] { return queue->closed || !queue->jobs.empty(); });
    if (queue->closed) return;
    queue->run_first(lock);
  }
}

}  // namespace shardfeed
