/* Calls those of Intel's extension functions that take a program. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <stdio.h>

int main(void) {
  cl_platform_id platform;
  cl_device_id device;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
  const char *source = "global int counter = 41; int twice(int n) { return 2 * n; }\n"
                       "kernel void k(global int *out) { *out = twice(++counter); }";
  cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
  clBuildProgram(program, 0, NULL, "-cl-std=CL2.0", NULL, NULL);
#define FUNCTION(name) ((cl_int(*)())clGetExtensionFunctionAddressForPlatform(platform, name))

  size_t size = 0;
  int *address = NULL, value = 0;
  cl_int status =
      FUNCTION("clGetDeviceGlobalVariablePointerINTEL")(device, program, "counter", &size, &address);
  printf("variable: %d %zu %d\n", status, size, address ? *address : 0);
  status = FUNCTION("clEnqueueReadGlobalVariableINTEL")(queue, program, "counter", CL_TRUE,
                                                        sizeof value, (size_t)0, &value, 0, NULL, NULL);
  printf("read: %d %d\n", status, value);
  cl_ulong pointer = 0;
  status = FUNCTION("clGetDeviceFunctionPointerINTEL")(device, program, "k", &pointer);
  printf("function: %d %d\n", status, pointer != 0);
  printf("no program: %d\n", FUNCTION("clGetDeviceFunctionPointerINTEL")(device, NULL, "k", &pointer));
  return 0;
}
