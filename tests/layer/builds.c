/* Builds and runs `k` from a file: builds FILE [threads | fork | any-shape | reload]. Prints what it wrote. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS /* Oclgrind hangs in the newer call for a queue. */
#include <CL/cl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char source[1 << 22];
static cl_context context;
static cl_device_id device;
static int any_shape, reload;

static cl_program build(void) {
  const char *text = source;
  cl_program program = clCreateProgramWithSource(context, 1, &text, NULL, NULL);
  if (clBuildProgram(program, 0, NULL, NULL, NULL, NULL)) exit(3);
  if (reload) { /* as tinygrad does */
    size_t size;
    clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
    const unsigned char *binary = malloc(size);
    clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    clReleaseProgram(program);
    program = clCreateProgramWithBinary(context, 1, &device, &size, &binary, NULL, NULL);
    free((void *)binary);
    if (clBuildProgram(program, 0, NULL, NULL, NULL, NULL)) exit(3);
  }
  return program;
}

static void *run(void *result) {
  size_t one = 1;
  cl_program program = build();
  cl_kernel kernel = clCreateKernel(program, "k", NULL);
  clReleaseProgram(program);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof(int), NULL, NULL);
  clSetKernelArg(kernel, 0, sizeof buffer, &buffer);
  clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, any_shape ? NULL : &one, 0, NULL, NULL);
  if (!any_shape) clReleaseKernel(kernel);
  clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof(int), result, 0, NULL, NULL);
  clReleaseMemObject(buffer);
  clReleaseCommandQueue(queue);
  return NULL;
}

int main(int count, char **arguments) {
  const char *mode = count > 2 ? arguments[2] : "";
  any_shape = !strcmp(mode, "any-shape");
  reload = !strcmp(mode, "reload");
  FILE *file = fopen(arguments[1], "rb");
  if (!file || !fread(source, 1, sizeof source - 1, file)) return 2;
  fclose(file);
  cl_platform_id platform;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);

  int results[6] = {0}, total = 0;
  if (!strcmp(mode, "threads")) {
    pthread_t threads[6];
    for (int i = 0; i < 6; i++) pthread_create(&threads[i], NULL, run, &results[i]);
    for (int i = 0; i < 6; i++) pthread_join(threads[i], NULL);
  } else if (!strcmp(mode, "fork")) { /* a fork has none of the driver's threads, so it only builds */
    cl_program inherited = build();
    pid_t child = fork();
    if (!child) _exit(clReleaseProgram(inherited) || !clCreateKernel(build(), "k", NULL));
    waitpid(child, &results[1], 0);
    clReleaseProgram(inherited);
    run(results);
  } else {
    run(results);
  }
  for (int i = 0; i < 6; i++) total += results[i];
  printf("%d\n", total);
  clReleaseContext(context);
  return 0;
}
