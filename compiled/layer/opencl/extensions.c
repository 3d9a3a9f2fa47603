/* Extension functions that take a program. The driver must get the hidden one, which is built. */
#include <stdlib.h>
#include <string.h>

#include "hooks.h"
#include "queries.h"
#include "served.h"

#define TRANSFER                                                                                \
  (cl_command_queue queue, cl_program program, const char *name, cl_uint blocking, size_t size, \
   size_t offset, void *data, cl_uint count, const cl_event *events, cl_event *event),          \
  (queue, program, name, blocking, size, offset, data, count, events, event)
#define PIPE                                                                                  \
  (cl_command_queue queue, cl_program program, const char *name, cl_uint blocking, void *data, \
   size_t size, cl_uint count, const cl_event *events, cl_event *event),                       \
  (queue, program, name, blocking, data, size, count, events, event)
#define EXPANDED(X, ...) X(__VA_ARGS__)

/* X(name, parameters, arguments) */
#define WRAPPED(X)                                                                              \
  X(clGetDeviceFunctionPointerINTEL,                                                            \
    (cl_device_id device, cl_program program, const char *name, cl_ulong *address),             \
    (device, program, name, address))                                                           \
  X(clGetDeviceGlobalVariablePointerINTEL,                                                      \
    (cl_device_id device, cl_program program, const char *name, size_t *size, void **address), \
    (device, program, name, size, address))                                                     \
  EXPANDED(X, clEnqueueReadGlobalVariableINTEL, TRANSFER)                                       \
  EXPANDED(X, clEnqueueWriteGlobalVariableINTEL, TRANSFER)                                      \
  EXPANDED(X, clEnqueueReadHostPipeINTEL, PIPE)                                                 \
  EXPANDED(X, clEnqueueWriteHostPipeINTEL, PIPE)

static const Driver *below;

/* Several platforms can have a function of one name, so the program's own is asked each time. */
static void *function_for(cl_program program, const char *name) {
  const Driver *next = __atomic_load_n(&below, __ATOMIC_ACQUIRE);
  size_t size = 0;
  cl_platform_id platform = NULL;
  cl_device_id *devices = program ? program_info(next, program, OCL_PROGRAM_DEVICES, &size) : NULL;
  if (devices && size)
    next->GetDeviceInfo(*devices, OCL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
  free(devices);
  return platform ? next->GetExtensionFunctionAddressForPlatform(platform, name) : NULL;
}

#define X(function, parameters, arguments)                                          \
  static cl_int wrapped_##function parameters {                                     \
    cl_int(*real) parameters = (cl_int(*) parameters)function_for(program, #function); \
    const Program *served = table_find(program);                                    \
    if (served) program = served->hidden;                                           \
    return real ? real arguments : OCL_INVALID_PROGRAM;                             \
  }
WRAPPED(X)
#undef X

void *hook_GetExtensionFunctionAddressForPlatform(const Driver *next, cl_platform_id platform,
                                                  const char *name) {
  void *real = next->GetExtensionFunctionAddressForPlatform(platform, name);
  if (!real) return NULL;
#define X(function, parameters, arguments)            \
  if (!strcmp(name, #function)) {                     \
    __atomic_store_n(&below, next, __ATOMIC_RELEASE); \
    return (void *)wrapped_##function;                \
  }
  WRAPPED(X)
#undef X
  return real;
}
