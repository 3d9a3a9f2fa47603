#include "queries.h"

#include <stdlib.h>
#include <string.h>

cl_int answer(const void *data, size_t length, size_t size, void *value, size_t *size_out) {
  if (value && size < length) return OCL_INVALID_VALUE;
  if (value) memcpy(value, data, length);
  if (size_out) *size_out = length;
  return OCL_SUCCESS;
}

cl_int answer_text(Slice text, size_t size, void *value, size_t *size_out) {
  if (value && size <= text.size) return OCL_INVALID_VALUE;
  if (value && text.size) memcpy(value, text.data, text.size);
  if (value) ((char *)value)[text.size] = 0;
  if (size_out) *size_out = text.size + 1;
  return OCL_SUCCESS;
}

void *program_info(const Driver *next, cl_program program, cl_uint name, size_t *size) {
  if (next->GetProgramInfo(program, name, 0, NULL, size)) return NULL;
  void *value = calloc(1, *size + 1);
  if (!value || !*size || !next->GetProgramInfo(program, name, *size, value, NULL)) return value;
  free(value);
  return NULL;
}

cl_uint device_place(const cl_device_id *devices, cl_uint count, cl_device_id device) {
  cl_uint place = 0;
  while (place < count && devices[place] != device) place++;
  return place;
}

cl_uint references(const Driver *next, cl_program program) {
  cl_uint count = 0;
  next->GetProgramInfo(program, OCL_PROGRAM_REFERENCE_COUNT, sizeof count, &count, NULL);
  return count;
}
