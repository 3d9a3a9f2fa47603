/* options FILE OPTIONS...: builds the file with each, and prints the status and what `k` wrote. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS /* Oclgrind hangs in the newer call for a queue. */
#include <CL/cl.h>
#include <stdio.h>

int main(int count, char **arguments) {
  static char text[1 << 16];
  const char *source = text;
  if (!fread(text, 1, sizeof text - 1, fopen(arguments[1], "rb"))) return 2;
  cl_platform_id platform;
  cl_device_id device;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof(int), NULL, NULL);
  for (int i = 2; i < count; i++) {
    int result = 0;
    size_t one = 1;
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    cl_int status = clBuildProgram(program, 0, NULL, arguments[i], NULL, NULL);
    if (!status) {
      cl_kernel kernel = clCreateKernel(program, "k", NULL);
      clSetKernelArg(kernel, 0, sizeof buffer, &buffer);
      clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, NULL);
      clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof result, &result, 0, NULL, NULL);
    }
    printf("%s: %d %d\n", arguments[i], status, result);
  }
  return 0;
}
