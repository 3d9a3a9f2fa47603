/* The calls that ask about a program, or release it. */
#include <stdlib.h>
#include <string.h>

#include "for_real.h"
#include "hooks.h"
#include "own_binaries.h"
#include "queries.h"
#include "serve.h"
#include "served.h"

cl_int hook_ReleaseProgram(const Driver *next, cl_program program) {
  Program *served = table_find(program);
  if (!served) return release_own_binary(next, program), next->ReleaseProgram(program);
  /* Under the lock, so that of two releases at once exactly one sees that it is the last. */
  table_lock();
  bool last = references(next, program) == 1;
  cl_int status = last ? OCL_SUCCESS : next->ReleaseProgram(program);
  if (last) table_remove(&served->node);
  table_unlock();
  if (!last) return status;
  program_free(next, served);
  return next->ReleaseProgram(program);
}

/* These are the daemon's binaries. Asked for them, PoCL would first compile every kernel. */
static cl_int binaries_info(const Driver *next, cl_program program, const Program *served, QUERY) {
  size_t total_size;
  cl_device_id *all = program_info(next, program, OCL_PROGRAM_DEVICES, &total_size);
  if (!all) return OCL_OUT_OF_HOST_MEMORY;
  cl_int status = value && size < total_size ? OCL_INVALID_VALUE : OCL_SUCCESS;
  for (size_t i = 0; value && !status && i < total_size / sizeof *all; i++) {
    cl_uint place = device_place(served->devices, served->device_count, all[i]);
    Slice binary = place < served->device_count ? served->replies[place].message.binary : (Slice){0};
    if (name == OCL_PROGRAM_BINARY_SIZES) ((size_t *)value)[i] = binary.size;
    else if (binary.size && ((void **)value)[i]) memcpy(((void **)value)[i], binary.data, binary.size);
  }
  if (!status && size_out) *size_out = total_size;
  free(all);
  return status;
}

cl_int hook_GetProgramInfo(const Driver *next, cl_program program, QUERY) {
  Program *served = table_find(program);
  switch (served ? name : 0) {
  case OCL_PROGRAM_REFERENCE_COUNT: {
    /* The driver decides whether kernels count, so its figure for the hidden program is used. */
    cl_uint count = references(next, program) - __atomic_load_n(&served->kernels, __ATOMIC_RELAXED);
    count += references(next, served->hidden) - 1;
    return answer(&count, sizeof count, size, value, size_out);
  }
  case OCL_PROGRAM_BINARY_SIZES:
  case OCL_PROGRAM_BINARIES:
    return binaries_info(next, program, served, QUERIED);
  case OCL_PROGRAM_NUM_KERNELS:
  case OCL_PROGRAM_KERNEL_NAMES:
  case OCL_PROGRAM_SCOPE_GLOBAL_CTORS_PRESENT:
  case OCL_PROGRAM_SCOPE_GLOBAL_DTORS_PRESENT:
    return next->GetProgramInfo(with_kernels(next, served), QUERIED);
  default:
    return next->GetProgramInfo(program, QUERIED);
  }
}

cl_int hook_GetProgramBuildInfo(const Driver *next, cl_program program, cl_device_id device,
                                QUERY) {
  const Program *served = table_find(program);
  if (!served) return next->GetProgramBuildInfo(program, device, QUERIED);
  cl_uint place = device_place(served->devices, served->device_count, device);
  if (place == served->device_count) { /* not built, or not the program's at all */
    cl_int status;
    if (next->GetProgramBuildInfo(program, device, OCL_PROGRAM_BUILD_STATUS, sizeof status, &status,
                                  NULL))
      return next->GetProgramBuildInfo(program, device, QUERIED);
    if (name == OCL_PROGRAM_BUILD_LOG) return answer_text((Slice){0}, size, value, size_out);
    /* PoCL keeps one status for all devices; other drivers refuse this for the hidden program. */
    if (!next->GetProgramBuildInfo(served->hidden, device, QUERIED)) return OCL_SUCCESS;
    return next->GetProgramBuildInfo(program, device, QUERIED);
  }
  if (name == OCL_PROGRAM_BUILD_LOG)
    return answer_text(served->replies[place].message.log, size, value, size_out);
  if (name == OCL_PROGRAM_BUILD_OPTIONS && served->step == LINK)
    return answer_text(served->replies[place].message.link_options, size, value, size_out);
  if (served->binary_type != OCL_PROGRAM_BINARY_TYPE_EXECUTABLE) { /* The driver built nothing. */
    const char *options = served->options ? served->options : "";
    cl_int status = OCL_SUCCESS;
    if (name == OCL_PROGRAM_BUILD_STATUS) return answer(&status, sizeof status, size, value, size_out);
    if (name == OCL_PROGRAM_BUILD_OPTIONS)
      return answer(options, strlen(options) + 1, size, value, size_out);
    if (name == OCL_PROGRAM_BINARY_TYPE)
      return answer(&served->binary_type, sizeof(cl_uint), size, value, size_out);
  }
  return next->GetProgramBuildInfo(served->hidden, device, QUERIED);
}
