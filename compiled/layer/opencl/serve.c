#define _GNU_SOURCE
#include "serve.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "../common/loaded.h"
#include "driver_cache.h"
#include "queries.h"

enum { MAX_DEVICES = 256, TEXT_SIZE = 1024 };

static void put_device_text(const Driver *next, Buffer *out, const char *key, cl_device_id device,
                            cl_uint name) {
  char text[TEXT_SIZE] = "";
  out->failed |= next->GetDeviceInfo(device, name, sizeof text - 1, text, NULL) != OCL_SUCCESS;
  put_text(out, key);
  put_text(out, text);
}

/* The driver, and the libraries of LLVM and clang if it links those. */
static void put_compiler(Buffer *out, const void *function, const char *driver) {
  const void *addresses[MAX_LOADED] = {function};
  void *handle = dlopen(driver, RTLD_LAZY | RTLD_NOLOAD);
  if (handle) {
    addresses[1] = dlsym(handle, "LLVMContextCreate");
    addresses[2] = dlsym(handle, "_ZN5clang19getClangFullVersionB5cxx11Ev");
    dlclose(handle);
  }
  dlerror();
  put_loaded_files(out, addresses);
}

/* A DeviceRef, as compiled/compilers/opencl/identity.py makes it. */
static void put_device(const Driver *next, Buffer *out, cl_device_id device) {
  cl_platform_id platform = NULL;
  cl_device_id siblings[MAX_DEVICES], parent;
  cl_uint count = 0, index;
  char version[TEXT_SIZE] = "";
  Dl_info driver;
  struct stat file;
  const void *function;
  if (next->GetDeviceInfo(device, OCL_DEVICE_PLATFORM, sizeof platform, &platform, NULL) ||
      next->GetDeviceIDs(platform, OCL_DEVICE_TYPE_ALL, MAX_DEVICES, siblings, &count) ||
      next->GetPlatformInfo(platform, OCL_PLATFORM_VERSION, sizeof version - 1, version, NULL) ||
      count > MAX_DEVICES || !dladdr(function = (*(void *const *const *)platform)[1], &driver) ||
      stat(driver.dli_fname, &file)) {
    out->failed = true;
    return;
  }
  while ((index = device_place(siblings, count, device)) == count &&
         !next->GetDeviceInfo(device, OCL_DEVICE_PARENT_DEVICE, sizeof parent, &parent, NULL) &&
         parent)
    device = parent;
  put_map(out, 8);
  put_device_text(next, out, "name", device, OCL_DEVICE_NAME);
  put_device_text(next, out, "version", device, OCL_DEVICE_VERSION);
  put_device_text(next, out, "driver_version", device, OCL_DRIVER_VERSION);
  put_text(out, "platform_version");
  put_text(out, version);
  put_text(out, "index");
  put_number(out, index);
  put_text(out, "library");
  put_bytes(out, driver.dli_fname, strlen(driver.dli_fname));
  put_text(out, "library_size");
  put_number(out, (uint64_t)file.st_size);
  put_text(out, "compiler");
  put_compiler(out, function, driver.dli_fname);
}

static bool ask(const Driver *next, Program *served, const char *source) {
  Link link;
  const char *options = served->options ? served->options : "";
  bool well = link_open(&link, true);
  for (cl_uint i = 0; well && i < served->device_count; i++) {
    frame_begin(&link.out, i + 1, "build", 4);
    put_text(&link.out, "source");
    put_bytes(&link.out, source, strlen(source));
    put_text(&link.out, "options");
    put_bytes(&link.out, options, strlen(options));
    put_text(&link.out, "device");
    put_device(next, &link.out, served->devices[i]);
    link_put_environment(&link, "opencl");
    frame_end(&link.out);
  }
  well = well && link_exchange(&link, served->replies, served->device_count);
  for (cl_uint i = 0; well && i < served->device_count; i++)
    fill_driver_cache(&link, &served->replies[i].message);
  link_close(&link);

  for (cl_uint i = 0; well && i < served->device_count; i++) {
    const Message *reply = &served->replies[i].message;
    well = slice_is(reply->type, "built") && reply->binary.size;
    /* The daemon has counted the rest itself. */
    if (slice_is(reply->code, "crash")) report("crash", (Slice){0});
    if (slice_is(reply->code, "limit")) report("limit", (Slice){0});
  }
  return well;
}

static bool load(const Driver *next, Program *served, cl_program program) {
  size_t sizes[MAX_DEVICES];
  const unsigned char *binaries[MAX_DEVICES];
  cl_context context;
  cl_uint count = served->device_count;
  for (cl_uint i = 0; i < count; i++) {
    sizes[i] = served->replies[i].message.binary.size;
    binaries[i] = served->replies[i].message.binary.data;
  }
  if (next->GetProgramInfo(program, OCL_PROGRAM_CONTEXT, sizeof context, &context, NULL))
    return false;
  cl_int status;
  served->hidden =
      next->CreateProgramWithBinary(context, count, served->devices, sizes, binaries, NULL, &status);
  /* With the source's options: without them a driver drops the argument info. */
  if (served->hidden) status = next->BuildProgram(served->hidden, 0, NULL, served->options, NULL, NULL);
  if (served->hidden && !status) return true;
  /* A lack of memory says nothing of the binary, which other processes may load well. */
  bool no_memory = status == OCL_OUT_OF_HOST_MEMORY || status == OCL_OUT_OF_RESOURCES ||
                   status == OCL_MEM_OBJECT_ALLOCATION_FAILURE;
  for (cl_uint i = 0; i < count; i++)
    if (no_memory) report("out-of-memory", (Slice){0});
    else report("refused", served->replies[i].message.digest);
  return false;
}

/* False for a list that is wrong, which the driver will say, or a program that it has built. */
static bool choose_devices(const Driver *next, Program *served, cl_program program, cl_uint count,
                           const cl_device_id *chosen) {
  size_t size;
  cl_device_id *all = served->devices = program_info(next, program, OCL_PROGRAM_DEVICES, &size);
  if (!all) return false;
  cl_uint total = served->device_count = (cl_uint)(size / sizeof *all);
  if (!total || total > MAX_DEVICES || count > total) return served->device_count = 0, false;
  for (cl_uint i = 0; i < total; i++) {
    cl_int status;
    if (next->GetProgramBuildInfo(program, all[i], OCL_PROGRAM_BUILD_STATUS, sizeof status, &status,
                                  NULL))
      return false;
    if (status != OCL_BUILD_NONE && status != OCL_BUILD_ERROR)
      return report("rebuild", (Slice){0}), false;
  }
  for (cl_uint i = 0; i < count; i++)
    if (device_place(all, total, chosen[i]) == total || device_place(chosen, i, chosen[i]) < i)
      return false;
  if (count) memcpy(all, chosen, (served->device_count = count) * sizeof *all);
  return true;
}

/* Null for a program that has none, or one that drivers would read in different ways. */
static char *source_of(const Driver *next, cl_program program) {
  size_t size = 0;
  char *source = program_info(next, program, OCL_PROGRAM_SOURCE, &size);
  if (source && *source) {
    size_t end = strlen(source);
    while (end < size && !source[end]) end++;
    if (end >= size) return source;
    report("nul-in-source", (Slice){0});
  } else if (!next->GetProgramInfo(program, OCL_PROGRAM_IL, 0, NULL, &size) && size > 1) {
    report("spir-v", (Slice){0});
  }
  free(source);
  return NULL;
}

Program *serve(const Driver *next, cl_program program, cl_uint count, const cl_device_id *devices,
               const char *options) {
  char *source = source_of(next, program);
  Program *served = source ? calloc(1, sizeof *served) : NULL;
  bool well = served && choose_devices(next, served, program, count, devices) &&
              (!options || (served->options = strdup(options))) &&
              (served->replies = calloc(served->device_count, sizeof(Reply))) &&
              ask(next, served, source) && load(next, served, program);
  free(source);
  for (cl_uint i = 0; well && i < served->device_count; i++)
    served->has_launch_code |= finds_launch_folder(&served->replies[i].message);
  if (well) served->node = (Node){.handle = program, .is_program = true};
  else if (served) program_free(next, served);
  return well ? served : NULL;
}

void program_free(const Driver *next, Program *served) {
  report_launches(served);
  if (served->hidden) next->ReleaseProgram(served->hidden);
  for (cl_uint i = 0; served->replies && i < served->device_count; i++)
    free(served->replies[i].frame);
  free(served->replies);
  free(served->devices);
  free(served->options);
  free(served);
}
