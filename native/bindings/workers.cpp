#include <unistd.h>

#include "bindings.h"
#include "core/threads.h"

namespace shardfeed {
namespace {

// A finished job costs no release of the GIL, which another thread might keep for milliseconds.
void wait(Job& job) {
  while (!job.done()) {
    {
      ReleasedGil released;
      if (job.wait_for(std::chrono::milliseconds(50))) break;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  job.rethrow();
}

// Messages hold paths, which need not be valid UTF-8.
nb::list bad_rows(const Job& job) {
  nb::list rows;
  for (const auto& [row, message] : job.bad_rows)
    rows.append(nb::make_tuple(row, nb::steal(PyUnicode_DecodeFSDefault(message.c_str()))));
  return rows;
}

// A thread may be stuck in a read, and other Python threads must be able to run meanwhile.
void close(Workers& workers) {
  auto threads = workers.stop();
  if (threads.empty()) return;
  ReleasedGil released;
  for (auto& thread : threads) thread.join();
}

// A Python thread could not do this while user code is inside a C call that holds the GIL.
void exit_with_parent(int parent) {
  std::thread([parent] {
    become_background_thread("shardfeed-watch");
    while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    _exit(0);
  }).detach();
}

}  // namespace

void bind_workers(nb::module_& module) {
  module.def("exit_with_parent", &exit_with_parent, "parent"_a,
             "End this process once the process `parent` is no longer its parent.");

  nb::class_<Job>(module, "Job", "The reading of one batch.")
      .def("wait", &wait, "Finish the job, here if no worker has begun it, and raise its error.")
      .def_prop_ro("done", &Job::done)
      .def_prop_ro("succeeded", &Job::succeeded)
      .def_prop_ro("bad_rows", &bad_rows, "A (row, message) for each sample that is unusable.")
      .def_ro("used", &Job::used, "The batch's tokens or frames, padding aside.")
      .def_ro("capacity", &Job::capacity, "The batch's tokens or frames, padding included.")
      .def_rw("excluded", &Job::excluded, "The tokens or utterances that exclude() has hidden.");

  nb::class_<Workers>(module, "Workers", "Threads that run jobs and never take the GIL.")
      .def(nb::init<int>(), "threads"_a)
      .def("submit", &Workers::submit, "job"_a)
      .def("close", &close);
}

}  // namespace shardfeed
