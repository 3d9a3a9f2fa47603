/* Launch code for programs that an application makes from PoCL binaries of its own, as tinygrad
 * and hashcat do. The driver has these programs to itself; the layer only watches their launches. */
#ifndef COMPILED_OPENCL_OWN_BINARIES_H
#define COMPILED_OPENCL_OWN_BINARIES_H

#include "served.h"

/* Call this after the driver has built a program. */
void watch_own_binary(const Driver *next, cl_program program, const char *options);
/* Call this before the driver releases a program that was not served. */
void release_own_binary(const Driver *next, cl_program program);
/* Call this before the launch of a kernel that was not served. */
void before_own_launch(const Driver *next, cl_kernel kernel, cl_command_queue queue,
                       cl_uint dimensions, const size_t *offset, const size_t *global,
                       const size_t *local);

#endif
