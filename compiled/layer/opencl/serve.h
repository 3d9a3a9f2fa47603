/* Asks the daemon for a program's binaries, and makes the hidden program of them. */
#ifndef COMPILED_OPENCL_SERVE_H
#define COMPILED_OPENCL_SERVE_H

#include "served.h"

/* Returns null if the driver must build. */
Program *serve(const Driver *next, cl_program program, cl_uint count, const cl_device_id *devices,
               const char *options);
void program_free(const Driver *next, Program *served);

#endif
