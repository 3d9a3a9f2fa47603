/* Has the driver do, after all, what the daemon stood in for. */
#ifndef COMPILED_OPENCL_FOR_REAL_H
#define COMPILED_OPENCL_FOR_REAL_H

#include "served.h"

/* Builds or compiles `program` as the record says. A link's handle has its binaries already.
 * Returns false if that fails, as it does once a header is gone. */
bool do_for_real(const Driver *next, cl_program program, const Program *served);

/* Returns the program to ask about kernels. Drivers differ in what they say of the kernels of an
 * object or a library, so for those it is one that the driver has made itself. */
cl_program with_kernels(const Driver *next, Program *served);

#endif
