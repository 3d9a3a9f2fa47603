/* A library that is preloaded into workers, so that they see and answer what a compiler looks up.
 *
 * It stands in front of those functions of libc that take a path, and does nothing until a worker
 * calls `compiled_observe`. compiled_daemon/worker/observer.py is the other half. */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

/* What is done with a path. */
enum { READ, LIST, WORKING_FOLDER };

/* Returns 0 to leave the call as it is, -1 after writing another path to `instead`, or an errno. */
typedef int (*Answer)(int use, const char *path, char instead[PATH_MAX]);

static Answer answer;
static pid_t worker;
static __thread bool answering __attribute__((tls_model("initial-exec")));

EXPORT void compiled_observe(Answer given) {
  worker = getpid();
  __atomic_store_n(&answer, given, __ATOMIC_RELEASE);
}

/* Returns the path to use, or null after setting errno. */
static const char *redirect(int use, const char *path, char instead[PATH_MAX]) {
  Answer ask = __atomic_load_n(&answer, __ATOMIC_ACQUIRE);
  if (!ask || answering || !*path || getpid() != worker) return path;
  int saved_errno = errno;
  answering = true;
  int outcome = ask(use, path, instead);
  answering = false;
  errno = outcome > 0 ? outcome : saved_errno;
  return outcome > 0 ? NULL : outcome ? instead : path;
}

#define NEXT(name) ({ static void *found; found ? found : (found = dlsym(RTLD_NEXT, #name)); })

#define REDIRECT(use, wanted, failure) \
  char instead[PATH_MAX];              \
  if (path && (wanted) && !(path = redirect(use, path, instead))) return failure

/* Defines a function whose parameter `path` is looked up if `wanted` holds. */
#define WRAP(result, name, parameters, arguments, use, wanted, failure) \
  EXPORT result wrapped_##name parameters __asm__(#name);               \
  result wrapped_##name parameters {                                    \
    REDIRECT(use, wanted, failure);                                     \
    return ((result(*) parameters)NEXT(name))arguments;                 \
  }

#define FROM_CWD (folder == AT_FDCWD || *path == '/')
#define READS (!(flags & (O_WRONLY | O_RDWR | O_CREAT)))

#define STAT(name) WRAP(int, name, (const char *path, void *out), (path, out), READ, true, -1)
#define OLD_STAT(name) \
  WRAP(int, name, (int version, const char *path, void *out), (version, path, out), READ, true, -1)
#define STAT_AT(name)                                                   \
  WRAP(int, name, (int folder, const char *path, void *out, int flags), \
       (folder, path, out, flags), READ, FROM_CWD, -1)
#define OLD_STAT_AT(name)                                                            \
  WRAP(int, name, (int version, int folder, const char *path, void *out, int flags), \
       (version, folder, path, out, flags), READ, FROM_CWD, -1)
#define FOPEN(name)                                                                \
  WRAP(void *, name, (const char *path, const char *mode), (path, mode), READ,     \
       *mode == 'r' && !strchr(mode, '+'), NULL)
#define CHECKED_OPEN(name) \
  WRAP(int, name, (const char *path, int flags), (path, flags), READ, READS, -1)

#define MODE                                                      \
  ({                                                              \
    va_list rest;                                                 \
    va_start(rest, flags);                                        \
    bool given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
    int mode = given ? va_arg(rest, int) : 0;                     \
    va_end(rest);                                                 \
    mode;                                                         \
  })
#define OPEN(name) \
  WRAP(int, name, (const char *path, int flags, ...), (path, flags, MODE), READ, READS, -1)
#define OPEN_AT(name)                                                                          \
  WRAP(int, name, (int folder, const char *path, int flags, ...), (folder, path, flags, MODE), \
       READ, READS && FROM_CWD, -1)

/* Programs that were built against a glibc before 2.33 call the old forms of stat. */
STAT(stat) STAT(stat64) STAT(lstat) STAT(lstat64) STAT_AT(fstatat) STAT_AT(fstatat64)
OLD_STAT(__xstat) OLD_STAT(__xstat64) OLD_STAT(__lxstat) OLD_STAT(__lxstat64)
OLD_STAT_AT(__fxstatat) OLD_STAT_AT(__fxstatat64)
OPEN(open) OPEN(open64) OPEN_AT(openat) OPEN_AT(openat64)
CHECKED_OPEN(__open_2) CHECKED_OPEN(__open64_2) FOPEN(fopen) FOPEN(fopen64)
WRAP(int, statx, (int folder, const char *path, int flags, unsigned mask, void *out),
     (folder, path, flags, mask, out), READ, FROM_CWD, -1)
WRAP(int, access, (const char *path, int mode), (path, mode), READ, true, -1)
WRAP(int, faccessat, (int folder, const char *path, int mode, int flags),
     (folder, path, mode, flags), READ, FROM_CWD, -1)
WRAP(void *, opendir, (const char *path), (path), LIST, true, NULL)
WRAP(char *, realpath, (const char *path, char *out), (path, out), READ, true, NULL)

EXPORT char *getcwd(char *out, size_t size) {
  char instead[PATH_MAX];
  if (redirect(WORKING_FOLDER, ".", instead) != instead)
    return ((char *(*)(char *, size_t))NEXT(getcwd))(out, size);
  if (!out) return strdup(instead);
  return strlen(instead) < size ? strcpy(out, instead) : (errno = ERANGE, NULL);
}
