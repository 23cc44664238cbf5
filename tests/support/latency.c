// Preloaded into a process, makes each open, stat and read of a file under $SLOW_FOLDER wait for
// $SLOW_MICROSECONDS, as on a shared file system. The process may change the latter as it runs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>

static char is_slow[1 << 16];  // by descriptor

static int in_folder(const char* path) {
  const char* folder = getenv("SLOW_FOLDER");
  return folder && !strncmp(path, folder, strlen(folder));
}

static void wait_if(int slow) {
  const char* microseconds = slow ? getenv("SLOW_MICROSECONDS") : NULL;
  if (microseconds) nanosleep(&(struct timespec){0, 1000 * atol(microseconds)}, NULL);
}

#define SLOW_FD(fd) ((unsigned)fd < sizeof is_slow && is_slow[fd])
#define REAL(name)               \
  static __typeof__(name)* real; \
  if (!real) real = dlsym(RTLD_NEXT, #name)

#define DELAY(type, name, slow, parameters, arguments) \
  type name parameters {                               \
    REAL(name);                                        \
    wait_if(slow);                                     \
    return real arguments;                             \
  }

#define DELAY_OPEN(name)                                              \
  int name(const char* path, int flags, mode_t mode) {                \
    REAL(name);                                                       \
    wait_if(in_folder(path));                                         \
    const int fd = real(path, flags, mode);                           \
    if ((unsigned)fd < sizeof is_slow) is_slow[fd] = in_folder(path); \
    return fd;                                                        \
  }

#define DELAY_ALL(bits, preadv2)                                                            \
  DELAY_OPEN(open##bits)                                                                    \
  DELAY(int, stat##bits, in_folder(path), (const char* path, void* out), (path, out))       \
  DELAY(int, fstat##bits, SLOW_FD(fd), (int fd, void* out), (fd, out))                      \
  DELAY(ssize_t, pread##bits, SLOW_FD(fd), (int fd, void* out, size_t size, off_t at),      \
        (fd, out, size, at))                                                                \
  DELAY(ssize_t, preadv2, SLOW_FD(fd), (int fd, void* out, int count, off_t at, int flags), \
        (fd, out, count, at, flags))

DELAY_ALL(, preadv2)
DELAY_ALL(64, preadv64v2)
