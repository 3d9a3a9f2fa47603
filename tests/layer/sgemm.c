/* One SGEMM through CLBlast, checked. Prints the seconds from its call to its result. */
#define CL_TARGET_OPENCL_VERSION 120
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <clblast_c.h>
#include <stdio.h>
#include <time.h>

enum { N = 128 };
static float a[N * N], c[N * N];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
  cl_platform_id platform;
  cl_device_id device;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  for (int i = 0; i < N * N; i++) a[i] = i % 7;
  cl_mem in = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof a, a, NULL);
  cl_mem out = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof c, c, NULL);

  double start = now();
  if (CLBlastSgemm(CLBlastLayoutRowMajor, CLBlastTransposeNo, CLBlastTransposeNo, N, N, N, 1, in, 0,
                   N, in, 0, N, 0, out, 0, N, &queue, NULL) ||
      clEnqueueReadBuffer(queue, out, CL_TRUE, 0, sizeof c, c, 0, NULL, NULL))
    return 1;
  double seconds = now() - start;
  for (int i = 0; i < N * N; i++) {
    float sum = 0;
    for (int k = 0; k < N; k++) sum += a[i / N * N + k] * a[k * N + i % N];
    if (sum != c[i]) return 2;
  }
  printf("%f\n", seconds);
  return 0;
}
