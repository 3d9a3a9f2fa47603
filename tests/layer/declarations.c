/* Compiles only if the layer's declarations agree with the real OpenCL headers. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>

#include "opencl/api.h"

#define X(name, value) _Static_assert(CL_##name == (value), #name);
CONSTANTS(X)
#undef X

#define X(slot, result, name, parameters, arguments)                                     \
  _Static_assert(offsetof(cl_icd_dispatch, cl##name) == slot * sizeof(void *), #name);   \
  _Static_assert(__builtin_types_compatible_p(__typeof__(&cl##name), result(*) parameters), #name);
HOOKED(X)
CALLED(X)

_Static_assert(sizeof(cl_icd_dispatch) == DISPATCH_ENTRIES * sizeof(void *), "entries");
_Static_assert(CL_DEVICE_TYPE_ALL == OCL_DEVICE_TYPE_ALL, "all");
int main(void) { return 0; }
