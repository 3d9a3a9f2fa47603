/* What the layer does in place of each function that it hooks. `next` is what lies below it. */
#ifndef COMPILED_OPENCL_HOOKS_H
#define COMPILED_OPENCL_HOOKS_H

#include "api.h"

#define WITH_DRIVER(...) (const Driver *next, __VA_ARGS__)
#define X(slot, result, name, parameters, arguments) result hook_##name WITH_DRIVER parameters;
HOOKED(X)
#undef X

#endif
