/* Gets a program's binaries from the daemon, and loads them. */
#ifndef COMPILED_OPENCL_SERVE_H
#define COMPILED_OPENCL_SERVE_H

#include "served.h"

/* Returns the record of a build or a compile, or null if the driver must do it. */
Program *serve(const Driver *next, Step step, cl_program program, cl_uint count,
               const cl_device_id *devices, const char *options, cl_uint header_count,
               const cl_program *headers, const char **names);

/* The same for a link. The record's handle is a new program. */
Program *serve_link(const Driver *next, cl_context context, cl_uint count,
                    const cl_device_id *devices, const char *options, cl_uint input_count,
                    const cl_program *inputs);

void program_free(const Driver *next, Program *served);

#endif
