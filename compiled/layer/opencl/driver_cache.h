/* Spares the driver its second compile, by putting a worker's files into the driver's own cache.
 * compiled/opencl/driver_files.py does the same for Python. */
#ifndef COMPILED_OPENCL_DRIVER_CACHE_H
#define COMPILED_OPENCL_DRIVER_CACHE_H

#include "served.h"

/* Stores the files that go with a binary. Call this before the binary is loaded. */
void fill_driver_cache(Link *link, const Message *built);
/* Whether the driver has unpacked a loaded binary where the daemon said that it would. */
bool finds_launch_folder(const Message *built);
/* Tell the daemon of the shapes that the driver chose and compiled for. */
void report_launches(Program *served);

/* Call this before a launch, so that the driver finds the code for its shape. */
void before_launch(const Driver *next, Kernel *record, cl_command_queue queue, cl_uint dimensions,
                   const size_t *offset, const size_t *global, const size_t *local);

#endif
