/* Prints the answer to every program and kernel query, through the life of several programs.
 * Handles are printed by name, so that two runs can be compared. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static cl_context context;
static cl_device_id devices[8];
static cl_uint device_count;
static cl_program program;
/* Oclgrind reads attributes from freed memory, crashes on a clone, rebuilds under kernels, and
 * exits on a link error. */
static int for_oclgrind;
/* Intel takes a released handle for invalid, even while a kernel holds its program, and
 * has no kernels in a program that once failed. */
static int for_intel;
static unsigned char value[1 << 16];

static const char *SOURCE =
    "#include \"v.h\"\n#warning a-warning\n"
    "kernel __attribute__((reqd_work_group_size(2, 1, 1))) __attribute__((vec_type_hint(float4)))\n"
    "void first(global int *out, local float *scratch, const uint n) {\n"
    "  local int shared[7]; shared[get_local_id(0)] = V + N; barrier(CLK_LOCAL_MEM_FENCE);\n"
    "  out[get_global_id(0)] = shared[0];\n}\n"
    "kernel void second(global const volatile char *restrict in, constant int *table) {}\n";

static void show(const char *what, cl_uint name, cl_int status, size_t size) {
  void *handle;
  memcpy(&handle, value, sizeof handle);
  printf("%s %#x: %d", what, name, status);
  if (status) {
  } else if (size == sizeof handle && (handle == program || handle == context)) {
    printf(handle == program ? " the program" : " the context");
  } else if (name == CL_PROGRAM_DEVICES) {
    printf(" %zu %d", size, !memcmp(value, devices, size));
  } else if (name == CL_PROGRAM_BUILD_LOG) {
    printf(" %s %d", value, strlen((char *)value) + 1 == size);
  } else {
    printf(" %zu ", size);
    for (size_t i = 0; i < size; i++) printf(value[i] >= 32 && value[i] < 127 ? "%c" : "\\%o", value[i]);
  }
  puts("");
}

/* Each query: for its size alone, with too little room, and in full. */
#define ASK(what, name, call, ...)                                   \
  do {                                                               \
    size_t size = 0, needed = 0;                                     \
    memset(value, 0, sizeof value);                                  \
    cl_int sized = call(__VA_ARGS__, name, 0, NULL, &needed);        \
    cl_int tight = needed > 1 ? call(__VA_ARGS__, name, needed - 1, value, NULL) : CL_INVALID_VALUE; \
    cl_int status = call(__VA_ARGS__, name, sizeof value, value, &size); \
    printf("%d %d %d ", sized, tight, needed == size);               \
    show(what, name, status, size);                                  \
  } while (0)

static void show_binaries(void) {
  size_t sizes[8] = {0};
  unsigned char *binaries[8] = {0};
  cl_int status = clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof sizes, sizes, NULL);
  printf("binary sizes: %d\n", status);
  if (status || !sizes[0]) return;
  for (cl_uint i = 0; i < device_count; i++) binaries[i] = malloc(sizes[i]);
  status = clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binaries, binaries, NULL);
  cl_program copy = clCreateProgramWithBinary(context, 1, devices, sizes,
                                              (const unsigned char **)binaries, NULL, NULL);
  printf("binaries: %d, and they build: %d\n", status, clBuildProgram(copy, 0, NULL, "", NULL, NULL));
  clReleaseProgram(copy);
  for (cl_uint i = 0; i < device_count; i++) free(binaries[i]);
}

static void show_program(const char *stage) {
  printf("== %s\n", stage);
  for (cl_uint name = CL_PROGRAM_REFERENCE_COUNT; name <= 0x116C; name++)
    if (name != CL_PROGRAM_BINARY_SIZES && name != CL_PROGRAM_BINARIES)
      ASK("program", name, clGetProgramInfo, program);
  for (cl_uint i = 0; i < device_count; i++)
    for (cl_uint name = CL_PROGRAM_BUILD_STATUS; name <= 0x1186; name++)
      ASK("build", name, clGetProgramBuildInfo, program, devices[i]);
}

static void show_kernel(cl_kernel kernel) {
  cl_uint count = 0;
  for (cl_uint name = CL_KERNEL_FUNCTION_NAME; name <= CL_KERNEL_ATTRIBUTES - for_oclgrind; name++)
    ASK("kernel", name, clGetKernelInfo, kernel);
  for (cl_uint name = CL_KERNEL_WORK_GROUP_SIZE; name <= CL_KERNEL_GLOBAL_WORK_SIZE; name++)
    ASK("group", name, clGetKernelWorkGroupInfo, kernel, devices[0]);
  clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
  for (cl_uint i = 0; i < count; i++)
    for (cl_uint name = CL_KERNEL_ARG_ADDRESS_QUALIFIER; name <= CL_KERNEL_ARG_NAME; name++)
      ASK("argument", name, clGetKernelArgInfo, kernel, i);
}

static void launch(cl_kernel kernel, cl_device_id device) {
  cl_int out[2] = {0};
  cl_uint n = 1;
  size_t size = 2;
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof out, NULL, NULL);
  clSetKernelArg(kernel, 0, sizeof buffer, &buffer);
  clSetKernelArg(kernel, 1, 16, NULL);
  clSetKernelArg(kernel, 2, sizeof n, &n);
  cl_int status = clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &size, &size, 0, NULL, NULL);
  clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof out, out, 0, NULL, NULL);
  printf("launch: %d, result %d\n", status, out[1]);
  clReleaseMemObject(buffer);
  clReleaseCommandQueue(queue);
}

static void launch_new(cl_device_id device) {
  cl_kernel kernel = clCreateKernel(program, "first", NULL);
  launch(kernel, device);
  clReleaseKernel(kernel);
}

static void notified(cl_program given, void *data) {
  __atomic_add_fetch((int *)data, given == program ? 1 : 100, __ATOMIC_SEQ_CST);
}

static void create(const char *source) {
  const char *parts[] = {source, source + 9};
  size_t lengths[] = {9, 0};
  program = clCreateProgramWithSource(context, 2, parts, lengths, NULL);
}

static void build(const char *options) {
  static int calls;
  calls = 0;
  printf("build: %d\n", clBuildProgram(program, 0, NULL, options, notified, &calls));
  /* A driver may call back later; Oclgrind never does after an error. */
  for (int i = 0; i < 1000 && !__atomic_load_n(&calls, __ATOMIC_SEQ_CST); i++) usleep(1000);
  printf("callbacks: %d\n", calls);
}

static cl_program compile(const char *source, const char *options) {
  static int calls;
  const char *names[] = {"inside/w.h"}, *text = "#include \"v.h\"\n#define W (V + 10)\n";
  cl_program header = clCreateProgramWithSource(context, 1, &text, NULL, NULL);
  calls = 0;
  create(source);
  printf("compile: %d", clCompileProgram(program, 0, NULL, options, 1, &header, names, notified, &calls));
  printf(", callbacks: %d\n", calls);
  clReleaseProgram(header);
  return program;
}

static cl_program link_programs(const char *options, cl_uint count, const cl_program *inputs) {
  cl_int status = 1;
  program = clLinkProgram(context, 0, NULL, options, count, inputs, NULL, NULL, &status);
  printf("link: %d\n", status);
  return program;
}

static void compile_and_link(void) {
  const char *caller =
      "#warning a-warning\nint helper(void);\n"
      "kernel __attribute__((reqd_work_group_size(2, 1, 1)))\n"
      "void first(global int *out, local float *scratch, const uint n) { out[1] = helper(); }\n";
  cl_int status;
  cl_program object = compile("#include \"inside/w.h\"\nint helper(void) { return W + N; }\n", "-I inc -D N=5");
  show_program("compiled");
  cl_program library = link_programs("-create-library", 1, &object);
  show_program("library");
  cl_program main_part = compile(caller, "-cl-kernel-arg-info");
  show_program("compiled, with a kernel");
  if (!for_oclgrind) {
    clCreateKernel(program, "first", &status);
    printf("kernel of an object: %d\n", status);
  }
  for (int i = 0; i < 2; i++) {
    link_programs(i ? "" : NULL, 2, (cl_program[]){main_part, i ? library : object});
    show_program("linked");
    show_binaries();
    cl_kernel kernel = clCreateKernel(program, "first", NULL);
    show_kernel(kernel);
    launch(kernel, devices[0]);
    clReleaseKernel(kernel);
    clReleaseProgram(program);
  }
  if (!for_oclgrind && link_programs("", 3, (cl_program[]){main_part, object, object})) clReleaseProgram(program);
  clReleaseProgram(compile("int broken(void) { return undeclared; }", NULL));
  clReleaseProgram(main_part);
  clReleaseProgram(library);
  clReleaseProgram(object);
}

int main(void) {
  cl_platform_id platform;
  cl_int status;
  cl_kernel kernels[2];
  cl_uint count = 0;
  setvbuf(stdout, NULL, _IOLBF, 0);
  clGetPlatformIDs(1, &platform, NULL);
  clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof value, value, NULL);
  for_oclgrind = !strcmp((char *)value, "Oclgrind");
  for_intel = !strncmp((char *)value, "Intel", 5);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 8, devices, &device_count);
  context = clCreateContext(NULL, device_count, devices, NULL, NULL, NULL);

  create(SOURCE);
  show_program("created");
  printf("bad arguments: %d", clBuildProgram(program, 1, NULL, "", NULL, NULL));
  printf(" %d\n", clBuildProgram(program, 0, NULL, "", NULL, &count));
  build("-I inc -D N=1 -cl-kernel-arg-info");
  show_program("built");
  show_binaries();
  clCreateKernel(program, "none", &status);
  printf("unknown kernel: %d\n", status);
  printf("too little room: %d\n", clCreateKernelsInProgram(program, 1, kernels, NULL));
  status = clCreateKernelsInProgram(program, 2, kernels, &count);
  printf("all kernels: %d %u\n", status, count);
  clRetainKernel(kernels[0]);
  show_program("with kernels");
  for (int i = 0; i < 2; i++) show_kernel(kernels[i]);
  if (!for_oclgrind)
    printf("rebuild with kernels: %d\n", clBuildProgram(program, 0, NULL, "-I inc -D N=9", NULL, NULL));
  for (int i = 0; i < 3; i++) clReleaseKernel(kernels[i % 2]);
  clReleaseProgram(program);

  create(SOURCE);
  build("-I inc -D N=1 -cl-kernel-arg-info");
  build("-I inc -D N=2");
  show_program("rebuilt");
  cl_kernel kernel = clCreateKernel(program, "first", NULL);
  cl_kernel clone = for_oclgrind ? NULL : clCloneKernel(kernel, &status);
  printf("clone: %d\n", status);
  if (!for_intel) clReleaseProgram(program);
  if (clone) clReleaseKernel(kernel), kernel = clone;
  show_program("released, but held by a kernel");
  show_kernel(kernel);
  for (cl_uint i = 0; i < device_count; i++) launch(kernel, devices[i]);
  clReleaseKernel(kernel);
  if (for_intel) clReleaseProgram(program);

  create(SOURCE);
  build("-I inc -D N=undeclared");
  show_program("failed");
  clCreateKernel(program, "first", &status);
  printf("kernel of a failed program: %d\n", status);
  build("-I inc -D N=2");
  if (!for_intel) launch_new(devices[0]);
  clReleaseProgram(program);

  create(SOURCE);
  printf("== one device: %d\n", clBuildProgram(program, 1, &devices[device_count - 1], "-I inc -D N=2", NULL, NULL));
  launch_new(devices[device_count - 1]);
  printf("compile: %d\n", clCompileProgram(program, 0, NULL, "-I inc -D N=3", 0, NULL, NULL, NULL, NULL));
  cl_program object = program;
  program = clLinkProgram(context, 0, NULL, "", 1, &object, NULL, NULL, &status);
  printf("link: %d\n", status);
  launch_new(devices[0]);
  clReleaseProgram(program);
  clReleaseProgram(object);

  compile_and_link();
  clReleaseContext(context);
  return 0;
}
