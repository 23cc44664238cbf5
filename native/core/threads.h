#pragma once

#include <pthread.h>
#include <signal.h>

namespace shardfeed {

// Names the calling thread, in up to 15 characters, and leaves Ctrl-C to the main thread.
inline void become_background_thread([[maybe_unused]] const char* name) {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);
#if defined(__linux__)
  pthread_setname_np(pthread_self(), name);
#endif
}

}  // namespace shardfeed
