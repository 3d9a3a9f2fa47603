/* Asks and answers as OpenCL's clGet*Info functions do. */
#ifndef COMPILED_OPENCL_QUERIES_H
#define COMPILED_OPENCL_QUERIES_H

#include "../common/wire.h"
#include "api.h"

/* Answer a query as OpenCL's clGet*Info functions do. */
cl_int answer(const void *data, size_t length, size_t size, void *value, size_t *size_out);
/* A program's property of any size, with a NUL after it, to be freed. Null on an error. */
void *program_info(const Driver *next, cl_program program, cl_uint name, size_t *size);
/* Its place in the list, or `count`. */
cl_uint device_place(const cl_device_id *devices, cl_uint count, cl_device_id device);
/* `answer` for text that lacks its NUL. */
cl_int answer_text(Slice text, size_t size, void *value, size_t *size_out);
/* The program's reference count, as the driver has it. */
cl_uint references(const Driver *next, cl_program program);

#endif
