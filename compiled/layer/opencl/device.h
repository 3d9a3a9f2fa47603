/* Describes a device and its compiler to the daemon. */
#ifndef COMPILED_OPENCL_DEVICE_H
#define COMPILED_OPENCL_DEVICE_H

#include "../common/wire.h"
#include "api.h"

enum { MAX_DEVICES = 256 };

/* Writes a DeviceRef, as compiled/compilers/opencl/identity.py makes it. */
void put_device(const Driver *next, Buffer *out, cl_device_id device);

#endif
