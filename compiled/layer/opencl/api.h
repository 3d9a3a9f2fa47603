/* The part of OpenCL that the layer uses, so that it builds without OpenCL's headers.
 * tests/layer/declarations.c holds all of it against the real ones. */
#ifndef COMPILED_OPENCL_API_H
#define COMPILED_OPENCL_API_H

#include <stddef.h>
#include <stdint.h>

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;
typedef void (*notify_fn)(cl_program, void *);

#define CONSTANTS(X)                              \
  X(SUCCESS, 0)                                   \
  X(MEM_OBJECT_ALLOCATION_FAILURE, -4)            \
  X(OUT_OF_RESOURCES, -5)                         \
  X(OUT_OF_HOST_MEMORY, -6)                       \
  X(INVALID_VALUE, -30)                           \
  X(INVALID_PROGRAM, -44)                         \
  X(INVALID_OPERATION, -59)                       \
  X(BUILD_NONE, -1)                               \
  X(BUILD_ERROR, -2)                              \
  X(PLATFORM_VERSION, 0x0901)                     \
  X(DEVICE_NAME, 0x102B)                          \
  X(DRIVER_VERSION, 0x102D)                       \
  X(DEVICE_VERSION, 0x102F)                       \
  X(DEVICE_PLATFORM, 0x1031)                      \
  X(DEVICE_PARENT_DEVICE, 0x1042)                 \
  X(QUEUE_DEVICE, 0x1091)                         \
  X(PROGRAM_REFERENCE_COUNT, 0x1160)              \
  X(PROGRAM_CONTEXT, 0x1161)                      \
  X(PROGRAM_DEVICES, 0x1163)                      \
  X(PROGRAM_SOURCE, 0x1164)                       \
  X(PROGRAM_BINARY_SIZES, 0x1165)                 \
  X(PROGRAM_BINARIES, 0x1166)                     \
  X(PROGRAM_NUM_KERNELS, 0x1167)                  \
  X(PROGRAM_KERNEL_NAMES, 0x1168)                 \
  X(PROGRAM_IL, 0x1169)                           \
  X(PROGRAM_SCOPE_GLOBAL_CTORS_PRESENT, 0x116A)   \
  X(PROGRAM_SCOPE_GLOBAL_DTORS_PRESENT, 0x116B)   \
  X(PROGRAM_BUILD_STATUS, 0x1181)                 \
  X(PROGRAM_BUILD_OPTIONS, 0x1182)                \
  X(PROGRAM_BUILD_LOG, 0x1183)                    \
  X(PROGRAM_BINARY_TYPE, 0x1184)                  \
  X(PROGRAM_BINARY_TYPE_COMPILED_OBJECT, 1)       \
  X(PROGRAM_BINARY_TYPE_LIBRARY, 2)               \
  X(PROGRAM_BINARY_TYPE_EXECUTABLE, 4)            \
  X(KERNEL_FUNCTION_NAME, 0x1190)                 \
  X(KERNEL_PROGRAM, 0x1194)                       \
  X(KERNEL_ATTRIBUTES, 0x1195)                    \
  X(KERNEL_ARG_ADDRESS_QUALIFIER, 0x1196)         \
  X(KERNEL_ARG_ACCESS_QUALIFIER, 0x1197)          \
  X(KERNEL_ARG_TYPE_NAME, 0x1198)                 \
  X(KERNEL_ARG_TYPE_QUALIFIER, 0x1199)            \
  X(KERNEL_ARG_NAME, 0x119A)                      \
  X(KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE, 0x11B3) \
  X(LAYER_API_VERSION, 0x4240)                    \
  X(LAYER_NAME, 0x4241)                           \
  X(LAYER_API_VERSION_100, 100)

#define X(name, value) OCL_##name = value,
enum { CONSTANTS(X) };
#undef X
#define OCL_DEVICE_TYPE_ALL 0xFFFFFFFFu
#define DISPATCH_ENTRIES 149

#define QUERY cl_uint name, size_t size, void *value, size_t *size_out
#define QUERIED name, size, value, size_out

/* X(place in the dispatch table, result, name without "cl", parameters, arguments) */
#define HOOKED(X)                                                                                 \
  X(27, cl_program, CreateProgramWithBinary,                                                      \
    (cl_context context, cl_uint count, const cl_device_id *devices, const size_t *sizes,         \
     const unsigned char **binaries, cl_int *statuses, cl_int *status),                           \
    (context, count, devices, sizes, binaries, statuses, status))                                 \
  X(29, cl_int, ReleaseProgram, (cl_program program), (program))                                  \
  X(30, cl_int, BuildProgram,                                                                     \
    (cl_program program, cl_uint count, const cl_device_id *devices, const char *options,         \
     notify_fn notify, void *data),                                                               \
    (program, count, devices, options, notify, data))                                             \
  X(32, cl_int, GetProgramInfo, (cl_program program, QUERY), (program, QUERIED))                  \
  X(33, cl_int, GetProgramBuildInfo, (cl_program program, cl_device_id device, QUERY),            \
    (program, device, QUERIED))                                                                   \
  X(34, cl_kernel, CreateKernel, (cl_program program, const char *name, cl_int *status),          \
    (program, name, status))                                                                      \
  X(35, cl_int, CreateKernelsInProgram,                                                           \
    (cl_program program, cl_uint count, cl_kernel *kernels, cl_uint *count_out),                  \
    (program, count, kernels, count_out))                                                         \
  X(36, cl_int, RetainKernel, (cl_kernel kernel), (kernel))                                       \
  X(37, cl_int, ReleaseKernel, (cl_kernel kernel), (kernel))                                      \
  X(39, cl_int, GetKernelInfo, (cl_kernel kernel, QUERY), (kernel, QUERIED))                      \
  X(40, cl_int, GetKernelWorkGroupInfo, (cl_kernel kernel, cl_device_id device, QUERY),           \
    (kernel, device, QUERIED))                                                                    \
  X(59, cl_int, EnqueueNDRangeKernel,                                                             \
    (cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *offset,          \
     const size_t *global, const size_t *local, cl_uint count, const cl_event *events,            \
     cl_event *event),                                                                            \
    (queue, kernel, dimensions, offset, global, local, count, events, event))                     \
  X(98, cl_int, CompileProgram,                                                                   \
    (cl_program program, cl_uint count, const cl_device_id *devices, const char *options,         \
     cl_uint header_count, const cl_program *headers, const char **names, notify_fn notify,       \
     void *data),                                                                                 \
    (program, count, devices, options, header_count, headers, names, notify, data))               \
  X(99, cl_program, LinkProgram,                                                                  \
    (cl_context context, cl_uint count, const cl_device_id *devices, const char *options,         \
     cl_uint input_count, const cl_program *inputs, notify_fn notify, void *data,                 \
     cl_int *status),                                                                             \
    (context, count, devices, options, input_count, inputs, notify, data, status))                \
  X(101, cl_int, GetKernelArgInfo, (cl_kernel kernel, cl_uint index, QUERY),                      \
    (kernel, index, QUERIED))                                                                     \
  X(107, void *, GetExtensionFunctionAddressForPlatform,                                          \
    (cl_platform_id platform, const char *name), (platform, name))                                \
  X(137, cl_kernel, CloneKernel, (cl_kernel kernel, cl_int *status), (kernel, status))

#define CALLED(X)                                                                                 \
  X(1, cl_int, GetPlatformInfo, (cl_platform_id platform, QUERY), (platform, QUERIED))            \
  X(2, cl_int, GetDeviceIDs,                                                                      \
    (cl_platform_id platform, cl_ulong type, cl_uint count, cl_device_id *devices,                \
     cl_uint *count_out),                                                                         \
    (platform, type, count, devices, count_out))                                                  \
  X(3, cl_int, GetDeviceInfo, (cl_device_id device, QUERY), (device, QUERIED))                    \
  X(12, cl_int, GetCommandQueueInfo, (cl_command_queue queue, QUERY), (queue, QUERIED))           \
  X(26, cl_program, CreateProgramWithSource,                                                      \
    (cl_context context, cl_uint count, const char **strings, const size_t *sizes,                \
     cl_int *status),                                                                             \
    (context, count, strings, sizes, status))                                                     \
  X(28, cl_int, RetainProgram, (cl_program program), (program))

/* What lies below the layer. */
#define X(slot, result, name, parameters, arguments) result(*name) parameters;
typedef struct {
  HOOKED(X) CALLED(X)
} Driver;
#undef X

#endif
