/* The calls on kernels. */
#include <stdlib.h>

#include "driver_cache.h"
#include "for_real.h"
#include "hooks.h"
#include "own_binaries.h"
#include "queries.h"
#include "served.h"

static cl_program handle_of(const Program *served) { return (cl_program)served->node.handle; }

/* Takes a kernel that the hidden program has just made. Null if memory ran out. */
static cl_kernel adopt(const Driver *next, Program *served, cl_kernel kernel, cl_int *status) {
  if (!kernel) return NULL;
  Kernel *record = malloc(sizeof *record);
  if (!record) {
    next->ReleaseKernel(kernel);
    if (status) *status = OCL_OUT_OF_HOST_MEMORY;
    return NULL;
  }
  *record = (Kernel){.node.handle = kernel, .program = served, .references = 1};
  next->RetainProgram(handle_of(served));
  table_lock();
  __atomic_add_fetch(&served->kernels, 1, __ATOMIC_RELAXED);
  table_add(&record->node);
  table_unlock();
  return kernel;
}

cl_kernel hook_CreateKernel(const Driver *next, cl_program program, const char *name,
                            cl_int *status) {
  Program *served = table_find(program);
  if (!served) return next->CreateKernel(program, name, status);
  return adopt(next, served, next->CreateKernel(with_kernels(next, served), name, status), status);
}

cl_int hook_CreateKernelsInProgram(const Driver *next, cl_program program, cl_uint count,
                                   cl_kernel *kernels, cl_uint *count_out) {
  Program *served = table_find(program);
  if (!served) return next->CreateKernelsInProgram(program, count, kernels, count_out);
  cl_uint own_count = 0, *made = count_out ? count_out : &own_count;
  cl_int status = next->CreateKernelsInProgram(with_kernels(next, served), count, kernels, made);
  if (status || !kernels) return status;
  for (cl_uint i = 0; i < *made && i < count; i++)
    kernels[i] = adopt(next, served, kernels[i], &status);
  return status;
}

cl_kernel hook_CloneKernel(const Driver *next, cl_kernel kernel, cl_int *status) {
  const Kernel *record = table_find(kernel);
  cl_kernel clone = next->CloneKernel(kernel, status);
  return record ? adopt(next, record->program, clone, status) : clone;
}

cl_int hook_RetainKernel(const Driver *next, cl_kernel kernel) {
  Kernel *record = table_find(kernel);
  if (record) __atomic_add_fetch(&record->references, 1, __ATOMIC_RELAXED);
  return next->RetainKernel(kernel);
}

cl_int hook_ReleaseKernel(const Driver *next, cl_kernel kernel) {
  Kernel *record = table_find(kernel);
  if (!record || __atomic_sub_fetch(&record->references, 1, __ATOMIC_ACQ_REL))
    return next->ReleaseKernel(kernel);
  cl_program program = handle_of(record->program);
  table_lock();
  table_remove(&record->node);
  __atomic_sub_fetch(&record->program->kernels, 1, __ATOMIC_RELAXED);
  table_unlock();
  free(record);
  cl_int status = next->ReleaseKernel(kernel);
  hook_ReleaseProgram(next, program);
  return status;
}

/* What the source build knew of a kernel, and a program that came from a binary may not. */
static bool from_source(const Driver *next, const Kernel *record, cl_uint place, KernelInfo *info) {
  char name[1024] = "";
  cl_kernel kernel = (cl_kernel)record->node.handle;
  return !next->GetKernelInfo(kernel, OCL_KERNEL_FUNCTION_NAME, sizeof name - 1, name, NULL) &&
         kernel_info(record->program->replies[place].message.kernels, name, info);
}

cl_int hook_GetKernelInfo(const Driver *next, cl_kernel kernel, QUERY) {
  bool differs = name == OCL_KERNEL_PROGRAM || name == OCL_KERNEL_ATTRIBUTES;
  const Kernel *record = differs ? table_find(kernel) : NULL;
  if (record && name == OCL_KERNEL_PROGRAM) {
    cl_program program = handle_of(record->program);
    return answer(&program, sizeof program, size, value, size_out);
  }
  KernelInfo info;
  if (record && from_source(next, record, 0, &info))
    return answer_text(info.attributes, size, value, size_out);
  return next->GetKernelInfo(kernel, QUERIED);
}

cl_int hook_GetKernelArgInfo(const Driver *next, cl_kernel kernel, cl_uint index, QUERY) {
  const Kernel *record = table_find(kernel);
  KernelInfo info;
  ArgumentInfo argument;
  if (!record || !from_source(next, record, 0, &info) ||
      !argument_info(info.arguments, index, &argument))
    return next->GetKernelArgInfo(kernel, index, QUERIED);
  cl_uint address = (cl_uint)argument.address_qualifier, access = (cl_uint)argument.access_qualifier;
  switch (name) {
  case OCL_KERNEL_ARG_ADDRESS_QUALIFIER:
    return answer(&address, sizeof address, size, value, size_out);
  case OCL_KERNEL_ARG_ACCESS_QUALIFIER:
    return answer(&access, sizeof access, size, value, size_out);
  case OCL_KERNEL_ARG_TYPE_QUALIFIER:
    return answer(&argument.type_qualifier, sizeof(cl_ulong), size, value, size_out);
  case OCL_KERNEL_ARG_TYPE_NAME:
    return answer_text(argument.type_name, size, value, size_out);
  case OCL_KERNEL_ARG_NAME:
    return answer_text(argument.name, size, value, size_out);
  default:
    return OCL_INVALID_VALUE;
  }
}

cl_int hook_GetKernelWorkGroupInfo(const Driver *next, cl_kernel kernel, cl_device_id device,
                                   QUERY) {
  cl_int status = next->GetKernelWorkGroupInfo(kernel, device, QUERIED);
  bool differs = !status && name == OCL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE;
  const Kernel *record = differs ? table_find(kernel) : NULL;
  if (!record) return status;
  const Program *served = record->program;
  cl_uint place = device ? device_place(served->devices, served->device_count, device) : 0;
  KernelInfo info;
  if (place == served->device_count || !from_source(next, record, place, &info)) return status;
  size_t multiple = info.preferred_multiple;
  return answer(&multiple, sizeof multiple, size, value, size_out);
}

cl_int hook_EnqueueNDRangeKernel(const Driver *next, cl_command_queue queue, cl_kernel kernel,
                                 cl_uint dimensions, const size_t *offset, const size_t *global,
                                 const size_t *local, cl_uint count, const cl_event *events,
                                 cl_event *event) {
  Kernel *record = table_find(kernel);
  if (record) before_launch(next, record, queue, dimensions, offset, global, local);
  else before_own_launch(next, kernel, queue, dimensions, offset, global, local);
  return next->EnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, count, events,
                                    event);
}
