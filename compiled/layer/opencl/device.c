#define _GNU_SOURCE
#include "device.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/stat.h>

#include "../common/loaded.h"
#include "queries.h"

enum { TEXT_SIZE = 1024 };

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

void put_device(const Driver *next, Buffer *out, cl_device_id device) {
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
