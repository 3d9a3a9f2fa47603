#include "for_real.h"

#include <stdlib.h>

#include "queries.h"

static cl_int compile_for_real(const Driver *next, cl_program program, const Program *served) {
  cl_context context;
  cl_uint count = served->header_count;
  cl_program *headers = count ? calloc(count, sizeof *headers) : NULL;
  if (next->GetProgramInfo(program, OCL_PROGRAM_CONTEXT, sizeof context, &context, NULL)) count = 0;
  for (cl_uint i = 0; headers && i < count; i++)
    headers[i] = next->CreateProgramWithSource(context, 1, (const char **)&served->header_texts[i],
                                               NULL, NULL);
  cl_int status = next->CompileProgram(program, served->device_count, served->devices, served->options,
                                       count, headers, (const char **)served->header_names, NULL, NULL);
  for (cl_uint i = 0; headers && i < count; i++)
    if (headers[i]) next->ReleaseProgram(headers[i]);
  free(headers);
  return status;
}

bool do_for_real(const Driver *next, cl_program program, const Program *served) {
  if (served->step == COMPILE) return !compile_for_real(next, program, served);
  return served->step == LINK ||
         !next->BuildProgram(program, served->device_count, served->devices, served->options, NULL, NULL);
}

cl_program with_kernels(const Driver *next, Program *served) {
  if (served->binary_type == OCL_PROGRAM_BINARY_TYPE_EXECUTABLE) return served->hidden;
  cl_program known = __atomic_load_n(&served->twin, __ATOMIC_ACQUIRE), made = NULL;
  cl_program handle = (cl_program)served->node.handle;
  cl_context context;
  size_t size;
  if (known || next->GetProgramInfo(handle, OCL_PROGRAM_CONTEXT, sizeof context, &context, NULL))
    return known ? known : served->hidden;
  if (served->step == LINK) {
    made = next->LinkProgram(context, served->device_count, served->devices, served->options, 1,
                             &served->hidden, NULL, NULL, NULL);
  } else {
    char *source = program_info(next, handle, OCL_PROGRAM_SOURCE, &size);
    if (source) made = next->CreateProgramWithSource(context, 1, (const char **)&source, NULL, NULL);
    if (made) compile_for_real(next, made, served);
    free(source);
  }
  if (!made) return served->hidden;
  if (__atomic_compare_exchange_n(&served->twin, &known, made, false, __ATOMIC_ACQ_REL,
                                  __ATOMIC_ACQUIRE))
    return made;
  next->ReleaseProgram(made);
  return known;
}
