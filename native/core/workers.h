// Threads that fill batches. They never take the GIL, so they neither wait for the training
// thread nor slow it down.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace shardfeed {

struct Queue;

// The reading of one batch. It runs once: on a worker, or on a thread that waits for batches.
class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  virtual ~Job() = default;

  bool done() const { return state_.load(std::memory_order_acquire) == State::done; }
  bool succeeded() const { return done() && !error_; }

  // Runs the job here if no worker has begun it, or else another that waits for one. Returns
  // whether it is done.
  bool wait_for(std::chrono::milliseconds patience);

  // Throws what the finished job threw, if anything.
  void rethrow() const;

  // Whether a worker is running the job, or may still begin it.
  bool in_use() const;

  // Makes sure that no worker touches the job from now on. Call it before freeing a submitted
  // job, or the memory that it uses.
  void withdraw();

  // For the loader's statistics: the batch's tokens or frames, without and with its padding.
  int64_t used = 0;
  int64_t capacity = 0;
  int64_t excluded = 0;  // the tokens or utterances that exclude() has hidden from it

  // The rows whose samples could not be made, each with a message. A kernel writes such a row as
  // unscored zeros and goes on; the loader then raises the error, or counts it under skip_bad.
  std::vector<std::pair<int64_t, std::string>> bad_rows;

 protected:
  virtual void run() = 0;

 private:
  friend class Workers;
  friend struct Queue;
  enum class State { idle, queued, running, done };

  void execute();
  bool unqueue();

  std::atomic<State> state_{State::idle};
  std::exception_ptr error_;
  std::shared_ptr<Queue> queue_;
};

class Workers {
 public:
  explicit Workers(int threads);
  Workers(const Workers&) = delete;
  ~Workers() { close(); }

  void submit(Job& job);

  // Tells the threads to end, and returns them to be joined. Jobs that they had not begun run when
  // they are waited for.
  std::vector<std::thread> stop();

  // Stops the threads and joins them.
  void close();

 private:
  static void work(const std::shared_ptr<Queue>& queue);

  std::shared_ptr<Queue> queue_;
  std::vector<std::thread> threads_;
};

}  // namespace shardfeed
