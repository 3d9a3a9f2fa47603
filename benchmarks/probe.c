/* An unmodified application: probe sgemm | fill | speed | launches | build FILE OPTIONS.
 * It makes its context, waits for its input to end, and prints the seconds and CPU time of the work. */
#define CL_TARGET_OPENCL_VERSION 120
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <clblast_c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SMALL = 128, LARGE = 2048, LAUNCHES = 20000 };
static float a[LARGE * LARGE], c[SMALL * SMALL];
static char source[1 << 22];
static cl_context context;
static cl_command_queue queue;
static cl_mem in, out;
static double started, cpu_started;

static double now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void start(void) { started = now(CLOCK_MONOTONIC), cpu_started = now(CLOCK_PROCESS_CPUTIME_ID); }

static void check(int status) {
  if (status) fprintf(stderr, "status %d\n", status), exit(1);
}

static void sgemm(size_t n) {
  check(CLBlastSgemm(CLBlastLayoutRowMajor, CLBlastTransposeNo, CLBlastTransposeNo, n, n, n, 1, in, 0,
                     n, in, 0, n, 0, out, 0, n, &queue, NULL));
  check(clEnqueueReadBuffer(queue, out, CL_TRUE, 0, sizeof c, c, 0, NULL, NULL));
}

static cl_program build(const char *text, const char *options) {
  cl_program program = clCreateProgramWithSource(context, 1, &text, NULL, NULL);
  check(clBuildProgram(program, 0, NULL, options, NULL, NULL));
  return program;
}

int main(int count, char **arguments) {
  const char *mode = count > 1 ? arguments[1] : "";
  cl_platform_id platform;
  cl_device_id device;
  cl_device_type type;
  check(clGetPlatformIDs(1, &platform, NULL));
  check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
  check(clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, NULL));
  context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  queue = clCreateCommandQueue(context, device, 0, NULL);
  size_t n = strcmp(mode, "speed") ? SMALL : type & CL_DEVICE_TYPE_GPU ? LARGE : 2 * SMALL;
  for (size_t i = 0; i < n * n; i++) a[i] = i % 7;
  in = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, n * n * sizeof *a, a, NULL);
  out = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, n * n * sizeof *a, a, NULL);
  if (count > 3) check(!fread(source, 1, sizeof source - 1, fopen(arguments[2], "rb")));
  puts("ready"), fflush(stdout), getchar();

  start();
  if (!strcmp(mode, "sgemm")) {
    sgemm(n);
  } else if (!strcmp(mode, "fill")) {
    check(CLBlastFillCache(device));
  } else if (!strcmp(mode, "speed")) {
    sgemm(n), start();
    for (int i = 0; i < 30; i++) sgemm(n);
  } else if (!strcmp(mode, "launches")) {
    cl_kernel kernel = clCreateKernel(build("kernel void k() {}", ""), "k", NULL);
    size_t one = 1;
    for (int i = 0; i <= LAUNCHES; i++) {
      check(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, NULL));
      if (i % 100 == 0) clFinish(queue);
      if (!i) start();
    }
  } else {
    build(source, arguments[3]);
  }
  printf("%f %f\n", now(CLOCK_MONOTONIC) - started, now(CLOCK_PROCESS_CPUTIME_ID) - cpu_started);

  for (size_t i = 0; (!strcmp(mode, "sgemm") || !strcmp(mode, "speed")) && i < SMALL * SMALL; i++) {
    float sum = 0;
    for (size_t k = 0; k < n; k++) sum += a[i / n * n + k] * a[k * n + i % n];
    check(sum != c[i]);
  }
  return 0;
}
