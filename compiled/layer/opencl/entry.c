/* The two ways in: as a loader's layer, and by LD_PRELOAD in front of a loader. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "hooks.h"
#include "queries.h"

#define EXPORT __attribute__((visibility("default")))
#define ON(...) (driver, __VA_ARGS__)

typedef void (*function)(void);

static Driver below_layer;
static function loader[DISPATCH_ENTRIES];

/* With both ways open, a call that came in by preloading comes by again as a layer. This is the
 * function that the thread is handing to the loader, which the layer then lets through. */
static __thread int handing_on __attribute__((tls_model("initial-exec")));

/* As a layer. */

#define X(slot, result, name, parameters, arguments)               \
  static result layer_##name parameters {                          \
    const Driver *driver = &below_layer;                           \
    if (handing_on != slot) return hook_##name ON arguments;       \
    handing_on = 0;                                                \
    return driver->name arguments;                                 \
  }
HOOKED(X)
#undef X

#define X(slot, result, name, parameters, arguments) [slot] = (function)layer_##name,
static const function layer_table[DISPATCH_ENTRIES] = {HOOKED(X)};
#undef X

EXPORT cl_int clGetLayerInfo(QUERY) {
  static const cl_uint version = OCL_LAYER_API_VERSION_100;
  if (name == OCL_LAYER_API_VERSION) return answer(&version, sizeof version, size, value, size_out);
  if (name == OCL_LAYER_NAME) return answer("compiled", sizeof "compiled", size, value, size_out);
  return OCL_INVALID_VALUE;
}

EXPORT cl_int clInitLayer(cl_uint count, const function *target, cl_uint *count_out,
                          const function **table_out) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (count < DISPATCH_ENTRIES || !target || !count_out || !table_out) return OCL_INVALID_VALUE;
  /* A process can hold two loaders, and both come here. A loader only passes a call on to its
   * object's driver, so the first will do for both, and must stay loaded. */
  Dl_info home;
  if (dladdr((void *)target[1], &home)) dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  pthread_mutex_lock(&lock);
  if (!below_layer.BuildProgram) {
#define X(slot, result, name, parameters, arguments) \
  below_layer.name = (result(*) parameters)target[slot];
    HOOKED(X) CALLED(X)
#undef X
  }
  pthread_mutex_unlock(&lock);
  *count_out = DISPATCH_ENTRIES;
  *table_out = layer_table;
  return OCL_SUCCESS;
}

/* Newer loaders drop a layer that lacks this one. */
EXPORT cl_int clInitLayerWithProperties(cl_uint count, const function *target, cl_uint *count_out,
                                        const function **table_out, const cl_ulong *properties) {
  (void)properties;
  return clInitLayer(count, target, count_out, table_out);
}

EXPORT cl_int clDeinitLayer(void) { return OCL_SUCCESS; }

/* By preloading. */

static int copy_loader_name(struct dl_phdr_info *library, size_t size, void *name) {
  (void)size;
  const char *file = strrchr(library->dlpi_name, '/');
  if (!file || strncmp(file, "/libOpenCL", 10)) return 0;
  snprintf(name, 4096, "%s", library->dlpi_name);
  return 1;
}

static function find(int slot, const char *name, const void *object) {
  function found = __atomic_load_n(&loader[slot], __ATOMIC_ACQUIRE);
  if (found) return found;
  found = (function)dlsym(RTLD_NEXT, name);
  /* A plug-in, such as a Python extension, keeps its loader out of the global scope. */
  char path[4096];
  void *handle;
  if (!found && dl_iterate_phdr(copy_loader_name, path) &&
      (handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD)))
    found = (function)dlsym(handle, name);
  dlerror();
  __atomic_store_n(&loader[slot], found, __ATOMIC_RELEASE);
  /* With no loader, do as one would: each object begins with its driver's table. */
  return found ? found : (*(function *const *)object)[slot];
}

#define FIRST(first, ...) first
#define FIRST_OF(...) FIRST(__VA_ARGS__, 0)
#define X(slot, result, name, parameters, arguments)                                  \
  static result loader_##name parameters {                                            \
    function found = find(slot, "cl" #name, FIRST_OF arguments);                      \
    handing_on = slot;                                                                \
    result outcome = ((result(*) parameters)found)arguments;                          \
    handing_on = 0;                                                                   \
    return outcome;                                                                   \
  }
HOOKED(X) CALLED(X)
#undef X

#define X(slot, result, name, parameters, arguments) .name = loader_##name,
static const Driver below_preload = {HOOKED(X) CALLED(X)};
#undef X

#define X(slot, result, name, parameters, arguments) \
  EXPORT result cl##name parameters {                \
    const Driver *driver = &below_preload;           \
    return hook_##name ON arguments;                 \
  }
HOOKED(X)
#undef X
